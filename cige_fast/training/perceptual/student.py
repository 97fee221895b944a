"""The trainable form of the perceptual tokenizer's network."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cige_fast.base import storage
from cige_fast.tokenizers.perceptual import STAGES, STEM_CHANNELS, STEM_KERNEL, STEM_STRIDE

FORMAT_VERSION = 1
CEILING = 6.0  # activations are clamped to it, so that integers of one scale can hold them
# The stem's square root. ROOT_OFFSET and ROOT_FLOOR of the integer layer follow from these.
ROOT_GAIN = 3.0
FLOOR = 0.1
LIGHT_FILTERS = 4  # of the stem's filters, only these see how bright the image is


class Stem(nn.Module):
    """Filters of unit length, followed by a square root that keeps faint detail visible."""

    def __init__(self) -> None:
        super().__init__()
        window = torch.hann_window(STEM_KERNEL + 2, periodic=False)[1:-1]
        rough = torch.randn(STEM_CHANNELS, 3, STEM_KERNEL, STEM_KERNEL)
        smooth = F.interpolate(rough[..., :3, :3], size=STEM_KERNEL, mode="bicubic")
        grey = rough[:, :1] * torch.linspace(0, 2, STEM_CHANNELS).view(-1, 1, 1, 1)
        self.weight = nn.Parameter(0.1 * (smooth + grey) * window * window[:, None])
        self.bias = nn.Parameter(torch.full((LIGHT_FILTERS,), 0.3))

    def filters(self) -> tuple[Tensor, Tensor]:
        """The weight and bias that apply to pixels in [0, 1]."""
        light = self.weight[:LIGHT_FILTERS]
        detail = self.weight[LIGHT_FILTERS:]
        detail = detail - detail.mean((1, 2, 3), keepdim=True)
        weight = F.normalize(torch.cat([light, detail]), dim=(1, 2, 3))  # type: ignore[arg-type]
        bias = F.pad(self.bias, (0, len(detail))) - 0.5 * weight.sum((1, 2, 3))
        return weight, bias

    def forward(self, images: Tensor) -> Tensor:
        padded = F.pad(images, [(STEM_KERNEL - STEM_STRIDE) // 2] * 4, mode="replicate")
        sums = F.conv2d(padded, *self.filters(), STEM_STRIDE)
        roots = (sums.relu() + FLOOR**2).sqrt() - FLOOR
        return (ROOT_GAIN * roots).clamp(max=CEILING)


class Block(nn.Module):
    """A convolution that halves the resolution, or one that adds to its own input."""

    def __init__(self, inputs: int, outputs: int, halves: bool) -> None:
        super().__init__()
        self.halves = halves
        self.conv = nn.Conv2d(
            inputs,
            outputs,
            kernel_size=4 if halves else 3,
            stride=2 if halves else 1,
            padding=1,
            padding_mode="replicate",  # zeros would give all images the same border tokens
            bias=False,
        )
        self.norm = nn.BatchNorm2d(outputs, momentum=0.02)
        nn.init.constant_(self.norm.weight, 1 if halves else 0.5)

    def forward(self, values: Tensor) -> Tensor:
        sums = self.norm(self.conv(values))
        if not self.halves:
            sums = sums + values
        return F.hardtanh(sums, 0, CEILING)


class Student(nn.Module):
    """Predicts a teacher's features at strides 8, 16 and 32.

    Args:
        level_widths: how many features the teacher has at each of its four levels, the first two
            of which are at stride 8.
    """

    def __init__(self, level_widths: list[int]) -> None:
        super().__init__()
        self.level_widths = level_widths
        widths = [level_widths[0] + level_widths[1], *level_widths[2:]]
        self.widths = widths  # at each stride
        self.stem = Stem()
        self.stages = nn.ModuleList()
        self.heads = nn.ModuleList()
        inputs = STEM_CHANNELS
        for level, stage in enumerate(STAGES):
            blocks = [Block(inputs, stage.channels, halves=True)]
            blocks += [Block(stage.channels, stage.channels, False) for _ in range(stage.depth)]
            self.stages.append(nn.Sequential(*blocks))
            # A head predicts its own level, and corrects the prediction of the next finer one.
            head = nn.Conv2d(stage.channels, sum(widths[max(0, level - 1) : level + 1]), 1)
            head.weight.data *= 0.1
            self.heads.append(head)
            inputs = stage.channels

    def forward(self, images: Tensor) -> list[Tensor]:
        """[B, 3, H, W] images in [0, 1] to a [B, width, h, w] map for each stride."""
        values = self.stem(images)
        maps: list[Tensor] = []
        for stage, head, width in zip(self.stages, self.heads, self.widths, strict=True):
            values = stage(values)
            predicted = head(values)
            if maps:
                correction = F.interpolate(predicted[:, :-width], scale_factor=2, mode="bilinear")
                maps[-1] = maps[-1] + correction
            maps.append(predicted[:, -width:])
        return maps

    def blocks(self) -> list[list[Block]]:
        """Each stage's blocks, in order."""
        return [
            [block for block in stage.children() if isinstance(block, Block)]
            for stage in self.stages
        ]

    def save(self, path: storage.PathLike) -> None:
        """Writes the weights to one file."""
        weights = {name: part.cpu() for name, part in self.state_dict().items()}
        storage.save(path, "student", FORMAT_VERSION, weights, {"level_widths": self.level_widths})

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """Reads a file that `save` wrote, ready for inference."""
        stored = storage.load(path, "student", FORMAT_VERSION)
        with torch.random.fork_rng([]):
            student = cls(stored.settings["level_widths"])
        student.load_state_dict(stored.tensors)
        return student.eval()

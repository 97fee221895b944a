"""The perceptual tokenizer: a small integer network, distilled from a pretrained one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cige_fast.base import storage
from cige_fast.base.choices import Backend, Precision
from cige_fast.data.images import Pixels, Size
from cige_fast.ops.codebook import Codebook
from cige_fast.ops.integer_conv import IntegerLayer, Kind, checkerboard
from cige_fast.tokenizers.protocol import FILE, FORMAT_VERSION, Quantizer


class Stage(NamedTuple):
    """A layer that halves the resolution, and `depth` residual ones, all of `channels` outputs."""

    channels: int
    depth: int


FAMILY = "perceptual"
STEM_CHANNELS = 32
STEM_KERNEL = 8
STEM_STRIDE = 4
STAGES = Stage(64, 1), Stage(96, 3), Stage(160, 3)  # at strides 8, 16 and 32
LATENT_DIM = 32


class _Activations(NamedTuple):
    """What a pass through the network leaves, which the backward pass needs."""

    pixels: Tensor
    stages: list[list[Tensor]]  # each stage's input, and then the output of each of its layers


def _layer(
    weights: Mapping[str, Tensor], name: str, shape: tuple[int, ...], stride: int, kind: Kind
) -> IntegerLayer:
    """The layer of that name, once its weights are checked to be of that [O, k, k, I] shape."""
    expected = {
        "weight": (torch.int8, shape),
        "scale": (torch.int32, shape[:1]),
        "bias": (torch.int32, shape[:1]),
    }
    parts = {}
    for part, (dtype, sides) in expected.items():
        found = weights.get(f"{name}.{part}")
        if found is None or found.dtype != dtype or found.shape != sides:
            raise ValueError(f"the tokenizer needs {name}.{part} as {dtype} of shape {list(sides)}")
        parts[part] = found
    return IntegerLayer(**parts, stride=stride, kind=kind)


class PerceptualTokenizer(Quantizer):
    """Tokens that follow what people see: local structure, texture, colour and some content.

    A stem and three stages give features at strides 8, 16 and 32. Each stage's head projects its
    features to the latent space, where they are enlarged and summed. Half of that space holds
    structure and half appearance, and the cells keep one half or the other in a checkerboard.

    Pixels are rounded to 8 bits and all that follows is in integers, so the latents depend on
    neither the device nor `precision`.
    """

    size = (256, 256)
    stride = 8
    runs_on_our_ops = True

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = {
            name: part.detach().cpu().contiguous().clone() for name, part in weights.items()
        }
        if "codebook" not in weights or weights["codebook"].shape[1:] != (LATENT_DIM,):
            raise ValueError(f"the tokenizer needs a codebook of shape [K, {LATENT_DIM}]")
        self.hash = storage.digest(self.weights, {"family": FAMILY})
        self.codebook = Codebook(self.weights["codebook"], "cosine")
        self.codebook_size = self.codebook.size
        stem_shape = STEM_CHANNELS, STEM_KERNEL, STEM_KERNEL, 3
        self.stem = _layer(self.weights, "stem", stem_shape, STEM_STRIDE, Kind.STEM)
        self.stages: list[list[IntegerLayer]] = []
        self.heads: list[IntegerLayer] = []
        inputs = STEM_CHANNELS
        for level, (channels, depth) in enumerate(STAGES):
            shape = channels, 4, 4, inputs
            layers = [_layer(self.weights, f"stages.{level}.0", shape, 2, Kind.PLAIN)]
            for number in range(1, depth + 1):
                shape = channels, 3, 3, channels
                name = f"stages.{level}.{number}"
                layers.append(_layer(self.weights, name, shape, 1, Kind.RESIDUAL))
            self.stages.append(layers)
            shape = LATENT_DIM, 1, 1, channels
            kind = Kind.HEAD if level else Kind.LAST_HEAD
            self.heads.append(_layer(self.weights, f"heads.{level}", shape, 1, kind))
            inputs = channels

    def grid(self, size: Size) -> Size:
        return size[0] // self.stride, size[1] // self.stride

    def save(self, folder: storage.PathLike) -> None:
        """Writes the tokenizer's file into a folder."""
        path = Path(folder) / FILE
        storage.save(path, "tokenizer", FORMAT_VERSION, self.weights, {"family": FAMILY})

    def latents(
        self, pixels: Pixels, precision: Precision = "fp32", backend: Backend = "auto"
    ) -> Tensor:
        """Whole numbers in float32 [B, H / 8, W / 8, 32]; NaN for an image with bad values."""
        levels, bad = pixels.bytes(backend)
        latents, _ = self.forward(levels, backend)
        return _spoilt(latents, bad)

    def traced_latents(
        self, unit: Tensor, precision: Precision, backend: Backend = "auto"
    ) -> Tensor:
        return _Traced.apply(unit, self, backend)

    def encode(self, pixels: Pixels, precision: Precision, backend: Backend) -> Tensor:
        levels, bad = pixels.bytes(backend)
        latents, _ = self.forward(levels, backend)
        ids = self.codebook.lookup(latents, backend, check=False)
        return ids.masked_fill_(bad.view(-1, 1, 1), -1)

    def forward(self, pixels: Tensor, backend: Backend) -> tuple[Tensor, _Activations]:
        """The latents of uint8 [B, H, W, 3] pixels, and what `backward` needs."""
        values = self.stem(pixels, None, backend)
        stages = []
        for layers in self.stages:
            stages.append([values])
            for layer in layers:
                values = layer(values, None, backend)
                stages[-1].append(values)
        latents = self.heads[-1](values, None, backend)
        for level in reversed(range(len(STAGES) - 1)):
            latents = self.heads[level](stages[level][-1], latents, backend)
        return latents, _Activations(pixels, stages)

    def backward(self, gradient: Tensor, found: _Activations) -> Tensor:
        """The gradient at the [B, H, W, 3] pixels, given that at the latents of a forward pass."""
        at_heads = [gradient * checkerboard(gradient)]
        for _ in STAGES[1:]:
            at_heads.append(_coarser_gradient(at_heads[-1]))
        for level in reversed(range(len(STAGES))):
            values = found.stages[level]
            through_head = self.heads[level].input_gradient(at_heads[level], values[-1])
            gradient = through_head if level == len(STAGES) - 1 else gradient + through_head
            for number, layer in reversed(list(enumerate(self.stages[level]))):
                gradient = layer.input_gradient(gradient, values[number], values[number + 1])
        return self.stem.input_gradient(gradient, found.pixels, found.stages[0][0])


def _spoilt(latents: Tensor, bad: Tensor) -> Tensor:
    return latents.masked_fill_(bad.view(-1, 1, 1, 1), torch.nan)


def _coarser_gradient(gradient: Tensor) -> Tensor:
    """From the gradient at a head's [B, H, W, C] output, that at the coarser map that it added."""
    batch, height, width, channels = gradient.shape
    planes = F.pad(gradient, (0, 0, 0, width % 2, 0, height % 2)).permute(0, 3, 1, 2)
    coarser_shape = batch, channels, planes.shape[2] // 2, planes.shape[3] // 2
    found = torch.ops.aten.upsample_bilinear2d_backward(
        planes, planes.shape[2:], coarser_shape, False
    )
    return found.permute(0, 2, 3, 1)


class _Traced(torch.autograd.Function):
    """The exact latents, with the gradient that they would have if nothing were rounded."""

    @staticmethod
    def forward(ctx: Any, unit: Tensor, tokenizer: PerceptualTokenizer, backend: Backend) -> Tensor:
        levels, bad = Pixels(unit.detach()).bytes(backend)
        latents, ctx.found = tokenizer.forward(levels, backend)
        ctx.tokenizer = tokenizer
        return _spoilt(latents, bad)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        at_pixels = ctx.tokenizer.backward(255 * gradient, ctx.found)
        return at_pixels.permute(0, 3, 1, 2), None, None

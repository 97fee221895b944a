"""From a trained student to the weights of the integer network."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cige_fast.ops.integer_conv import SHIFT, SHORT_LIMIT, TOP, Kind, short_sums
from cige_fast.training.perceptual.projection import Projection
from cige_fast.training.perceptual.student import CEILING, ROOT_GAIN, Student

STEM_LEVELS = TOP / CEILING  # how many integer levels a unit of the stem's output spans
LATENT_LENGTH = 1024  # of a typical latent, in the integers that hold it
LARGEST_WEIGHT = 127
# A channel's range is set to clip this share of its values. A wider range would round the rest
# more coarsely, and that noise changes tokens between images that look the same.
CLIPPED_SHARE = 5e-4
LEAST_RANGE = 0.05


@torch.no_grad()
def integer_weights(
    student: Student, projection: Projection, samples: Sequence[Tensor]
) -> dict[str, Tensor]:
    """All that a `PerceptualTokenizer` needs but its codebook.

    `samples` are batches of typical images in [0, 1], which set the range of each channel.
    """
    weight, bias = student.stem.filters()
    under_root = (ROOT_GAIN * STEM_LEVELS) ** 2
    weights = _layer("stem", under_root / 255 * weight, under_root * bias, Kind.STEM)
    levels_by_stage = _levels(student, samples)
    input_levels = weight.new_full((len(weight),), STEM_LEVELS)
    for level, (stage, levels) in enumerate(zip(student.blocks(), levels_by_stage, strict=True)):
        for number, block in enumerate(stage):
            fused = nn.utils.fuse_conv_bn_eval(block.conv, block.norm).state_dict()
            weight = fused["weight"] * levels.outer(1 / input_levels)[..., None, None]
            kind = Kind.PLAIN if block.halves else Kind.RESIDUAL
            weights |= _layer(f"stages.{level}.{number}", weight, levels * fused["bias"], kind)
            input_levels = levels
    blocks = projection.matrix.to(weight.device).split(student.widths)
    for level, (head, levels) in enumerate(zip(student.heads, levels_by_stage, strict=True)):
        # The head's outputs are a correction of the finer level, if there is one, and its own.
        matrix = LATENT_LENGTH * torch.cat(blocks[max(0, level - 1) : level + 1]).T
        weight = matrix @ head.get_parameter("weight").flatten(1) / levels
        bias = matrix @ head.get_parameter("bias")
        if level == 0:
            bias -= LATENT_LENGTH * (projection.mean @ projection.matrix).to(bias.device)
        weights |= _layer(f"heads.{level}", weight[..., None, None], bias, Kind.HEAD)
    return weights


def _levels(student: Student, samples: Sequence[Tensor]) -> list[Tensor]:
    """For each stage, how many integer levels a unit of each channel spans.

    A stage's layers add to one another's outputs, so they share their channels' ranges.
    """
    batches = [student.stem(images) for images in samples]
    found = []
    for stage in student.blocks():
        ranges = []
        for block in stage:
            batches = [block(values) for values in batches]
            by_channel = torch.cat(batches).transpose(0, 1).flatten(1)
            clipped = math.ceil(CLIPPED_SHARE * by_channel.shape[1])
            ranges.append(by_channel.topk(clipped).values[:, -1])
        found.append(TOP / torch.stack(ranges).amax(0).clamp(min=LEAST_RANGE))
    return found


def _layer(name: str, weight: Tensor, bias: Tensor, kind: Kind) -> dict[str, Tensor]:
    """[O, I, k, k] weights as integers, each filter with the finest steps that cannot overflow."""
    exact = weight.cpu().double() * 2**SHIFT
    scale = (exact.abs().amax((1, 2, 3)) / LARGEST_WEIGHT).ceil().clamp(min=1)
    while True:
        rounded = _rounded(exact / scale.view(-1, 1, 1, 1)).permute(0, 2, 3, 1)
        too_large = rounded.abs().amax((1, 2, 3)) > LARGEST_WEIGHT
        too_large |= short_sums(rounded, kind) > SHORT_LIMIT
        if not too_large.any():
            break
        scale = torch.where(too_large, (1.02 * scale).ceil(), scale)
    return {
        f"{name}.weight": rounded.to(torch.int8).contiguous(),
        f"{name}.scale": scale.int(),
        # The layer rounds down, so half a step is added.
        f"{name}.bias": ((bias.cpu().double() + 0.5) * 2**SHIFT).round().int(),
    }


def _rounded(filters: Tensor) -> Tensor:
    """Rounds each weight's error into the next, so a filter that ignores brightness still does."""
    totals = filters.flatten(1).cumsum(1).round()
    return totals.diff(dim=1, prepend=torch.zeros_like(totals[:, :1])).view_as(filters)

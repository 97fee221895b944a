"""The backward pass of the encoders' convolutions, whose forward pass is one of our ops."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def conv_input_gradient(
    gradient: Tensor, weight: Tensor, stride: int, size: Sequence[int]
) -> Tensor:
    """The [B, H, W, I] gradient at the input of a convolution that repeats its input's edges.

    Args:
        gradient: [B, H', W', O], at the convolution's output.
        weight: [O, I, k, k].
        stride: the convolution's stride.
        size: the height and width of its input.
    """
    with torch.autocast(gradient.device.type, enabled=False):
        padded = F.conv_transpose2d(gradient.permute(0, 3, 1, 2), weight, stride=stride)
    padded = padded.permute(0, 2, 3, 1)
    pad = (weight.shape[-1] - stride) // 2
    for dim, side in zip((1, 2), size, strict=True):
        before, padded, after = padded.split([pad, side, padded.shape[dim] - pad - side], dim)
        if pad:
            padded.select(dim, 0).add_(before.sum(dim))
            padded.select(dim, -1).add_(after.sum(dim))
    return padded

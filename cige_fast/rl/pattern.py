"""Keeping a generator from painting a grid.

An encoder with a stride answers to where in a cell a pixel lies, so part of its gradient repeats
from cell to cell. A generator learns that part first, as it is the same for every image, and paints
it over flat areas as false texture.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

PERIOD = 8  # in pixels; it takes in the periods 2 and 4 too
LEAST_CELLS = 16  # with fewer, the repeating part is mostly the picture's own


def ignoring_pattern(images: Tensor) -> Tensor:
    """The same [B, C, H, W] images. Any gradient that passes back loses its repeating part."""
    return _IgnoringPattern.apply(images)


def without_pattern(images: Tensor) -> Tensor:
    """[B, C, H, W] images, each less the pattern that repeats over it. Its mean colour stays."""
    height, width = images.shape[2:]
    if (height // PERIOD) * (width // PERIOD) < LEAST_CELLS:
        return images
    padding = 0, -width % PERIOD, 0, -height % PERIOD

    def in_cells(planes: Tensor) -> Tensor:
        """[B, C, rows, PERIOD, columns, PERIOD], with zeros to fill the last cells."""
        padded = F.pad(planes, padding) if any(padding) else planes  # which would copy them
        return padded.unflatten(3, (-1, PERIOD)).unflatten(2, (-1, PERIOD))

    cells = in_cells(images)
    counts = in_cells(images.new_ones(1, 1, height, width)).sum((2, 4), keepdim=True)
    sums = cells.sum(2, keepdim=True).sum(4, keepdim=True)
    colour = sums.sum((3, 5), keepdim=True) / (height * width)
    pattern = sums / counts - colour
    return (cells - pattern).flatten(4, 5).flatten(2, 3)[..., :height, :width]


class _IgnoringPattern(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor) -> Tensor:
        return images.view_as(images)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return without_pattern(gradient)

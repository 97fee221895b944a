"""Pixels of any layout and type to the interleaved bytes that the integer encoder reads."""

from typing import Any

import torch
from torch import Tensor

from cige_fast.ops import patches
from cige_fast.ops.backend import choose, cpp, kernels, register


def reference(images: Tensor, low: float, span: float) -> tuple[Tensor, Tensor]:
    """The op in PyTorch."""
    unit = patches.reference(images, 1, low, span)
    halves = (unit.nan_to_num() * 510).int()
    return ((halves + 1) // 2).byte(), unit.isnan().flatten(1).any(1)


def _empty(images: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, colours, height, width = images.shape
    levels = images.new_empty((batch, height, width, colours), dtype=torch.uint8)
    return levels, images.new_empty(batch, dtype=torch.bool)


def _pixel_bytes(images: Tensor, low: float, span: float, backend: str) -> tuple[Tensor, Tensor]:
    """[B, 3, H, W] -> uint8 [B, H, W, 3], the nearest of 256 levels from `low` to `low + span`.

    The second result, bool [B], marks the images with a value that is not finite or is too far
    outside the range. Their bytes mean nothing.
    """
    backend = choose(backend, images.device)
    if not images.shape[0]:
        return _empty(images)
    if backend == "reference":
        return reference(images, low, span)
    if backend == "triton":
        return kernels("pixel_bytes").pixel_bytes(images, low, span)
    levels, bad = cpp().pixel_bytes(patches.for_cpp(images), low, span, torch.get_num_threads())
    return torch.from_numpy(levels).to(images.device), torch.from_numpy(bad).to(images.device)


pixel_bytes = register("pixel_bytes", _pixel_bytes, _empty)

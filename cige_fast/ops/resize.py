"""Antialiased bicubic resizing of pixels of any layout and type."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cige_fast.ops import patches
from cige_fast.ops.backend import choose, cpp, kernels, register


def traced_resize(unit: Tensor, height: int, width: int) -> Tensor:
    """Resizes [B, 3, H, W] images in [0, 1] in PyTorch, so that autograd can follow."""
    if unit.shape[2:] == (height, width):
        return unit
    return F.interpolate(unit, (height, width), mode="bicubic", antialias=True).clamp(0, 1)


def reference(images: Tensor, height: int, width: int, low: float, span: float) -> Tensor:
    """The op in PyTorch."""
    unit = patches.reference(images, 1, low, span).permute(0, 3, 1, 2)
    return traced_resize(unit, height, width).permute(0, 2, 3, 1).contiguous()


def _empty(images: Tensor, height: int, width: int, *_: Any) -> Tensor:
    return images.new_empty((images.shape[0], height, width, 3), dtype=torch.float32)


def _resize(
    images: Tensor, height: int, width: int, low: float, span: float, backend: str
) -> Tensor:
    """[B, 3, H, W] values from `low` to `low + span` -> float32 [B, height, width, 3] in [0, 1].

    uint8 values must span 0 to 255. An image with a value that is not finite, or is too far
    outside the range, gets NaN at least around that place.
    """
    backend = choose(backend, images.device)
    if not images.shape[0]:
        return _empty(images, height, width)
    if backend == "reference":
        return reference(images, height, width, low, span)
    if backend == "triton":
        return kernels("resize").resize(images, height, width, low, span)
    out = cpp().resize(patches.for_cpp(images), height, width, low, span, torch.get_num_threads())
    return torch.from_numpy(out).to(images.device)


resize = register("resize", _resize, _empty)

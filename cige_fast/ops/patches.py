"""Pixels of any layout and type to float32 patches in [0, 1]."""

import math
from typing import Any

import torch
from torch import Tensor

from cige_fast.ops.backend import choose, cpp, kernels, register

OVERSHOOT = 0.25  # values up to this share of the range outside it are clamped


def _empty(images: Tensor, patch: int, *settings: Any) -> Tensor:
    batch, _, height, width = images.shape
    shape = batch, height // patch, width // patch, patch * patch * 3
    return images.new_empty(shape, dtype=torch.float32)


def reference(images: Tensor, patch: int, low: float, span: float) -> Tensor:
    # A tensor divisor, as CUDA would multiply by a scalar's reciprocal.
    values = (images.float() - low) / torch.full(
        (1,), span, dtype=torch.float32, device=images.device
    )
    in_reach = (values >= -OVERSHOOT) & (values <= 1 + OVERSHOOT)
    return as_patches(torch.where(in_reach, values.clamp(0, 1), math.nan), patch)


def as_patches(values: Tensor, patch: int) -> Tensor:
    tiles = values.unflatten(3, (-1, patch)).unflatten(2, (-1, patch))
    return tiles.permute(0, 2, 4, 3, 5, 1).flatten(3).contiguous()


def _patches(images: Tensor, patch: int, low: float, span: float, backend: str) -> Tensor:
    """[B, 3, H, W] -> [B, H / patch, W / patch, patch² * 3] of (value - low) / span.

    A value that is not finite, or too far outside the range, becomes NaN. So do the latents,
    and then the score, that depend on it: one look at the scores checks the whole input.
    """
    backend = choose(backend, images.device)
    if not len(images):
        return _empty(images, patch)
    if backend == "reference":
        return reference(images, patch, low, span)
    if backend == "triton":
        return kernels("patches").patches(images, patch, low, span)
    pixels = (images if images.dtype == torch.uint8 else images.float()).numpy(force=True)
    out = cpp().patches(pixels, patch, low, span, torch.get_num_threads())
    return torch.from_numpy(out).to(images.device)


patches = register("patches", _patches, _empty)

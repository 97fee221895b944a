"""Pixels of any layout and type to float32 patches in [0, 1]."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cige_fast.ops.backend import choose, cpp, kernels, register

OVERSHOOT = 0.25  # values up to this share of the range outside it are clamped


def _empty(images: Tensor, patch: int, *settings: Any) -> Tensor:
    batch, _, height, width = images.shape
    shape = batch, height // patch, width // patch, patch * patch * 3
    return images.new_empty(shape, dtype=torch.float32)


def reference(images: Tensor, patch: int, low: float, span: float) -> Tensor:
    """The op in PyTorch."""
    # A tensor divisor, as CUDA would multiply by a scalar's reciprocal.
    values = (images.float() - low) / torch.full(
        (1,), span, dtype=torch.float32, device=images.device
    )
    in_reach = (values >= -OVERSHOOT) & (values <= 1 + OVERSHOOT)
    return as_patches(torch.where(in_reach, values.clamp(0, 1), math.nan), patch)


def as_patches(values: Tensor, patch: int) -> Tensor:
    """[B, 3, H, W] -> [B, H / patch, W / patch, patch² * 3], ordered by row, column and colour."""
    tiles = values.unflatten(3, (-1, patch)).unflatten(2, (-1, patch))
    return tiles.permute(0, 2, 4, 3, 5, 1).flatten(3).contiguous()


def for_cpp(images: Tensor) -> np.ndarray:
    """Pixels as uint8 or float32 on the CPU, with their own strides."""
    return (images if images.dtype == torch.uint8 else images.float()).numpy(force=True)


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
    out = cpp().patches(for_cpp(images), patch, low, span, torch.get_num_threads())
    return torch.from_numpy(out).to(images.device)


patches = register("patches", _patches, _empty)


def traced_unit(images: Tensor, low: float, span: float, backend: str) -> Tensor:
    """Floating-point [B, 3, H, W] images as float32 in [0, 1], which autograd can follow."""
    return _TracedUnit.apply(images, low, span, backend)


class _TracedUnit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, low: float, span: float, backend: str) -> Tensor:
        ctx.save_for_backward(images)
        ctx.low = low
        ctx.span = span
        return patches(images.detach(), 1, low, span, backend).permute(0, 3, 1, 2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (images,) = ctx.saved_tensors
        # A value that was clamped has no effect. One exactly at an end of the range has.
        margin = 1e-6 * ctx.span
        ends = ctx.low - margin, ctx.low + ctx.span + margin
        inside = torch.ops.aten.hardtanh_backward(gradient, images.float(), *ends)
        return inside.div_(ctx.span), None, None, None

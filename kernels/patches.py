"""Pixels of any layout and type to float32 patches in [0, 1]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cige_fast.kernels.launch import ceil_div, launch

VALUES = 1024
OVERSHOOT = tl.constexpr(0.25)  # as in cige_fast/ops/patches.py


@triton.jit
def to_unit(values, low, span):
    """Pixels as float32 in [0, 1]; NaN for a value far outside the range."""
    unit = tl.div_rn(values.to(tl.float32) - low, span)
    in_reach = (unit >= -OVERSHOOT) & (unit <= 1 + OVERSHOOT)
    return tl.where(in_reach, tl.minimum(tl.maximum(unit, 0.0), 1.0), float("nan"))


@triton.jit(
    do_not_specialize=["rows", "row_size", "image_stride", "colour_stride", "y_stride", "x_stride"],
    do_not_specialize_on_alignment=["images_ptr"],
)
def _patches(
    images_ptr,  # [B, 3, rows * PATCH, W]
    out_ptr,  # [B, rows, row_size]; NaN for a value far outside the range
    rows,
    row_size,
    image_stride: tl.int64,
    colour_stride: tl.int64,
    y_stride: tl.int64,
    x_stride: tl.int64,
    low,
    span,
    PATCH: tl.constexpr,
    VALUES: tl.constexpr,
):
    parts = tl.cdiv(row_size, VALUES)
    line = (tl.program_id(0) // parts).to(tl.int64)
    places = tl.program_id(0) % parts * VALUES + tl.arange(0, VALUES)
    live = places < row_size
    pixel = places // 3
    x = pixel // (PATCH * PATCH) * PATCH + pixel % PATCH
    y = pixel // PATCH % PATCH
    images_ptr += line // rows * image_stride + line % rows * PATCH * y_stride
    values = tl.load(images_ptr + places % 3 * colour_stride + y * y_stride + x * x_stride, live, 0)
    tl.store(out_ptr + line * row_size + places, to_unit(values, low, span), live)


def patches(images: Tensor, patch: int, low: float, span: float) -> Tensor:
    """[B, 3, H, W] -> float32 [B, H / patch, W / patch, patch² * 3]."""
    batch, _, height, width = images.shape
    rows = height // patch
    row_size = width * patch * 3
    out = images.new_empty((batch, rows, width // patch, patch * patch * 3), dtype=torch.float32)
    launch(
        _patches,
        batch * rows * ceil_div(row_size, VALUES),
        images,
        out,
        rows,
        row_size,
        *images.stride(),
        float(low),
        float(span),
        PATCH=patch,
        VALUES=VALUES,
    )
    return out

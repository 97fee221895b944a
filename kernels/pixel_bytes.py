"""Pixels of any layout and type to interleaved bytes, with a flag for each image of bad values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cige_fast.kernels.launch import ceil_div, launch
from cige_fast.kernels.patches import VALUES, to_unit


@triton.jit(
    do_not_specialize=["size", "width", "image_stride", "colour_stride", "y_stride", "x_stride"],
    do_not_specialize_on_alignment=["images_ptr"],
)
def _pixel_bytes(
    images_ptr,  # [B, 3, H, width]
    out_ptr,  # uint8 [B, H, width, 3]: `size` values an image
    bad_ptr,  # [B], zeroed
    size,
    width,
    image_stride: tl.int64,
    colour_stride: tl.int64,
    y_stride: tl.int64,
    x_stride: tl.int64,
    low,
    span,
    VALUES: tl.constexpr,
):
    parts = tl.cdiv(size, VALUES)
    image = (tl.program_id(0) // parts).to(tl.int64)
    places = tl.program_id(0) % parts * VALUES + tl.arange(0, VALUES)
    live = places < size
    pixel = places // 3
    offsets = places % 3 * colour_stride + pixel // width * y_stride + pixel % width * x_stride
    unit = to_unit(tl.load(images_ptr + image * image_stride + offsets, live, 0), low, span)
    bad = unit != unit
    halves = (tl.where(bad, 0.0, unit) * 510).to(tl.int32)
    tl.store(out_ptr + image * size + places, ((halves + 1) >> 1).to(tl.uint8), live)
    tl.store(bad_ptr + image, 1, tl.max((bad & live).to(tl.int32)) > 0)


def pixel_bytes(images: Tensor, low: float, span: float) -> tuple[Tensor, Tensor]:
    """[B, 3, H, W] -> uint8 [B, H, W, 3], and bool [B] for the images with bad values."""
    batch, _, height, width = images.shape
    size = height * width * 3
    out = images.new_empty((batch, height, width, 3), dtype=torch.uint8)
    bad = images.new_zeros(batch, dtype=torch.bool)
    launch(
        _pixel_bytes,
        batch * ceil_div(size, VALUES),
        images,
        out,
        bad,
        size,
        width,
        *images.stride(),
        float(low),
        float(span),
        VALUES=VALUES,
    )
    return out, bad

"""One layer of the integer encoder, on the int8 tensor cores.

cige_fast/ops/integer_conv.py defines its arithmetic, and the constants have their names from there.
"""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from cige_fast.kernels.launch import aligned, ceil_div, launch

SHIFT = tl.constexpr(14)
TOP = tl.constexpr(127)
ROOT_OFFSET = tl.constexpr(42)
ROOT_FLOOR = tl.constexpr(6)
STEM = tl.constexpr(0)
RESIDUAL = tl.constexpr(2)
HEAD = tl.constexpr(3)
LAST_HEAD = tl.constexpr(4)
CENTRE = tl.constexpr(128)  # taken from each input, as the tensor cores multiply signed bytes
PIXELS = 64


@triton.jit
def _enlarged(coarser_ptr, image, y, x, height, width, channels, OUTPUTS: tl.constexpr):
    """At pixels of a `height` by `width` map, the bilinear enlargement of one of half that size."""
    rows = (height + 1) // 2
    columns = (width + 1) // 2
    near_row = image * rows + y // 2
    far_row = image * rows + tl.minimum(tl.maximum(y // 2 + y % 2 * 2 - 1, 0), rows - 1)
    here = x // 2
    beside = tl.minimum(tl.maximum(here + x % 2 * 2 - 1, 0), columns - 1)
    coarser_ptr += channels
    total = 9 * tl.load(coarser_ptr + (near_row * columns + here) * OUTPUTS)
    total += 3 * tl.load(coarser_ptr + (near_row * columns + beside) * OUTPUTS)
    total += 3 * tl.load(coarser_ptr + (far_row * columns + here) * OUTPUTS)
    total += tl.load(coarser_ptr + (far_row * columns + beside) * OUTPUTS)
    return total.to(tl.int32) >> 4


@triton.jit(do_not_specialize=["total", "height", "width"])
def _integer_conv(
    in_ptr,  # uint8 [B, height, width, INPUTS]
    weights_ptr,  # int8 [OUTPUTS, KERNEL² * INPUTS]
    scale_ptr,  # [OUTPUTS]
    bias_ptr,  # [OUTPUTS], with what CENTRE takes away added back
    coarser_ptr,  # a coarser head's output; read only if ADDS_COARSER
    out_ptr,  # [B, ceil(height / STRIDE), ceil(width / STRIDE), OUTPUTS]: `total` pixels
    total: tl.int64,
    height,
    width,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    KIND: tl.constexpr,
    ADDS_COARSER: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    TAPS: tl.constexpr = KERNEL * KERNEL * INPUTS
    PARTS: tl.constexpr = OUTPUTS // CHANNELS
    PADDING: tl.constexpr = (KERNEL - STRIDE) // 2
    first = (tl.program_id(0) // PARTS).to(tl.int64) * PIXELS
    channels = (tl.program_id(0) % PARTS * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    rows = tl.arange(0, PIXELS)[:, None]
    live = rows < total - first
    down = tl.cdiv(height, STRIDE)
    across = tl.cdiv(width, STRIDE)
    area = down * across
    # Offsets count from the tile's first image, so they fit 32 bits.
    first_image = first // area
    image_ptr = in_ptr + first_image * height * width * INPUTS
    pixels = (first % area).to(tl.int32) + tl.where(live, rows, 0)
    image = pixels // area
    out_y = pixels % area // across
    out_x = pixels % across

    sums = tl.zeros([PIXELS, CHANNELS], tl.int32)
    for step in range(TAPS // DEPTH):
        depth = step * DEPTH + tl.arange(0, DEPTH)
        tap = (depth // INPUTS)[None, :]
        y = tl.minimum(tl.maximum(out_y * STRIDE - PADDING + tap // KERNEL, 0), height - 1)
        x = tl.minimum(tl.maximum(out_x * STRIDE - PADDING + tap % KERNEL, 0), width - 1)
        places = ((image * height + y) * width + x) * INPUTS + (depth % INPUTS)[None, :]
        values = (tl.load(image_ptr + places).to(tl.int32) - CENTRE).to(tl.int8)
        weights = tl.load(weights_ptr + channels * TAPS + depth[:, None])
        sums = tl.dot(values, weights, sums, out_dtype=tl.int32)

    out = (sums * tl.load(scale_ptr + channels) + tl.load(bias_ptr + channels)) >> SHIFT
    offsets = rows * OUTPUTS + channels
    if ADDS_COARSER:
        coarser_ptr += first_image * tl.cdiv(down, 2) * tl.cdiv(across, 2) * OUTPUTS
        out += _enlarged(coarser_ptr, image, out_y, out_x, down, across, channels, OUTPUTS)
    if KIND == RESIDUAL:
        out += tl.load(in_ptr + first * OUTPUTS + offsets, live, 0).to(tl.int32)
    if KIND == STEM:
        root = tl.sqrt_rn((tl.maximum(out, 0) + ROOT_OFFSET).to(tl.float32))
        out = root.to(tl.int32) - ROOT_FLOOR
    if KIND == LAST_HEAD:
        out = tl.where((out_y + out_x) % 2 == channels // (OUTPUTS // 2), out, 0)
    if KIND < HEAD:
        out = tl.minimum(tl.maximum(out, 0), TOP)
    tl.store(out_ptr + first * OUTPUTS + offsets, out.to(out_ptr.dtype.element_ty), live)


class Filters(NamedTuple):
    """A layer's weights as the kernel reads them, on one device."""

    weights: Tensor
    scale: Tensor
    bias: Tensor

    @classmethod
    def of(cls, weight: Tensor, scale: Tensor, bias: Tensor, device: torch.device) -> Self:
        """From int8 [O, k, k, I] weights, and their int32 scales and biases."""
        # This and the kernel's product may each wrap around in 32 bits; their sum does not.
        centred_bias = bias + CENTRE.value * scale * weight.sum((1, 2, 3))
        return cls(*(aligned(part.to(device)) for part in (weight, scale, centred_bias.int())))


def integer_conv(
    values: Tensor, coarser: Tensor | None, filters: Filters, stride: int, kind: int
) -> Tensor:
    """uint8 [B, H, W, I] -> uint8 [B, H', W', O], or float32 from a head."""
    batch, height, width, inputs = values.shape
    outputs, kernel, _, _ = filters.weights.shape
    shape = batch, ceil_div(height, stride), ceil_div(width, stride), outputs
    out = values.new_empty(shape, dtype=torch.float32 if kind >= HEAD.value else torch.uint8)
    total = out.numel() // outputs
    channels = 32 if outputs % 64 else 64
    launch(
        _integer_conv,
        ceil_div(total, PIXELS) * (outputs // channels),
        aligned(values),
        *filters,
        out if coarser is None else aligned(coarser),
        out,
        total,
        height,
        width,
        INPUTS=inputs,
        OUTPUTS=outputs,
        KERNEL=kernel,
        STRIDE=stride,
        KIND=kind,
        ADDS_COARSER=coarser is not None,
        PIXELS=PIXELS,
        CHANNELS=channels,
        DEPTH=32 if inputs % 64 else 64,
    )
    return out

"""One encoder layer on tensor cores: channels-last convolution, bias and ReLU.

For float32 accuracy each operand is split into two fp16 halves, and three products are summed.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from cige_fast.kernels.launch import INTERPRETED, aligned, ceil_div, launch

WIDEN_BF16 = tl.constexpr(INTERPRETED)  # the interpreter multiplies bf16 wrongly


@dataclass(frozen=True)
class Tiles:
    """The outputs that one program makes, and how many inputs it multiplies at a time."""

    pixels: int = 128
    channels: int = 64
    depth: int = 32
    warps: int = 4
    stages: int = 3


@triton.jit(do_not_specialize=["total", "height", "width"])
def _conv(
    in_ptr,  # [B, height, width, INPUTS]
    weights_ptr,  # [2 or 1, OUTPUTS, KERNEL² * INPUTS]: two fp16 halves, or bf16
    bias_ptr,  # [OUTPUTS]
    out_ptr,  # [B, height / STRIDE, width / STRIDE, OUTPUTS]: `total` pixels
    total: tl.int64,
    height,
    width,
    unscale,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    RELU: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    TAPS: tl.constexpr = KERNEL * KERNEL * INPUTS
    PARTS: tl.constexpr = OUTPUTS // CHANNELS
    first = (tl.program_id(0) // PARTS).to(tl.int64) * PIXELS
    channels = tl.program_id(0) % PARTS * CHANNELS + tl.arange(0, CHANNELS)
    live = tl.arange(0, PIXELS) < total - first
    across = width // STRIDE
    area = height // STRIDE * across
    # Offsets count from the tile's first image, so they fit 32 bits.
    in_ptr += first // area * height * width * INPUTS
    pixels = (first % area).to(tl.int32) + tl.where(live, tl.arange(0, PIXELS), 0)
    image = (pixels // area * height)[:, None]
    top = (pixels % area // across * STRIDE - (KERNEL - STRIDE) // 2)[:, None]
    left = (pixels % across * STRIDE - (KERNEL - STRIDE) // 2)[:, None]

    sums = tl.zeros([PIXELS, CHANNELS], tl.float32)
    small = tl.zeros([PIXELS, CHANNELS], tl.float32)
    for step in range(TAPS // DEPTH):
        depth = step * DEPTH + tl.arange(0, DEPTH)
        tap = (depth // INPUTS)[None, :]
        y = tl.minimum(tl.maximum(top + tap // KERNEL, 0), height - 1)
        x = tl.minimum(tl.maximum(left + tap % KERNEL, 0), width - 1)
        values = tl.load(in_ptr + ((image + y) * width + x) * INPUTS + (depth % INPUTS)[None, :])
        tile_ptr = weights_ptr + channels[None, :] * TAPS + depth[:, None]
        weights = tl.load(tile_ptr)
        high = values.to(weights.dtype)
        if weights.dtype == tl.float16:
            low = (values - high.to(tl.float32)).to(tl.float16)
            small = tl.dot(low, weights, small)
            small = tl.dot(high, tl.load(tile_ptr + OUTPUTS * TAPS), small)
        elif WIDEN_BF16:
            high = high.to(tl.float32)
            weights = weights.to(tl.float32)
        sums = tl.dot(high, weights, sums)

    sums = (sums + small) * unscale + tl.load(bias_ptr + channels)[None, :]
    if RELU:
        sums = tl.where(sums < 0, 0.0, sums)  # keeps NaN
    places = tl.arange(0, PIXELS)[:, None] * OUTPUTS + channels[None, :]
    tl.store(out_ptr + first * OUTPUTS + places, sums, live[:, None])


class Filters:
    """A layer's weights [O, k, k, I] laid out for the kernel, on one device."""

    def __init__(self, weight: Tensor, bias: Tensor, bf16: bool, device: torch.device) -> None:
        self.outputs = weight.shape[0]
        self.kernel = weight.shape[1]
        # A power of two that keeps the low halves clear of fp16's subnormals.
        self.scale = 2.0 ** (10 - math.frexp(float(weight.abs().max()))[1])
        scaled = weight * self.scale
        high = scaled.half()
        weights = scaled.bfloat16() if bf16 else torch.stack([high, (scaled - high).half()])
        self.weights = weights.contiguous().to(device)
        self.bias = bias.to(device)


def conv(
    values: Tensor, filters: Filters, stride: int, relu: bool, tiles: Tiles = Tiles()
) -> Tensor:
    """float32 [B, H, W, I] -> float32 [B, H / stride, W / stride, O], with the edges repeated."""
    batch, height, width, inputs = values.shape
    out = values.new_empty((batch, height // stride, width // stride, filters.outputs))
    total = out.numel() // filters.outputs
    channels = min(tiles.channels, filters.outputs)
    pixels = tiles.pixels if filters.kernel > 1 else tiles.pixels // 2  # these only move memory
    launch(
        _conv,
        ceil_div(total, pixels) * (filters.outputs // channels),
        aligned(values),
        filters.weights,
        filters.bias,
        out,
        total,
        height,
        width,
        1 / filters.scale,
        INPUTS=inputs,
        OUTPUTS=filters.outputs,
        KERNEL=filters.kernel,
        STRIDE=stride,
        RELU=relu,
        PIXELS=pixels,
        CHANNELS=channels,
        DEPTH=tiles.depth,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out

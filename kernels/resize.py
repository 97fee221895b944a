"""Antialiased bicubic resizing, as one pass down the images and one across."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from cige_fast.kernels.launch import ceil_div, launch
from cige_fast.kernels.patches import to_unit

LINES = 256  # that one program resamples; they share its weights


@triton.jit
def _cubic(offset):
    x = tl.abs(offset)
    inner = (1.5 * x - 2.5) * x * x + 1
    outer = ((2.5 - 0.5 * x) * x - 4) * x + 2
    return tl.where(x < 1, inner, tl.where(x < 2, outer, 0.0))


@triton.jit(
    do_not_specialize=[
        *("sources", "places", "taps", "lines"),
        *("image_stride", "colour_stride", "source_stride", "line_stride"),
        *("out_place_stride", "out_line_stride"),
    ],
    do_not_specialize_on_alignment=["in_ptr"],
)
def _resample(
    in_ptr,  # [B, 3, sources, lines]
    out_ptr,  # [B, places, lines, 3] or [B, lines, places, 3]
    sources,
    places,
    taps,  # at least as many as the sources that have weight at any place
    lines,
    image_stride: tl.int64,
    colour_stride: tl.int64,
    source_stride: tl.int64,
    line_stride: tl.int64,
    out_place_stride: tl.int64,
    out_line_stride: tl.int64,
    low,
    span,
    FIRST_PASS: tl.constexpr,
    LINES: tl.constexpr,
):
    parts = tl.cdiv(3 * lines, LINES)
    image = (tl.program_id(0) // parts // places).to(tl.int64)
    place = (tl.program_id(0) // parts % places).to(tl.int64)
    values = tl.program_id(0) % parts * LINES + tl.arange(0, LINES)
    live = values < 3 * lines
    in_ptr += image * image_stride + values % 3 * colour_stride + values // 3 * line_stride

    # Positions count in 1 / (2 * places) of a source pixel, which makes them whole numbers.
    centre = (2 * place + 1) * sources
    reach = 2 * tl.maximum(sources, places)
    first = tl.minimum(tl.maximum(centre - 2 * reach + places, 0) // (2 * places), sources - taps)
    sums = tl.zeros([LINES], tl.float32)
    total = tl.zeros([LINES], tl.float32)
    for tap in range(taps):
        source = first + tap
        weight = _cubic(((2 * source + 1) * places - centre).to(tl.float32) / reach)
        read = tl.load(in_ptr + source * source_stride, live, 0)
        if FIRST_PASS:
            sums += weight * to_unit(read, low, span)
        else:
            sums += weight * read
        total += weight
    out = sums / total
    if not FIRST_PASS:
        out = tl.where(out < 0, 0.0, tl.where(out > 1, 1.0, out))  # keeps NaN
    out_ptr += image * places * lines * 3 + place * out_place_stride
    tl.store(out_ptr + values // 3 * out_line_stride + values % 3, out, live)


def _along_rows(given: Tensor, out: Tensor, low: float, span: float, first_pass: bool) -> None:
    """Resamples [B, 3, sources, lines] into a [B, places, lines, 3] view."""
    batch, _, sources, lines = given.shape
    places = out.shape[1]
    launch(
        _resample,
        batch * places * ceil_div(3 * lines, LINES),
        given,
        out,
        sources,
        places,
        min(sources, math.ceil(4 * max(1, sources / places))),
        lines,
        *given.stride(),
        out.stride(1),
        out.stride(2),
        float(low),
        float(span),
        FIRST_PASS=first_pass,
        LINES=LINES,
    )


def resize(images: Tensor, height: int, width: int, low: float, span: float) -> Tensor:
    """[B, 3, H, W] -> float32 [B, height, width, 3] in [0, 1]."""
    batch = len(images)
    shortened = images.new_empty((batch, height, images.shape[3], 3), dtype=torch.float32)
    _along_rows(images, shortened, low, span, first_pass=True)
    out = shortened.new_empty((batch, height, width, 3))
    _along_rows(shortened.permute(0, 3, 2, 1), out.transpose(1, 2), 0, 1, first_pass=False)
    return out

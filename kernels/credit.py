"""What each generated token adds to its pair's cosine; cige_fast/ops/credit.py has the formula.

The score's kernels give each pair's sums. Their records are sorted by idf, so the generated
blocks are then listed again in their places, and their hits found in those records.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cige_fast.kernels.launch import ceil_div, launch
from cige_fast.kernels.score import (
    CHUNK,
    Tiles,
    add_parts,
    count,
    find_hits,
    open_pair,
    term_frequency,
)

TOKENS = 256
MOST_OF_NORM = tl.constexpr(0.75)  # as in cige_fast/ops/credit.py


@triton.jit(do_not_specialize=["chunks", "height", "width"])
def _list_blocks(
    generated_ptr,  # [batch, height, width]
    lists_ptr,  # out [batch * chunks, 2 + N * N, CHUNK]: as the start of a record
    chunks,
    height,
    width,
    N: tl.constexpr,
):
    chunk, across = tl.program_id(0), width - N + 1
    blocks = chunk % chunks * CHUNK + tl.arange(0, CHUNK)
    blocks = tl.minimum(blocks, (height - N + 1) * across - 1)
    generated_ptr += (chunk // chunks).to(tl.int64) * height * width
    corners = generated_ptr + (blocks + blocks // across * (N - 1))
    lists_ptr += chunk.to(tl.int64) * (2 + N * N) * CHUNK + tl.arange(0, CHUNK)
    for position in range(N * N):
        ids = tl.load(corners + position // N * width + position % N)
        tl.store(lists_ptr + (2 + position) * CHUNK, ids.to(tl.int32))


@triton.jit(
    do_not_specialize=[
        "record_rows", "batch", "references", "chunks", "other_chunks", "parts", "form",
    ]
)  # fmt: skip
def _effects(
    records_ptr,
    lists_ptr,
    sums_ptr,
    effects_ptr,  # out [batch * references, chunks * CHUNK]
    record_rows,
    batch,
    references,
    chunks,
    other_chunks,
    parts,
    form,
    N: tl.constexpr,
    T: tl.constexpr,
):
    number, lanes = tl.program_id(0) // chunks, tl.arange(0, CHUNK)
    first_ptr, pair = open_pair(
        records_ptr, number, record_rows, batch, references, chunks, other_chunks
    )
    chunk = number // references * chunks + tl.program_id(0) % chunks
    own_ptr = lists_ptr + chunk.to(tl.int64) * (2 + N * N) * CHUNK + lanes
    in_generated, in_both, idf = find_hits(own_ptr, first_ptr, pair, N, T)

    product, ours, theirs = add_parts(sums_ptr, number.to(tl.int64), parts)
    product, ours, theirs = product.to(tl.float32), ours.to(tl.float32), theirs.to(tl.float32)
    cosine = tl.minimum(product / tl.sqrt(ours) / tl.sqrt(theirs), 1.0)
    present, without = term_frequency(in_generated, form), term_frequency(in_generated - 1, form)
    lost = idf * idf * (present - without)
    of_product = tl.minimum(lost * term_frequency(in_both - in_generated, form) / product, 1.0)
    of_norm = tl.minimum(lost * (present + without) / ours, MOST_OF_NORM)
    root = tl.sqrt(1 - of_norm)
    effects = cosine * (of_product - of_norm / (1 + root)) / root
    effects = tl.where(product > 0, effects, product)  # 0, or NaN for an id out of range
    tl.store(effects_ptr + tl.program_id(0).to(tl.int64) * CHUNK + lanes, effects)


@triton.jit(do_not_specialize=["references", "chunks", "height", "width"])
def _spread(
    effects_ptr,
    credits_ptr,  # out [batch, height, width]
    references,
    chunks,
    height,
    width,
    N: tl.constexpr,
    TOKENS: tl.constexpr,
):
    pieces, across = tl.cdiv(height * width, TOKENS), width - N + 1
    sample = (tl.program_id(0) // pieces).to(tl.int64)
    tokens = tl.program_id(0) % pieces * TOKENS + tl.arange(0, TOKENS)
    total = tl.zeros([TOKENS], tl.float32)
    for pair in range(sample * references, (sample + 1) * references):
        for position in range(N * N):
            y, x = tokens // width - position // N, tokens % width - position % N
            inside = (y >= 0) & (y <= height - N) & (x >= 0) & (x < across)
            total += tl.load(effects_ptr + pair * chunks * CHUNK + (y * across + x), inside, 0.0)
    credits_ptr += sample * height * width
    tl.store(credits_ptr + tokens, total / references, tokens < height * width)


def credit(generated: Tensor, reference: Tensor, *settings: Any) -> Tensor:
    """int64 [B, H, W] against [B, m, H', W'] -> float32 [B, H, W]."""
    (_, height, width), (n, threshold, form) = generated.shape, settings[-3:]
    credits = []
    for some in count(generated, reference, *settings, tiles=Tiles()):  # type: ignore[misc]
        _, batch, references, chunks, _ = some.shape
        lists = some.records.new_empty(batch * chunks * (2 + n * n) * CHUNK.value)
        effects = some.sums.new_empty(batch * references * chunks * CHUNK.value)
        credits.append(some.sums.new_empty((batch, height, width)))
        launch(_list_blocks, batch * chunks, some.generated, lists, chunks, height, width, N=n)
        launch(
            _effects, batch * references * chunks,
            some.records, lists, some.sums, effects, *some.shape, some.parts, form,
            N=n, T=threshold, num_stages=1, maxnreg=128,
        )  # fmt: skip
        launch(
            _spread, batch * ceil_div(height * width, TOKENS),
            effects, credits[-1], references, chunks, height, width, N=n, TOKENS=TOKENS,
            maxnreg=64,
        )  # fmt: skip
    return credits[0] if len(credits) == 1 else torch.cat(credits)

"""What each generated token adds to its pair's cosine; cige_fast/ops/credit.py has the formula.

The score's kernels give each pair's sums. Their records are sorted by idf, so the generated
blocks are then listed again in their places, and their hits found in those records.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cige_fast.kernels.frequency import Table
from cige_fast.kernels.launch import ceil_div, launch
from cige_fast.kernels.records import CHUNK
from cige_fast.kernels.score import (
    Counted,
    Tiles,
    add_parts,
    count,
    find_hits,
    open_pair,
    term_frequency,
)
from cige_fast.ops import credit as definition
from cige_fast.ops.score import ScoreSettings

TOKENS = 256
MOST_OF_NORM = tl.constexpr(definition.MOST_OF_NORM)


@triton.jit(do_not_specialize=["chunks", "height", "width"])
def _list_blocks(
    generated_ptr,  # [batch, height, width]
    lists_ptr,  # out [batch * chunks, 2 + N * N, CHUNK]: as the start of a record
    chunks,
    height,
    width,
    N: tl.constexpr,
):
    chunk = tl.program_id(0)
    across = width - N + 1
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
        "record_rows",
        "batch",
        "references",
        "chunks",
        "other_chunks",
        "parts",
        "form",
    ]
)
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
    number = tl.program_id(0) // chunks
    lanes = tl.arange(0, CHUNK)
    first_ptr, pair = open_pair(
        records_ptr, number, record_rows, batch, references, chunks, other_chunks
    )
    chunk = number // references * chunks + tl.program_id(0) % chunks
    own_ptr = lists_ptr + chunk.to(tl.int64) * (2 + N * N) * CHUNK + lanes
    in_generated, in_both, idf = find_hits(own_ptr, first_ptr, pair, N, T)

    product, ours, theirs = add_parts(sums_ptr, number.to(tl.int64), parts)
    product = product.to(tl.float32)
    ours = ours.to(tl.float32)
    theirs = theirs.to(tl.float32)
    cosine = tl.minimum(product / tl.sqrt(ours) / tl.sqrt(theirs), 1.0)
    present = term_frequency(in_generated, form)
    without = term_frequency(in_generated - 1, form)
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
    pieces = tl.cdiv(height * width, TOKENS)
    across = width - N + 1
    sample = (tl.program_id(0) // pieces).to(tl.int64)
    tokens = tl.program_id(0) % pieces * TOKENS + tl.arange(0, TOKENS)
    total = tl.zeros([TOKENS], tl.float32)
    for pair in range(sample * references, (sample + 1) * references):
        for position in range(N * N):
            y = tokens // width - position // N
            x = tokens % width - position % N
            inside = (y >= 0) & (y <= height - N) & (x >= 0) & (x < across)
            total += tl.load(effects_ptr + pair * chunks * CHUNK + (y * across + x), inside, 0.0)
    credits_ptr += sample * height * width
    tl.store(credits_ptr + tokens, total / references, tokens < height * width)


def _credits_of(some: Counted, settings: ScoreSettings) -> Tensor:
    batch, height, width = some.generated.shape
    references = some.layout.references
    chunks = some.layout.chunks
    n = settings.n
    lists = some.records.new_empty(batch * chunks * (2 + n * n) * CHUNK.value)
    effects = some.sums.new_empty(batch * references * chunks * CHUNK.value)
    credits = some.sums.new_empty((batch, height, width))
    launch(_list_blocks, batch * chunks, some.generated, lists, chunks, height, width, N=n)
    launch(
        _effects,
        batch * references * chunks,
        some.records,
        lists,
        some.sums,
        effects,
        *some.layout,
        some.parts,
        settings.form,
        N=n,
        T=settings.threshold,
        num_stages=1,
        maxnreg=128,
    )
    launch(
        _spread,
        batch * ceil_div(height * width, TOKENS),
        effects,
        credits,
        references,
        chunks,
        height,
        width,
        N=n,
        TOKENS=TOKENS,
        maxnreg=64,
    )
    return credits


def credit(generated: Tensor, reference: Tensor, table: Table, settings: ScoreSettings) -> Tensor:
    """int64 [B, H, W] against [B, m, H', W'] -> float32 [B, H, W]."""
    counted = count(generated, reference, table, settings, Tiles())
    pieces = [_credits_of(some, settings) for some in counted]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

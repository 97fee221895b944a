"""Fuzzy block counts and their TF-IDF cosine, 32 blocks to a machine word.

`_count` compares a block with a whole chunk of 128 by reading one entry of each table in the
chunk's record; records.py describes those. Inside a word the blocks go from common to rare, so the
lowest matching bit has the lowest idf.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cige_fast.kernels.frequency import Table
from cige_fast.kernels.launch import aligned, ceil_div, launch
from cige_fast.kernels.records import CHUNK, LOW_DIGITS, WORDS, Layout, layout_of, pack, table_start
from cige_fast.ops.score import ScoreSettings

SCRATCH_BYTES = 2**30


@dataclass(frozen=True)
class Tiles:
    """How the counting is divided among programs."""

    blocks: int = 256
    warps: int = 8
    registers: int = 80  # without a limit of its own, the assembler spills to gain occupancy


@triton.jit
def _popcount(words):
    """The compiler turns this into one instruction, and the interpreter can run it."""
    words -= (words >> 1) & 0x55555555
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return ((((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _step(pair, part):
    """From a pair's first record to that of a chunk. The generated grid's chunks come first."""
    gap, chunks, _, record_rows = pair
    return (part + tl.where(part < chunks, 0, gap)).to(tl.int64) * (record_rows * CHUNK)


@triton.jit
def _add(counter, carry):
    """Adds a bitmap to a binary counter for each bit. The last of its digits keeps any overflow."""
    digits = ()
    for place in tl.static_range(len(counter) - 1):
        digits += (counter[place] ^ carry,)
        carry &= counter[place]
    return digits + (counter[len(counter) - 1] | carry,)


@triton.jit
def _compare(
    counters, ids, first_ptr, step, position, digits, POSITIONS: tl.constexpr, FEW: tl.constexpr
):
    """Counts, for each word of a chunk, the blocks that have `ids` at `position`."""
    updated = ()
    for word in tl.static_range(WORDS):
        equal = tl.full(ids.shape, -1, tl.int32)
        for low in tl.static_range(LOW_DIGITS):
            entry_ptr = first_ptr + (ids >> 5 * low & 31)  # the same for every chunk
            equal &= tl.load(entry_ptr + step + (table_start(low, position, POSITIONS) + 32 * word))
        if not FEW:
            for digit in range(LOW_DIGITS, digits):
                high = ids >> 5 * digit & 31
                stored = tl.load(first_ptr + step)
                table = table_start(tl.minimum(digit, stored - 1), position, POSITIONS)
                entry = tl.load(first_ptr + step + table + 32 * word + high)
                equal &= tl.where(digit < stored, entry, tl.where(high == 0, -1, 0))
        updated += (_add(counters[word], equal),)
    return updated


@triton.jit
def _scan(
    own_ptr, first_ptr, pair, digits, POSITIONS: tl.constexpr, T: tl.constexpr, FEW: tl.constexpr
):
    """Each block's matches in the generated grid and in both grids, and their lowest idf.

    With FEW positions and digits, the addresses of all table entries stay in registers.
    """
    BITS: tl.constexpr = (T > 1) + (T > 2) + (T > 4) + (T > 8)
    start = ()  # T short of overflowing
    for place in tl.static_range(BITS + 1):
        start += (tl.full(own_ptr.shape, -((1 << BITS) - T >> place & 1), tl.int32),)
    held = ()
    for position in tl.static_range(POSITIONS if FEW else 0):
        held += (tl.load(own_ptr + (2 + position) * CHUNK),)
    idf = tl.full(own_ptr.shape, float("inf"), tl.float32)
    in_generated = tl.zeros(own_ptr.shape, tl.int32)
    in_both = tl.zeros(own_ptr.shape, tl.int32)
    generated_chunks = pair[1]
    all_chunks = pair[2]
    for part in range(all_chunks):
        step = _step(pair, part)
        counters = start, start, start, start  # one for each word
        if FEW:
            for fixed in tl.static_range(POSITIONS):
                counters = _compare(
                    counters, held[fixed], first_ptr, step, fixed, digits, POSITIONS, FEW
                )
        else:
            for at in range(POSITIONS):
                ids = tl.load(own_ptr + (2 + at) * CHUNK)
                counters = _compare(counters, ids, first_ptr, step, at, digits, POSITIONS, FEW)
        for word in tl.static_range(WORDS):
            found = counters[word][BITS].to(tl.uint32)
            in_both += _popcount(found)
            lowest = _popcount((found - 1) & (found ^ 0xFFFFFFFF))
            idf_ptr = first_ptr + step + lowest + (CHUNK + 32 * word)
            idf = tl.minimum(
                idf, tl.load(idf_ptr, found != 0, 0x7F800000).to(tl.float32, bitcast=True)
            )
        in_generated = tl.where(part < generated_chunks, in_both, in_generated)
    return in_generated, in_both, idf


@triton.jit
def open_pair(records_ptr, number, record_rows, batch, references, chunks, other_chunks):
    """A pair's first record, and what `_step` needs to find the others.

    That is the number of records between the generated grid's and the reference's, the chunks of
    the generated grid, those of both grids, and `record_rows`.
    """
    first = number // references * chunks
    first_ptr = records_ptr + first.to(tl.int64) * record_rows * CHUNK
    gap = (batch - 1) * chunks + number * other_chunks - first
    return first_ptr, (gap, chunks, chunks + other_chunks, record_rows)


@triton.jit
def find_hits(own_ptr, first_ptr, pair, N: tl.constexpr, T: tl.constexpr):
    """`_scan` for blocks whose ids lie as in a record, from `own_ptr` on."""
    all_chunks = pair[2]
    digits = 0
    for start in range(0, all_chunks, 32):
        some = tl.minimum(start + tl.arange(0, 32), all_chunks - 1)
        digits = tl.maximum(digits, tl.max(tl.load(first_ptr + _step(pair, some))))
    if N > 2 or digits > LOW_DIGITS:
        in_generated, in_both, idf = _scan(own_ptr, first_ptr, pair, digits, N * N, T, False)
    else:
        in_generated, in_both, idf = _scan(own_ptr, first_ptr, pair, digits, N * N, T, True)
    return in_generated, in_both, idf


@triton.jit
def term_frequency(hits, form):
    """The weight of so many hits under `form`: the count, its logarithm, or 1 for any."""
    hits = hits.to(tl.float32)
    return tl.where(form == 0, hits, tl.where(form == 1, tl.log(1 + hits), tl.minimum(hits, 1.0)))


@triton.jit(
    do_not_specialize=["record_rows", "batch", "references", "chunks", "other_chunks", "form"]
)
def _count(
    records_ptr,
    sums_ptr,  # out [programs, 3]: the product and the two squared norms
    record_rows,
    batch,
    references,
    chunks,
    other_chunks,
    form,
    N: tl.constexpr,
    T: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    both = chunks + other_chunks
    parts = tl.cdiv(both * CHUNK, BLOCKS)
    first_ptr, pair = open_pair(
        records_ptr, tl.program_id(0) // parts, record_rows, batch, references, chunks, other_chunks
    )
    blocks = tl.program_id(0) % parts * BLOCKS + tl.arange(0, BLOCKS)
    own_ptr = first_ptr + _step(pair, tl.minimum(blocks // CHUNK, both - 1)) + blocks % CHUNK
    in_generated, in_both, idf = find_hits(own_ptr, first_ptr, pair, N, T)

    own_idf = tl.load(own_ptr + CHUNK, blocks < both * CHUNK, other=0).to(tl.float32, bitcast=True)
    weight = tl.where(own_idf > 0, idf * idf / tl.maximum(in_both, 1), own_idf)
    ours = term_frequency(in_generated, form)
    theirs = term_frequency(in_both - in_generated, form)
    sums_ptr += 3 * tl.program_id(0).to(tl.int64)
    tl.store(sums_ptr, tl.sum(ours * theirs * weight))
    tl.store(sums_ptr + 1, tl.sum(ours * ours * weight))
    tl.store(sums_ptr + 2, tl.sum(theirs * theirs * weight))


@triton.jit
def add_parts(sums_ptr, pair, parts):
    """A pair's product and two squared norms, in float64."""
    product = tl.zeros([32], tl.float64)
    ours = tl.zeros([32], tl.float64)
    theirs = tl.zeros([32], tl.float64)
    for start in range(0, parts, 32):
        part = start + tl.arange(0, 32)
        part_ptr = sums_ptr + 3 * (pair * parts + part)
        product += tl.load(part_ptr, part < parts, other=0.0)
        ours += tl.load(part_ptr + 1, part < parts, other=0.0)
        theirs += tl.load(part_ptr + 2, part < parts, other=0.0)
    return tl.sum(product), tl.sum(ours), tl.sum(theirs)


@triton.jit(do_not_specialize=["references", "parts"])
def _cosine(sums_ptr, scores_ptr, references, parts):
    sample = tl.program_id(0).to(tl.int64)
    total = tl.zeros([], tl.float64)
    for pair in range(sample * references, (sample + 1) * references):
        product, ours, theirs = add_parts(sums_ptr, pair, parts)
        norms = tl.sqrt(ours * theirs)
        cosine = product / tl.where(norms == 0, 1.0, norms)
        total += tl.where(cosine > 1, 1.0, cosine)  # keeps NaN
    tl.store(scores_ptr + sample, (total / references).to(tl.float32))


class Counted(NamedTuple):
    """Some samples' packed blocks, and each pair's sums in `parts` parts."""

    generated: Tensor
    records: Tensor
    layout: Layout
    sums: Tensor
    parts: int


def count(
    generated: Tensor, reference: Tensor, table: Table, settings: ScoreSettings, tiles: Tiles
) -> Iterator[Counted]:
    """The samples in order, as many at a time as fit the scratch memory."""
    layout = layout_of(generated, reference, settings)
    most = max(1, SCRATCH_BYTES // (4 * layout.sample_words))
    if layout.batch > most:
        for ours, theirs in zip(generated.split(most), reference.split(most), strict=True):
            yield from count(ours, theirs, table, settings, tiles)
        return
    generated = aligned(generated)
    records = pack(generated, aligned(reference), table, settings, layout)
    parts = ceil_div((layout.chunks + layout.other_chunks) * CHUNK.value, tiles.blocks)
    programs = layout.batch * layout.references * parts
    sums = records.new_empty(3 * programs, dtype=torch.float32)
    launch(
        _count,
        programs,
        records,
        sums,
        *layout,
        settings.form,
        N=settings.n,
        T=settings.threshold,
        BLOCKS=tiles.blocks,
        num_warps=tiles.warps,
        num_stages=1,
        maxnreg=tiles.registers,
    )
    yield Counted(generated, records, layout, sums, parts)


def score(
    generated: Tensor,
    reference: Tensor,
    table: Table,
    settings: ScoreSettings,
    tiles: Tiles = Tiles(),
) -> Tensor:
    """int64 [B, H, W] against [B, m, H', W'] -> float32 [B]; NaN where an id is out of range."""
    pieces = []
    for some in count(generated, reference, table, settings, tiles):
        batch = some.layout.batch
        scores = some.sums.new_empty(batch)
        launch(_cosine, batch, some.sums, scores, some.layout.references, some.parts, num_warps=1)
        pieces.append(scores)
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

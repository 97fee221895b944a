"""Fuzzy block counts and their TF-IDF cosine, 32 blocks to a machine word.

Ids are split into 5-bit digits. For each chunk of 128 blocks, position in the block and digit,
`_pack` makes a table from the digit's value to the bitmap of the blocks that have it. `_count`
then compares a block with a whole chunk by reading one entry of each table. Inside a word the
blocks go from common to rare, so the lowest matching bit has the lowest idf.

A chunk's record is made of rows of 128 words:
    0             how many digits have tables; the higher ones are all 0
    1             each block's idf: 0 for padding, NaN if an id is out of range
    2 + position  each block's id at that position
    then          a table [WORDS, 32] for each digit and position
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cige_fast.kernels.block_hash import block_keys
from cige_fast.kernels.frequency import Table, find_counts
from cige_fast.kernels.launch import aligned, ceil_div, launch

WORDS = tl.constexpr(4)
CHUNK = tl.constexpr(32 * 4)  # a grid's blocks are padded to whole chunks
LOW_DIGITS = tl.constexpr(3)  # always compared; the others only where ids need them
SCRATCH_BYTES = 2**30


@dataclass(frozen=True)
class Tiles:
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
def _log_ratio(documents, counts):
    """ln(documents / counts), accurate also for a block that nearly every image has."""
    excess = (documents - counts).to(tl.float32) / counts.to(tl.float32)
    ratio = 1 + excess
    return tl.where(ratio == 1, excess, tl.log(ratio) * (excess / tl.maximum(ratio - 1, 1e-30)))


@triton.jit(
    do_not_specialize=[
        "bits", "record_rows", "documents", "top_id", "batch",
        "height", "width", "other_height", "other_width",
    ]
)  # fmt: skip
def _pack(
    generated_ptr,  # [batch, height, width]
    reference_ptr,  # [batch * m, other_height, other_width]
    records_ptr,  # out [chunks, record_rows, CHUNK]
    keys_ptr,
    counts_ptr,
    directory_ptr,
    bits,
    record_rows,
    documents,
    top_id,
    batch,
    height,
    width,
    other_height,
    other_width,
    N: tl.constexpr,
):
    chunk, tokens_ptr = tl.program_id(0), generated_ptr
    records_ptr += chunk.to(tl.int64) * record_rows * CHUNK
    generated_chunks = batch * tl.cdiv((height - N + 1) * (width - N + 1), CHUNK)
    if chunk >= generated_chunks:
        chunk, tokens_ptr = chunk - generated_chunks, reference_ptr
        height, width = other_height, other_width
    across = width - N + 1
    total = (height - N + 1) * across
    tokens_ptr += (chunk // tl.cdiv(total, CHUNK)).to(tl.int64) * height * width
    lanes, words = tl.arange(0, 32)[:, None], tl.arange(0, WORDS)[None, :]
    blocks = chunk % tl.cdiv(total, CHUNK) * CHUNK + words * 32 + lanes
    live = blocks < total
    corners = tokens_ptr + (blocks + blocks // across * (N - 1))

    keys = block_keys(corners, width, live, N)
    counts = find_counts(keys, live, keys_ptr, counts_ptr, directory_ptr, bits)
    idf = _log_ratio(documents, tl.maximum(counts, 1))
    earlier = (lanes[None, :, :] < lanes[:, None, :]).to(tl.int32)
    rank = tl.sum((counts[None, :, :] + earlier > counts[:, None, :]).to(tl.int32), 1)
    own_ptr, own_bit = records_ptr + words * 32 + rank, 1 << rank

    present = tl.zeros([32, WORDS], tl.int32)
    for position in range(N * N):
        given = tl.load(corners + position // N * width + position % N, live, other=0)
        valid = (given >= 0) & (given <= top_id)
        idf = tl.where(valid, idf, float("nan"))
        present |= tl.where(valid, given.to(tl.int32), 0)
    digits = tl.sum(((tl.max(present) >> tl.arange(0, 32)) != 0).to(tl.int32))
    digits = tl.maximum(tl.cdiv(digits, 5), LOW_DIGITS)
    tl.store(records_ptr, digits)
    tl.store(own_ptr + CHUNK, tl.where(live, idf, 0.0).to(tl.int32, bitcast=True))

    real = tl.sum(tl.where(live, own_bit, 0), 0, keep_dims=True)
    for position in range(N * N):
        ids = tl.load(corners + position // N * width + position % N, live, other=0).to(tl.int32)
        tl.store(own_ptr + (2 + position) * CHUNK, ids)
        for digit in range(digits):
            table = tl.broadcast_to(real, [32, WORDS])
            for bit in tl.static_range(5):
                plane = tl.sum(tl.where(ids & 1 << bit != 0, own_bit, 0), 0, keep_dims=True)
                table &= plane ^ ((lanes >> bit & 1) - 1)
            tl.store(records_ptr + _table_start(digit, position, N * N) + words * 32 + lanes, table)
            ids >>= 5


@triton.jit
def _table_start(digit, position, POSITIONS: tl.constexpr):
    return (2 + (1 + digit) * POSITIONS + position) * CHUNK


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
            equal &= tl.load(
                entry_ptr + step + (_table_start(low, position, POSITIONS) + 32 * word)
            )
        if not FEW:
            for digit in range(LOW_DIGITS, digits):
                high, stored = ids >> 5 * digit & 31, tl.load(first_ptr + step)
                table = _table_start(tl.minimum(digit, stored - 1), position, POSITIONS)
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
    for part in range(pair[2]):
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
        in_generated = tl.where(part < pair[1], in_both, in_generated)
    return in_generated, in_both, idf


@triton.jit
def open_pair(records_ptr, number, record_rows, batch, references, chunks, other_chunks):
    """A pair's first record, and what `_step` needs to find the others."""
    first = number // references * chunks
    first_ptr = records_ptr + first.to(tl.int64) * record_rows * CHUNK
    gap = (batch - 1) * chunks + number * other_chunks - first
    return first_ptr, (gap, chunks, chunks + other_chunks, record_rows)


@triton.jit
def find_hits(own_ptr, first_ptr, pair, N: tl.constexpr, T: tl.constexpr):
    """`_scan` for blocks whose ids lie as in a record, from `own_ptr` on."""
    digits = 0
    for start in range(0, pair[2], 32):
        some = tl.minimum(start + tl.arange(0, 32), pair[2] - 1)
        digits = tl.maximum(digits, tl.max(tl.load(first_ptr + _step(pair, some))))
    if N > 2 or digits > LOW_DIGITS:
        in_generated, in_both, idf = _scan(own_ptr, first_ptr, pair, digits, N * N, T, False)
    else:
        in_generated, in_both, idf = _scan(own_ptr, first_ptr, pair, digits, N * N, T, True)
    return in_generated, in_both, idf


@triton.jit
def term_frequency(hits, form):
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
    shape: tuple[int, ...]  # the arguments of `open_pair`, from `record_rows` on
    sums: Tensor
    parts: int


def count(
    generated: Tensor,
    reference: Tensor,
    table: Table,
    documents: int,
    id_limit: int,
    n: int,
    threshold: int,
    form: int,
    tiles: Tiles,
) -> Iterator[Counted]:
    """The samples in order, as many at a time as fit the scratch memory."""
    total, height, width = generated.shape
    _, references, other_height, other_width = reference.shape
    chunks = ceil_div((height - n + 1) * (width - n + 1), CHUNK.value)
    other_chunks = ceil_div((other_height - n + 1) * (other_width - n + 1), CHUNK.value)
    parts = ceil_div((chunks + other_chunks) * CHUNK.value, tiles.blocks)
    digits = max(LOW_DIGITS.value, ceil_div((id_limit - 1).bit_length(), 5))
    record_rows = 2 + (1 + digits) * n * n
    sample_chunks = chunks + references * other_chunks
    sample_words = sample_chunks * record_rows * CHUNK.value
    most = max(1, SCRATCH_BYTES // (4 * sample_words))
    for start in range(0, total, most):
        ours, theirs = (
            aligned(grids if total <= most else grids[start : start + most])
            for grids in (generated, reference)
        )
        batch = ours.shape[0]
        records = ours.new_empty(batch * sample_words, dtype=torch.int32)
        launch(
            _pack, batch * sample_chunks,
            ours, theirs, records, *table, record_rows,
            documents, id_limit - 1, batch, height, width, other_height, other_width,
            N=n, num_warps=1, maxnreg=168 if n > 2 else None,
        )  # fmt: skip
        shape = record_rows, batch, references, chunks, other_chunks
        sums = records.new_empty(3 * batch * references * parts, dtype=torch.float32)
        launch(
            _count, batch * references * parts, records, sums, *shape, form,
            N=n, T=threshold, BLOCKS=tiles.blocks, num_warps=tiles.warps, num_stages=1,
            maxnreg=tiles.registers,
        )  # fmt: skip
        yield Counted(ours, records, shape, sums, parts)


def score(generated: Tensor, reference: Tensor, *settings: Any, tiles: Tiles = Tiles()) -> Tensor:
    """int64 [B, H, W] against [B, m, H', W'] -> float32 [B]; NaN where an id is out of range."""
    scores = []
    for some in count(generated, reference, *settings, tiles=tiles):  # type: ignore[misc]
        batch = some.generated.shape[0]
        scores.append(some.sums.new_empty(batch))
        launch(_cosine, batch, some.sums, scores[-1], reference.shape[1], some.parts, num_warps=1)
    return scores[0] if len(scores) == 1 else torch.cat(scores)

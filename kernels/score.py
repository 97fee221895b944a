"""Fuzzy block counts and their TF-IDF cosine, 32 blocks to a machine word.

Ids are split into 5-bit digits. For each chunk of 128 blocks, position in the block and digit,
`_pack` makes a table from the digit's value to the bitmap of the blocks that have it. `_count`
then compares a block with a whole chunk by reading one row of each table. Inside a word the blocks
go from common to rare, so the lowest matching bit has the lowest idf.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from cige_fast.kernels.block_hash import block_keys
from cige_fast.kernels.frequency import Table, find_counts
from cige_fast.kernels.launch import aligned, ceil_div, launch

WORDS = tl.constexpr(4)
CHUNK = tl.constexpr(32 * 4)  # a grid's blocks are padded to whole chunks
TABLE = tl.constexpr(32 * 4)
LOW_DIGITS = tl.constexpr(3)  # always compared; the others only where ids need them
SCRATCH_BYTES = 2**30


@dataclass(frozen=True)
class Tiles:
    blocks: int = 256
    warps: int = 8


@triton.jit
def _popcount(words):
    """The compiler turns this into one instruction, and the interpreter can run it."""
    words -= (words >> 1) & 0x55555555
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return (((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit(
    do_not_specialize=[
        "bits",
        "documents",
        "top_id",
        "digits",
        "batch",
        "height",
        "width",
        "other_height",
        "other_width",
    ]
)
def _pack(
    generated_ptr,  # [batch, height, width]
    reference_ptr,  # [batch * m, other_height, other_width]
    ids_ptr,  # out [chunks, N², CHUNK]
    idf_ptr,  # out [chunks, CHUNK]: 0 for padding, NaN if an id is out of range
    tables_ptr,  # out [chunks, digits, N², 32, WORDS]
    used_ptr,  # out [chunks]: how many digits have tables; the higher ones are all 0
    keys_ptr,
    counts_ptr,
    directory_ptr,
    bits,
    documents,
    top_id,
    digits,
    batch,
    height,
    width,
    other_height,
    other_width,
    N: tl.constexpr,
):
    chunk = tl.program_id(0)
    place, tokens_ptr = chunk, generated_ptr
    generated_chunks = batch * tl.cdiv((height - N + 1) * (width - N + 1), CHUNK)
    if chunk >= generated_chunks:
        place, tokens_ptr = chunk - generated_chunks, reference_ptr
        height, width = other_height, other_width
    across = width - N + 1
    total = (height - N + 1) * across
    grid, part = place // tl.cdiv(total, CHUNK), place % tl.cdiv(total, CHUNK)
    lanes, words = tl.arange(0, 32)[:, None], tl.arange(0, WORDS)[None, :]
    blocks = part * CHUNK + words * 32 + lanes
    live = blocks < total
    corners = (
        tokens_ptr + grid.to(tl.int64) * height * width + blocks // across * width + blocks % across
    )

    keys = block_keys(corners, width, live, N)
    counts = find_counts(keys, live, keys_ptr, counts_ptr, directory_ptr, bits)
    # float32 would lose the weight of a block that nearly every image has.
    idf = tl.log(documents.to(tl.float64) / tl.maximum(counts, 1).to(tl.float64)).to(tl.float32)
    earlier = (lanes[None, :, :] < lanes[:, None, :]).to(tl.int32)
    rank = tl.sum((counts[None, :, :] + earlier > counts[:, None, :]).to(tl.int32), 1)

    largest = tl.zeros([32, WORDS], tl.int32)
    for offset in range(N * N):
        given = tl.load(corners + offset // N * width + offset % N, live, other=0)
        valid = (given >= 0) & (given <= top_id)
        idf = tl.where(valid, idf, float("nan"))
        largest |= given.to(tl.int32) & 0x7FFFFFFF
    used = tl.sum(((tl.max(largest) >> tl.arange(0, 32)) != 0).to(tl.int32))
    used = tl.minimum(tl.maximum(tl.cdiv(used, 5), LOW_DIGITS), digits)
    wide = chunk.to(tl.int64)
    tl.store(used_ptr + chunk, used)
    tl.store(idf_ptr + wide * CHUNK + words * 32 + rank, tl.where(live, idf, 0.0))

    real = tl.sum(live.to(tl.int32) << rank, 0, keep_dims=True)
    tables_ptr += wide * digits * (N * N * TABLE) + lanes * WORDS + words
    for offset in range(N * N):
        ids = tl.load(corners + offset // N * width + offset % N, live, other=0).to(tl.int32)
        tl.store(ids_ptr + (wide * N * N + offset) * CHUNK + words * 32 + rank, ids)
        for digit in range(used):
            table = tl.broadcast_to(real, [32, WORDS])
            for bit in tl.static_range(5):
                plane = tl.sum((ids >> 5 * digit >> bit & 1) << rank, 0, keep_dims=True)
                table &= plane ^ ((lanes >> bit & 1) - 1)
            tl.store(tables_ptr + (digit * N * N + offset) * TABLE, table)


@triton.jit
def _add_bit(digit, carry):
    return digit ^ carry, digit & carry


@triton.jit
def _matches(ids, tables_ptr, used, compared, T: tl.constexpr, WIDE: tl.constexpr):
    """[blocks, WORDS]: for each block, the blocks of one chunk with T or more equal tokens."""
    POSITIONS: tl.constexpr = len(ids)
    shape: tl.constexpr = [ids[0].shape[0], WORDS]
    tables_ptr += tl.arange(0, WORDS)[None, :]
    # A counter for each bit, held in binary; it starts T short of overflowing.
    BITS: tl.constexpr = (T > 1) + (T > 2) + (T > 4) + (T > 8)
    START: tl.constexpr = (1 << BITS) - T
    ones = tl.full(shape, -(START & 1), tl.int32)
    twos = tl.full(shape, -(START >> 1 & 1), tl.int32)
    fours = tl.full(shape, -(START >> 2 & 1), tl.int32)
    eights = tl.zeros(shape, tl.int32)
    found = tl.zeros(shape, tl.int32)
    for offset in tl.static_range(POSITIONS):
        equal = tl.full(shape, -1, tl.int32)
        for low in tl.static_range(LOW_DIGITS):
            value = ids[offset] >> 5 * low & 31
            equal &= tl.load(tables_ptr + (low * POSITIONS + offset) * TABLE + value * WORDS)
        if WIDE:
            for digit in range(LOW_DIGITS, compared):
                high = ids[offset] >> 5 * digit & 31
                row_ptr = (
                    tables_ptr
                    + (tl.minimum(digit, used - 1) * POSITIONS + offset) * TABLE
                    + high * WORDS
                )
                equal &= tl.where(digit < used, tl.load(row_ptr), tl.where(high == 0, -1, 0))
        if BITS > 0:
            ones, equal = _add_bit(ones, equal)
        if BITS > 1:
            twos, equal = _add_bit(twos, equal)
        if BITS > 2:
            fours, equal = _add_bit(fours, equal)
        if BITS > 3:
            eights, equal = _add_bit(eights, equal)
        found |= equal
    return found.to(tl.uint32)


@triton.jit
def _scan(
    ids, idf_ptr, tables_ptr, used_ptr, digits, compared, pair, T: tl.constexpr, WIDE: tl.constexpr
):
    """Each block's matches in the generated grid and in both grids, and their lowest idf."""
    BLOCKS: tl.constexpr = ids[0].shape[0]
    idf = tl.full([BLOCKS, WORDS], float("inf"), tl.float32)
    in_generated = tl.zeros([BLOCKS], tl.int32)
    in_both = tl.zeros([BLOCKS], tl.int32)
    for part in range(pair[3]):
        chunk = _chunk(pair, part)
        chunk_ptr = tables_ptr + chunk * digits * (len(ids) * TABLE)
        found = _matches(ids, chunk_ptr, tl.load(used_ptr + chunk), compared, T, WIDE)
        in_both += tl.sum(_popcount(found).to(tl.int32), 1)
        in_generated = tl.where(part < pair[2], in_both, in_generated)
        lowest = _popcount((found - 1) & (found ^ 0xFFFFFFFF)).to(tl.int32)
        matched_ptr = idf_ptr + chunk * CHUNK + tl.arange(0, WORDS)[None, :] * 32 + lowest
        idf = tl.minimum(idf, tl.load(matched_ptr, found != 0, other=float("inf")))
    return in_generated, in_both, tl.min(idf, 1)


@triton.jit
def _chunk(pair, part):
    """Where a pair's chunks are stored: the generated grid's come first."""
    generated, reference, chunks, _ = pair
    return part + tl.where(part < chunks, generated, reference - chunks)


@triton.jit
def _term_frequency(hits, form):
    hits = hits.to(tl.float32)
    return tl.where(form == 0, hits, tl.where(form == 1, tl.log(1 + hits), tl.minimum(hits, 1.0)))


@triton.jit(do_not_specialize=["digits", "batch", "references", "chunks", "other_chunks", "form"])
def _count(
    ids_ptr,
    idf_ptr,
    tables_ptr,
    used_ptr,
    sums_ptr,  # out [programs, 3]: the product and the two squared norms
    digits,
    batch,
    references,
    chunks,
    other_chunks,
    form,
    N: tl.constexpr,
    T: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    both = chunks + other_chunks
    parts = tl.cdiv(both * CHUNK, BLOCKS)
    number = tl.program_id(0) // parts
    pair = (
        (number // references).to(tl.int64) * chunks,
        batch.to(tl.int64) * chunks + number.to(tl.int64) * other_chunks,
        chunks,
        both,
    )
    blocks = tl.program_id(0) % parts * BLOCKS + tl.arange(0, BLOCKS)
    own = _chunk(pair, tl.minimum(blocks // CHUNK, both - 1))
    ids = ()
    for offset in tl.static_range(N * N):
        ids += (tl.load(ids_ptr + (own * N * N + offset) * CHUNK + blocks % CHUNK)[:, None],)
    compared = 0
    for start in range(0, both, 32):
        some = tl.minimum(start + tl.arange(0, 32), both - 1)
        compared = tl.maximum(compared, tl.max(tl.load(used_ptr + _chunk(pair, some))))
    if compared > LOW_DIGITS:
        in_generated, in_both, idf = _scan(
            ids, idf_ptr, tables_ptr, used_ptr, digits, compared, pair, T, True
        )
    else:
        in_generated, in_both, idf = _scan(
            ids, idf_ptr, tables_ptr, used_ptr, digits, compared, pair, T, False
        )

    own_idf = tl.load(idf_ptr + own * CHUNK + blocks % CHUNK, blocks < both * CHUNK, other=0.0)
    weight = tl.where(own_idf > 0, idf * idf / tl.maximum(in_both, 1), own_idf)
    ours = _term_frequency(in_generated, form)
    theirs = _term_frequency(in_both - in_generated, form)
    tl.store(sums_ptr + 3 * program, tl.sum(ours * theirs * weight))
    tl.store(sums_ptr + 3 * program + 1, tl.sum(ours * ours * weight))
    tl.store(sums_ptr + 3 * program + 2, tl.sum(theirs * theirs * weight))


@triton.jit(do_not_specialize=["references", "parts"])
def _cosine(sums_ptr, scores_ptr, references, parts):
    sample = tl.program_id(0).to(tl.int64)
    total = tl.zeros([], tl.float64)
    for pair in range(sample * references, (sample + 1) * references):
        product = tl.zeros([32], tl.float64)
        ours = tl.zeros([32], tl.float64)
        theirs = tl.zeros([32], tl.float64)
        for start in range(0, parts, 32):
            part = start + tl.arange(0, 32)
            part_ptr = sums_ptr + 3 * (pair * parts + part)
            product += tl.load(part_ptr, part < parts, other=0.0)
            ours += tl.load(part_ptr + 1, part < parts, other=0.0)
            theirs += tl.load(part_ptr + 2, part < parts, other=0.0)
        norms = tl.sqrt(tl.sum(ours) * tl.sum(theirs))
        cosine = tl.sum(product) / tl.where(norms == 0, 1.0, norms)
        total += tl.where(cosine > 1, 1.0, cosine)  # keeps NaN
    tl.store(scores_ptr + sample, (total / references).to(tl.float32))


def score(
    generated: Tensor,
    reference: Tensor,
    table: Table,
    documents: int,
    id_limit: int,
    n: int,
    threshold: int,
    form: int,
    tiles: Tiles = Tiles(),
) -> Tensor:
    """int64 [B, H, W] against [B, m, H', W'] -> float32 [B]; NaN where an id is out of range."""
    batch, references = reference.shape[:2]
    chunks, other_chunks = (
        ceil_div((grid.shape[-2] - n + 1) * (grid.shape[-1] - n + 1), CHUNK.value)
        for grid in (generated, reference)
    )
    digits = max(LOW_DIGITS.value, ceil_div((id_limit - 1).bit_length(), 5))
    sample_chunks = chunks + references * other_chunks
    most = max(1, SCRATCH_BYTES // (sample_chunks * ((digits + 1) * n * n + 1) * 4 * CHUNK.value))
    if batch > most:
        pieces = zip(generated.split(most), reference.split(most), strict=True)
        settings = table, documents, id_limit, n, threshold, form, tiles
        return torch.cat([score(ours, theirs, *settings) for ours, theirs in pieces])

    total = batch * sample_chunks
    ids = generated.new_empty(total * n * n * CHUNK.value, dtype=torch.int32)
    idf = ids.new_empty(total * CHUNK.value, dtype=torch.float32)
    tables, used = ids.new_empty(total * digits * n * n * TABLE.value), ids.new_empty(total)
    launch(
        _pack, total,
        aligned(generated), aligned(reference), ids, idf, tables, used, *table,
        documents, id_limit - 1, digits, batch, *generated.shape[1:], *reference.shape[2:],
        N=n, num_warps=1,
    )  # fmt: skip
    parts = ceil_div((chunks + other_chunks) * CHUNK.value, tiles.blocks)
    sums, scores = idf.new_empty(3 * batch * references * parts), idf.new_empty(batch)
    launch(
        _count, batch * references * parts,
        ids, idf, tables, used, sums, digits, batch, references, chunks, other_chunks, form,
        N=n, T=threshold, BLOCKS=tiles.blocks, num_warps=tiles.warps, num_stages=1, maxnreg=min(255, 2048 // tiles.warps),
    )  # fmt: skip
    launch(_cosine, batch, sums, scores, references, parts, num_warps=1)
    return scores

"""The blocks of token grids, packed into the records that the score's kernels search.

Ids are split into 5-bit digits. For each chunk of 128 blocks, position in the block and digit,
a table maps the digit's value to the bitmap of the blocks that have it. Inside a word of 32 bits
the blocks go from common to rare.

A chunk's record is made of rows of 128 words:
    0             how many digits have tables; the higher ones are all 0
    1             each block's idf: 0 for padding, NaN if an id is out of range
    2 + position  each block's id at that position
    then          a table [WORDS, 32] for each digit and position
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cige_fast.kernels.block_hash import block_keys
from cige_fast.kernels.frequency import Table, find_counts
from cige_fast.kernels.launch import ceil_div, launch
from cige_fast.ops.score import ScoreSettings

WORDS = tl.constexpr(4)
CHUNK = tl.constexpr(32 * 4)  # a grid's blocks are padded to whole chunks
LOW_DIGITS = tl.constexpr(3)  # always compared; the others only where ids need them


@triton.jit
def _log_ratio(documents, counts):
    """ln(documents / counts), accurate also for a block that nearly every image has."""
    excess = (documents - counts).to(tl.float32) / counts.to(tl.float32)
    ratio = 1 + excess
    return tl.where(ratio == 1, excess, tl.log(ratio) * (excess / tl.maximum(ratio - 1, 1e-30)))


@triton.jit(
    do_not_specialize=[
        "bits",
        "record_rows",
        "documents",
        "top_id",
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
    chunk = tl.program_id(0)
    tokens_ptr = generated_ptr
    records_ptr += chunk.to(tl.int64) * record_rows * CHUNK
    generated_chunks = batch * tl.cdiv((height - N + 1) * (width - N + 1), CHUNK)
    if chunk >= generated_chunks:
        chunk -= generated_chunks
        tokens_ptr = reference_ptr
        height = other_height
        width = other_width
    across = width - N + 1
    total = (height - N + 1) * across
    tokens_ptr += (chunk // tl.cdiv(total, CHUNK)).to(tl.int64) * height * width
    lanes = tl.arange(0, 32)[:, None]
    words = tl.arange(0, WORDS)[None, :]
    blocks = chunk % tl.cdiv(total, CHUNK) * CHUNK + words * 32 + lanes
    live = blocks < total
    corners = tokens_ptr + (blocks + blocks // across * (N - 1))

    keys = block_keys(corners, width, live, N)
    counts = find_counts(keys, live, keys_ptr, counts_ptr, directory_ptr, bits)
    idf = _log_ratio(documents, tl.maximum(counts, 1))
    earlier = (lanes[None, :, :] < lanes[:, None, :]).to(tl.int32)
    rank = tl.sum((counts[None, :, :] + earlier > counts[:, None, :]).to(tl.int32), 1)
    own_ptr = records_ptr + words * 32 + rank
    own_bit = 1 << rank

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
            tl.store(records_ptr + table_start(digit, position, N * N) + words * 32 + lanes, table)
            ids >>= 5


@triton.jit
def table_start(digit, position, POSITIONS: tl.constexpr):
    """Where in a record the table of that digit and position starts."""
    return (2 + (1 + digit) * POSITIONS + position) * CHUNK


class Layout(NamedTuple):
    """Where a batch's records lie: the generated grids' first, and then the references'.

    Kernels take these fields as arguments, in this order.
    """

    record_rows: int
    batch: int
    references: int  # of each sample
    chunks: int  # of a generated grid
    other_chunks: int  # of a reference

    @property
    def sample_chunks(self) -> int:
        """How many chunks a generated grid and its references have."""
        return self.chunks + self.references * self.other_chunks

    @property
    def sample_words(self) -> int:
        """How many 32-bit words their records take."""
        return self.sample_chunks * self.record_rows * CHUNK.value


def layout_of(generated: Tensor, reference: Tensor, settings: ScoreSettings) -> Layout:
    """The layout for [B, H, W] grids and their [B, m, H', W'] references."""
    n = settings.n
    batch, height, width = generated.shape
    _, references, other_height, other_width = reference.shape
    digits = max(LOW_DIGITS.value, ceil_div((settings.id_limit - 1).bit_length(), 5))
    return Layout(
        record_rows=2 + (1 + digits) * n * n,
        batch=batch,
        references=references,
        chunks=ceil_div((height - n + 1) * (width - n + 1), CHUNK.value),
        other_chunks=ceil_div((other_height - n + 1) * (other_width - n + 1), CHUNK.value),
    )


def pack(
    generated: Tensor, reference: Tensor, table: Table, settings: ScoreSettings, layout: Layout
) -> Tensor:
    """The records of those grids, which must be `aligned`, as one int32 vector."""
    batch, height, width = generated.shape
    _, _, other_height, other_width = reference.shape
    records = generated.new_empty(batch * layout.sample_words, dtype=torch.int32)
    launch(
        _pack,
        batch * layout.sample_chunks,
        generated,
        reference,
        records,
        *table,
        layout.record_rows,
        settings.documents,
        settings.id_limit - 1,
        batch,
        height,
        width,
        other_height,
        other_width,
        N=settings.n,
        num_warps=1,
        maxnreg=168 if settings.n > 2 else None,
    )
    return records

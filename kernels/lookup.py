"""Exact nearest-code lookup: tensor cores screen in fp16, full precision decides.

Codes are grouped with their neighbours into cells. A tile of codes holds one cell for each of
its slots. `_screen` keeps, for each latent and slot, the two smallest cell distances, and names
the cells that its error bound cannot rule out. `_decide` measures the codes of those cells.
docs/reference/exactness.md derives the bound.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from cige_fast.kernels.launch import aligned, ceil_div, launch, power_of_two

ROUNDING_ROWS = 32  # the latents that one program of `_round` takes
RADIUS = 64  # the centred codes are scaled to at most this length
FAR = tl.constexpr(5000.0)  # the longest scaled latent whose squared length fits the screen
UNIT = tl.constexpr(256.0)  # splits large terms into two fp16 factors
WHOLE_SLOT = tl.constexpr(1 << 30)  # flags a cell: its slot's cells in all earlier tiles count too
LARGEST = tl.constexpr(2**31 - 1)


@dataclass(frozen=True)
class Tiles:
    """How the screen is divided among programs, and with `decide_` how the decision is."""

    rows: int = 128  # latents
    codes: int = 128
    slots: int = 16  # the cells in a tile of codes
    dims: int = 64  # wider latents are read again for each tile of codes
    warps: int = 8
    stages: int = 3
    decide_rows: int = 4
    decide_dims: int = 32
    decide_warps: int = 1


def default_tiles(dim: int, shared_memory: int) -> Tiles:
    """The tiles for codes of that width, where a program has so many bytes of shared memory."""
    if dim <= 16:
        return Tiles(dims=16, warps=4, decide_rows=8)
    if 64 < dim <= 256 and shared_memory > 200_000:
        return Tiles(dims=power_of_two(dim), slots=32, stages=2, decide_rows=2, decide_dims=64)
    if dim > 64:
        return Tiles(slots=32, stages=2, decide_rows=2, decide_dims=64)
    return Tiles(dims=power_of_two(dim))


@triton.jit
def _load(ptr, rows, live, dims, DIM: tl.constexpr):
    mask = live[:, None] & (dims < DIM)[None, :]
    return tl.load(ptr + rows[:, None] * DIM + dims[None, :], mask=mask, other=0.0)


@triton.jit
def _unit_factor(ptr, rows, live, DIM: tl.constexpr, DIMS: tl.constexpr, COSINE: tl.constexpr):
    """What each latent is multiplied by before it is compared."""
    if COSINE:
        total = tl.zeros(rows.shape, tl.float64)
        for start in range(0, DIM, DIMS):
            part = _load(ptr, rows, live, start + tl.arange(0, DIMS), DIM).to(tl.float64)
            total += tl.sum(part * part, 1)
        factor = 1.0 / tl.sqrt(tl.where(total == 0, 1.0, total))
    else:
        factor = tl.full(rows.shape, 1.0, tl.float32)
    return factor


@triton.jit(do_not_specialize=["count"])
def _round(
    latents_ptr,  # [count, DIM]
    centre_ptr,  # [PADDED]
    scale_ptr,  # [1]
    rounded_ptr,  # out [padded count, PADDED] fp16: centred and scaled
    stats_ptr,  # out [padded count, 2]: length², NaN if not finite; how far rounding moved it
    count: tl.int64,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    COSINE: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < count
    factor = _unit_factor(latents_ptr, rows, live, DIM, DIMS, COSINE)
    squared = tl.zeros([ROWS], tl.float32)
    moved = tl.zeros([ROWS], tl.float32)
    for start in range(0, PADDED, DIMS):
        dims = start + tl.arange(0, DIMS)
        given = _load(latents_ptr, rows, live, dims, DIM)
        centred = given * factor[:, None] - tl.load(centre_ptr + dims)[None, :]
        precise = (centred * tl.load(scale_ptr)).to(tl.float32)
        tl.store(rounded_ptr + rows[:, None] * PADDED + dims[None, :], precise.to(tl.float16))
        rounded = precise.to(tl.float16).to(tl.float32)
        if given.dtype == tl.float64:
            given = tl.where(tl.abs(given) < 1e100, 0.0, float("nan"))
        squared += tl.sum(rounded * rounded + given.to(tl.float32) * 0, 1)
        moved += tl.sum((precise - rounded) * (precise - rounded), 1)
    tl.store(stats_ptr + 2 * rows, squared)
    tl.store(stats_ptr + 2 * rows + 1, tl.sqrt(moved))


@triton.jit(do_not_specialize=["tile_count", "tile_mask"])
def _screen(
    latents_ptr,  # [padded count, PADDED] fp16
    stats_ptr,  # [padded count, 2]
    codes_ptr,  # [tile_count * CODES, PADDED] fp16: centred, scaled and negated
    extras_ptr,  # [tile_count * CODES, 16] fp16: adds the squared lengths to the product
    cells_ptr,  # out [padded count, SLOTS]: the cell to measure in each slot, or -1
    tile_count,
    tile_mask,
    code_rounding,  # a rounded code moves by at most this share of its length
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    CODES: tl.constexpr,
    SLOTS: tl.constexpr,
    DIMS: tl.constexpr,
):
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, DIMS)
    latents_ptr += first_row * PADDED + rows[:, None] * PADDED + dims[None, :]
    stats_ptr += 2 * first_row + 2 * rows
    squared = tl.load(stats_ptr)
    if PADDED == DIMS:
        latents = tl.load(latents_ptr)

    # The product is offset + |code|²/2 - latent·code: positive, so its bits order as integers.
    offset = (squared * (0.501 / UNIT)).to(tl.float16)
    extra = tl.arange(0, 16)
    constants = tl.where(extra == 4, UNIT, 1.0).to(tl.float16)
    extras = tl.where(extra[None, :] == 3, offset[:, None], constants[None, :])

    best = tl.full([ROWS, SLOTS], LARGEST, tl.int32)  # the low bits hold the tile
    second = tl.full([ROWS, SLOTS], LARGEST, tl.int32)
    columns = tl.arange(0, CODES)[None, :]
    for tile in range(tile_count):
        first = tl.cast(tile, tl.int64) * CODES
        tile_ptr = codes_ptr + first * PADDED + columns * PADDED + dims[:, None]
        if PADDED == DIMS:
            product = tl.dot(latents, tl.load(tile_ptr))
        else:
            product = tl.zeros([ROWS, CODES], tl.float32)
            for start in range(0, PADDED, DIMS):
                product = tl.dot(tl.load(latents_ptr + start), tl.load(tile_ptr + start), product)
        lengths = tl.load(extras_ptr + first * 16 + columns * 16 + extra[:, None])
        product = tl.dot(extras, lengths, product).to(tl.int32, bitcast=True)
        nearest = tl.min(tl.reshape(product, [ROWS, CODES // SLOTS, SLOTS]), 1)
        nearest = (nearest & ~tile_mask) | tile
        second = tl.minimum(second, tl.maximum(best, nearest))
        best = tl.minimum(best, nearest)

    least = (tl.maximum(tl.min(best, 1), 0) | tile_mask).to(tl.float32, bitcast=True)
    distance = tl.maximum(2 * (least - UNIT * offset.to(tl.float32)) + squared, 0.0)
    length = tl.sqrt(squared)
    code_length = 1.1 * (length + tl.sqrt(distance)) + 2.0**-8
    both = length + code_length
    summing = 2.0**-22 * (PADDED * length * code_length + 4 * both * both + 1)
    rounding = tl.load(stats_ptr + 1) + 2.0**-22 * length + code_rounding * code_length
    rounding += 2.0**-25 * PADDED**0.5
    margin = summing + 2 * rounding * (tl.sqrt(distance + 2 * summing) + rounding)
    limit = ((least + 1.01 * margin).to(tl.int32, bitcast=True) | tile_mask)[:, None]

    slots = tl.arange(0, SLOTS)[None, :]
    cells = tl.where(best <= limit, (best & tile_mask) * SLOTS + slots, -1)
    whole = (second <= limit) | ~(length < FAR)[:, None]
    cells = tl.where(whole, WHOLE_SLOT + (tile_count - 1) * SLOTS + slots, cells)
    cells = tl.where(squared[:, None] >= 0, cells, -1)
    tl.store(cells_ptr + first_row * SLOTS + rows[:, None] * SLOTS + slots, cells)


@triton.jit(do_not_specialize=["count"])
def _decide(
    latents_ptr,  # [count, DIM]
    codes_ptr,  # [cells * CELL, DIM], unrounded
    code_ids_ptr,  # [cells * CELL]
    cells_ptr,  # [count, SLOTS]
    ids_ptr,  # out [count]; -1 for a latent that is not finite
    count: tl.int64,
    DIM: tl.constexpr,
    COSINE: tl.constexpr,
    ROWS: tl.constexpr,
    CELL: tl.constexpr,
    SLOTS: tl.constexpr,
    DIMS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < count
    factor = _unit_factor(latents_ptr, rows, live, DIM, DIMS, COSINE)
    pending = tl.load(
        cells_ptr + rows[:, None] * SLOTS + tl.arange(0, SLOTS)[None, :], live[:, None], other=-1
    )
    wide: tl.constexpr = latents_ptr.dtype.element_ty == tl.float64
    dtype: tl.constexpr = tl.float64 if wide else codes_ptr.dtype.element_ty
    best = tl.full([ROWS, CELL], float("inf"), dtype)
    best_ids = tl.full([ROWS, CELL], LARGEST, tl.int32)
    cell = tl.max(pending, 1)
    while tl.max(cell) >= 0:
        active = cell >= 0
        places = ((cell & (WHOLE_SLOT - 1)).to(tl.int64) * CELL)[:, None] + tl.arange(0, CELL)
        ids = tl.load(code_ids_ptr + places, active[:, None], other=LARGEST)
        squares = tl.zeros([ROWS, CELL, DIMS], dtype)
        for start in tl.range(0, DIM, DIMS, loop_unroll_factor=4):
            dims = start + tl.arange(0, DIMS)[None, None, :]
            mask = active[:, None, None] & (dims < DIM)
            latents = tl.load(latents_ptr + rows[:, None, None] * DIM + dims, mask, 0.0)
            codes = tl.load(codes_ptr + places[:, :, None] * DIM + dims, mask, 0.0)
            difference = latents.to(dtype) * factor[:, None, None] - codes
            squares += difference * difference
        distance = tl.sum(squares, 2)
        better = active[:, None] & ((distance < best) | ((distance == best) & (ids < best_ids)))
        best = tl.where(better, distance, best)
        best_ids = tl.where(better, ids, best_ids)
        following = tl.where(cell >= WHOLE_SLOT + SLOTS, cell - SLOTS, -1)
        pending = tl.where(pending == cell[:, None], following[:, None], pending)
        cell = tl.max(pending, 1)
    ids = tl.min(tl.where(best == tl.min(best, 1)[:, None], best_ids, LARGEST), 1)
    tl.store(ids_ptr + rows, tl.where(ids == LARGEST, -1, ids), mask=live)


class Codes:
    """A codebook laid out for the kernels, on one device."""

    def __init__(
        self, vectors: Tensor, ids: Tensor, cosine: bool, device: torch.device, tiles: Tiles
    ) -> None:
        """`vectors` are distinct float64 codes [K, D], ordered so that neighbours are close."""
        size, dim = vectors.shape
        self.cosine = cosine
        self.tiles = tiles
        self.tile_count = ceil_div(size, tiles.codes)
        radius = float((vectors - vectors.mean(0)).norm(dim=1).max())
        scale = 2.0 ** -math.ceil(math.log2(radius / RADIUS)) if radius else 1.0
        # fp32 may decide if it holds the codes, and no squared difference leaves its range.
        sizes = vectors.abs().masked_fill(vectors == 0, 1)
        fits = sizes.min() > 2**-35 and sizes.max() < 2**35 and (vectors.float() == vectors).all()
        dtype = torch.float32 if fits and not cosine else torch.float64
        centre = vectors.mean(0).to(dtype)

        precise = (vectors - centre) * scale
        rounded = precise.half()
        moved = (precise - rounded).norm(dim=1) - 2.0**-25 * dim**0.5
        self.rounding = float((moved / precise.norm(dim=1).clamp_min(1e-30)).max().clamp_min(0))
        padded_size = self.tile_count * tiles.codes
        padded_dim = ceil_div(dim, tiles.dims) * tiles.dims
        screen = torch.zeros(padded_size, padded_dim, dtype=torch.float16)
        screen[:size, :dim] = -rounded
        extras = torch.zeros(padded_size, 16, dtype=torch.float16)
        remainder = rounded.double().square().sum(1) / 2
        for piece in range(3):
            extras[:size, piece] = remainder
            remainder -= extras[:size, piece]
        extras[:, 3] = UNIT.value
        extras[size:, 4] = 60000  # puts the padding beyond every code

        def by_slot(table: Tensor) -> Tensor:
            """Spreads each cell's codes over the columns that one GPU thread holds."""
            cells = table.view(self.tile_count, tiles.slots, -1, table.shape[1])
            return cells.transpose(1, 2).reshape(table.shape).to(device)

        self.screen = by_slot(screen)
        self.extras = by_slot(extras)
        places = torch.arange(padded_size).clamp_max(size - 1)
        self.exact = vectors[places].to(device, dtype)
        self.ids = ids[places].to(device, torch.int32)
        self.centre = torch.nn.functional.pad(centre, (0, padded_dim - dim)).to(device)
        self.scale = torch.tensor([scale], dtype=dtype).to(device)


def lookup(latents: Tensor, codes: Codes) -> Tensor:
    """[N, D] latents -> int64 [N]."""
    latents = aligned(latents)
    tiles = codes.tiles
    count, dim = latents.shape
    value_registers = 2 if torch.float64 in (latents.dtype, codes.exact.dtype) else 1
    programs = ceil_div(count, tiles.rows)
    padded = len(codes.centre)
    rounded = latents.new_empty((programs * tiles.rows, padded), dtype=torch.float16)
    stats = latents.new_empty((len(rounded), 2), dtype=torch.float32)
    cells = latents.new_empty((len(rounded), tiles.slots), dtype=torch.int32)
    ids = latents.new_empty(count, dtype=torch.int64)
    launch(
        _round,
        len(rounded) // ROUNDING_ROWS,
        latents,
        codes.centre,
        codes.scale,
        rounded,
        stats,
        count,
        DIM=dim,
        PADDED=padded,
        COSINE=codes.cosine,
        ROWS=ROUNDING_ROWS,
        DIMS=min(tiles.dims, 64 // value_registers),
    )
    launch(
        _screen,
        programs,
        rounded,
        stats,
        codes.screen,
        codes.extras,
        cells,
        codes.tile_count,
        power_of_two(codes.tile_count) - 1,
        codes.rounding,
        PADDED=padded,
        ROWS=tiles.rows,
        CODES=tiles.codes,
        SLOTS=tiles.slots,
        DIMS=tiles.dims,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    dims = min(power_of_two(dim), tiles.decide_dims // value_registers)
    launch(
        _decide,
        ceil_div(count, tiles.decide_rows),
        latents,
        codes.exact,
        codes.ids,
        cells,
        ids,
        count,
        DIM=dim,
        COSINE=codes.cosine,
        ROWS=tiles.decide_rows,
        CELL=tiles.codes // tiles.slots,
        SLOTS=tiles.slots,
        DIMS=dims,
        num_warps=tiles.decide_warps,
        num_stages=1,
    )
    return ids

"""The k nearest codes, exactly: a float32 product screens, float64 differences decide.

A first pass over the codes keeps the least upper bound in each of CODES columns. The kth least
of those bounds the kth distance. A second pass measures every code that may lie within it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cige_fast.kernels.launch import aligned, ceil_div, launch, power_of_two

ROWS = 32  # the latents that one program takes
CODES = 64  # that it screens at a time
LARGEST = tl.constexpr(2**31 - 1)


@triton.jit
def _bounds(
    centred_ptr, screen_ptr, squares_ptr, length, first, PADDED: tl.constexpr, CODES: tl.constexpr
):
    """[ROWS, CODES] lower and upper bounds on |code|² - 2 latent·code; infinite for padding."""
    dims = tl.arange(0, 16)
    columns = first + tl.arange(0, CODES).to(tl.int64)
    product = tl.zeros([length.shape[0], CODES], tl.float32)
    for start in range(0, PADDED, 16):
        codes = tl.load(screen_ptr + columns[None, :] * PADDED + (start + dims)[:, None])
        product = tl.dot(
            tl.load(centred_ptr + (start + dims)[None, :]), codes, product, input_precision="ieee"
        )
    squares = tl.load(squares_ptr + columns)[None, :]
    size = tl.minimum(squares, 1.0)
    error = 2.0**-23 * (PADDED + 8) * (size + 2 * length[:, None] * tl.sqrt(size)) + 1e-30
    return squares - 2 * product - error, squares - 2 * product + error


@triton.jit(do_not_specialize=["count", "size", "k"])
def _nearest(
    latents_ptr,  # [count, DIM] float64
    centred_ptr,  # [count, PADDED] float32: centred and scaled like the screen's codes
    lengths_ptr,  # [count] of those; NaN if a latent is not finite
    screen_ptr,  # [padded size, PADDED] float32, within the unit ball
    squares_ptr,  # [padded size]
    codes_ptr,  # [size, DIM] float64
    code_ids_ptr,  # [size]
    ids_ptr,  # out [count, k]
    distances_ptr,  # out [count, k]
    count: tl.int64,
    size,
    k,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    CODES: tl.constexpr,
    SLOTS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < count
    rows = tl.minimum(rows, count - 1)
    centred_ptr += rows[:, None] * PADDED
    length = tl.load(lengths_ptr + rows)
    columns = tl.arange(0, CODES)[None, :]
    least = tl.full([ROWS, CODES], float("inf"), tl.float32)
    for first in range(0, size, CODES):
        _, upper = _bounds(centred_ptr, screen_ptr, squares_ptr, length, first, PADDED, CODES)
        least = tl.minimum(least, upper)
    for _drop in range(k - 1):
        least = tl.where(columns == tl.argmin(least, 1)[:, None], float("inf"), least)
    limit = tl.min(least, 1)[:, None]

    slots = tl.arange(0, SLOTS)[None, :]
    best = tl.full([ROWS, SLOTS], float("inf"), tl.float64)  # in no order
    best_ids = tl.zeros([ROWS, SLOTS], tl.int32) + (LARGEST - slots)
    best = tl.where(slots < k, best, -1.0)
    for first in range(0, size, CODES):
        lower, _ = _bounds(centred_ptr, screen_ptr, squares_ptr, length, first, PADDED, CODES)
        wanted = (lower <= limit) & (first + columns < size) & (length >= 0)[:, None]
        pending = tl.where(wanted, columns, -1)
        column = tl.max(pending, 1)
        while tl.max(column) >= 0:
            code = first + tl.maximum(column, 0).to(tl.int64)
            distance = tl.zeros([ROWS], tl.float64)
            for start in range(0, DIM, 16):
                dims = start + tl.arange(0, 16)[None, :]
                difference = tl.load(latents_ptr + rows[:, None] * DIM + dims, dims < DIM, 0.0)
                difference -= tl.load(codes_ptr + code[:, None] * DIM + dims, dims < DIM, 0.0)
                distance += tl.sum(difference * difference, 1)
            code_id = tl.load(code_ids_ptr + code)
            worst = tl.max(best, 1)
            worst_id = tl.max(tl.where(best == worst[:, None], best_ids, -1), 1)
            better = (distance < worst) | ((distance == worst) & (code_id < worst_id))
            replaced = (better & (column >= 0))[:, None] & (best_ids == worst_id[:, None])
            best = tl.where(replaced, distance[:, None], best)
            best_ids = tl.where(replaced, code_id[:, None], best_ids)
            pending = tl.where(pending == column[:, None], -1, pending)
            column = tl.max(pending, 1)

    best = tl.where(slots < k, best, float("inf"))
    for place in range(k):
        nearest = tl.min(best, 1)
        ids = tl.min(tl.where(best == nearest[:, None], best_ids, LARGEST), 1)
        tl.store(ids_ptr + rows * k + place, tl.where(length >= 0, ids, -1), live)
        tl.store(distances_ptr + rows * k + place, (nearest + 0 * length).to(tl.float32), live)
        best = tl.where(best_ids == ids[:, None], float("inf"), best)


class Codes:
    """Distinct float64 codes [K, D], laid out for the kernel on one device."""

    def __init__(self, vectors: Tensor, ids: Tensor, device: torch.device) -> None:
        size, dim = vectors.shape
        centred = vectors - vectors.mean(0)
        self.scale = 1 / (float(centred.norm(dim=1).max()) or 1)
        screen = torch.zeros(ceil_div(size, CODES) * CODES, ceil_div(dim, 16) * 16)
        screen[:size, :dim] = centred * self.scale
        squares = screen.double().square().sum(1).float()
        squares[size:] = torch.inf
        self.centre = vectors.mean(0).to(device)
        self.screen = screen.to(device)
        self.squares = squares.to(device)
        self.exact = vectors.to(device)
        self.ids = ids.int().to(device)


def nearest(latents: Tensor, codes: Codes, k: int) -> tuple[Tensor, Tensor]:
    """float64 [N, D] -> int64 ids and float32 squared distances, [N, k] each."""
    count, dim = latents.shape
    padded = codes.screen.shape[1]
    centred = (latents - codes.centre) * codes.scale
    lengths = centred.norm(dim=1, keepdim=True)
    # From beyond 1e15 radii all codes are equally far, and float32 would overflow.
    shrink = (1e15 / lengths).clamp_max(1)
    centred = torch.nn.functional.pad((centred * shrink).float(), (0, padded - dim))
    ids = latents.new_empty((count, k), dtype=torch.int64)
    distances = centred.new_empty((count, k))
    launch(
        _nearest,
        ceil_div(count, ROWS),
        aligned(latents),
        aligned(centred),
        (lengths * shrink).float(),
        codes.screen,
        codes.squares,
        codes.exact,
        codes.ids,
        ids,
        distances,
        count,
        len(codes.exact),
        k,
        DIM=dim,
        PADDED=padded,
        ROWS=ROWS,
        CODES=CODES,
        SLOTS=max(16, power_of_two(k)),
        num_warps=8,
        num_stages=2,
        maxnreg=255,
    )
    return ids, distances

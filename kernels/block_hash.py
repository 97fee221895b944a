"""The 64-bit key of each n×n block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cige_fast.kernels.launch import aligned, ceil_div, launch
from cige_fast.ops import block_hash as definition

BLOCKS = 256
SEED = tl.constexpr(definition.SEED)
MULTIPLIER = tl.constexpr(definition.MULTIPLIER)


@triton.jit
def block_keys(corners, width, live, N: tl.constexpr):
    """The keys of the blocks whose first tokens `corners` points to, in rows of `width` tokens."""
    keys = tl.full(live.shape, SEED, tl.uint64)
    for offset in tl.static_range(N * N):
        ids = tl.load(corners + (offset // N) * width + offset % N, live, other=0)
        keys = (keys ^ ids.to(tl.uint64)) * MULTIPLIER
        keys ^= keys >> 32
    return keys.to(tl.int64, bitcast=True)


@triton.jit(do_not_specialize=["total", "height", "width"])
def _block_hash(
    tokens_ptr, keys_ptr, total: tl.int64, height, width, N: tl.constexpr, BLOCKS: tl.constexpr
):
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    live = blocks < total
    line = blocks // (width - N + 1)
    row = line + line // (height - N + 1) * (N - 1)
    corners = tokens_ptr + row * width + blocks % (width - N + 1)
    tl.store(keys_ptr + blocks, block_keys(corners, width, live, N), live)


def block_hash(tokens: Tensor, n: int) -> Tensor:
    """int64 [B, H, W] -> int64 [B, H - n + 1, W - n + 1]."""
    batch, height, width = tokens.shape
    keys = tokens.new_empty((batch, height - n + 1, width - n + 1), dtype=torch.int64)
    launch(
        _block_hash,
        ceil_div(keys.numel(), BLOCKS),
        aligned(tokens),
        keys,
        keys.numel(),
        height,
        width,
        N=n,
        BLOCKS=BLOCKS,
    )
    return keys

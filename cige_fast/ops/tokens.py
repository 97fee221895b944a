"""The limits on token grids, and their checks."""

import torch
from torch import Tensor

from cige_fast.base.checks import Array, as_tensor

TokensLike = Array  # grids of token ids, of any integer type
ID_LIMIT = 2**31
MAX_N = 4
MAX_TOKENS = 1024 * 1024
_SHAPES = {3: "[B, H, W]", 4: "[B, m, H, W]"}


def as_tokens(value: TokensLike, name: str, n: int, dims: tuple[int, ...] = (3,)) -> Tensor:
    """Token grids as int64. Their values are left to `check_ids`, which waits for the device."""
    tokens = as_tensor(value, name)
    if tokens.is_floating_point() or tokens.is_complex() or tokens.dtype == torch.bool:
        raise TypeError(f"{name} must hold integer token ids, not {tokens.dtype}")
    if tokens.dim() not in dims:
        shapes = " or ".join(_SHAPES[count] for count in dims)
        raise ValueError(f"{name} must have shape {shapes}, not {list(tokens.shape)}")
    height, width = tokens.shape[-2:]
    if min(height, width) < n:
        raise ValueError(f"{name} has a {height}x{width} grid, smaller than a block (n = {n})")
    if height * width > MAX_TOKENS:
        raise ValueError(f"{name} has a {height}x{width} grid; the limit is {MAX_TOKENS:,} tokens")
    return tokens.long()


def check_ids(tokens: Tensor, name: str, limit: int) -> None:
    """Refuses an id that is negative or not below `limit`. It waits for the device."""
    if tokens.numel():
        # NumPy on a CPU, as PyTorch's threads would go on spinning against ours.
        values = tokens.numpy() if tokens.is_cpu else tokens
        for extreme in int(values.min()), int(values.max()):
            if not 0 <= extreme < limit:
                raise ValueError(f"{name} holds the token id {extreme}, out of range [0, {limit})")

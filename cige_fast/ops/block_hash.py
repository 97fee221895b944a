"""The 64-bit key of each n×n block. The function is part of the index's file format."""

import torch
from torch import Tensor

from cige_fast.ops.backend import buffer, choose, cpp, kernels, register

SEED = 0x243F6A8885A308D3
MULTIPLIER = 0x5851F42D4C957F2D


def blocks(tokens: Tensor, n: int) -> Tensor:
    """[..., H, W] -> [..., H - n + 1, W - n + 1, n²]: each block's ids, row by row."""
    return tokens.unfold(-2, n, 1).unfold(-2, n, 1).flatten(-2)


def reference(tokens: Tensor, n: int) -> Tensor:
    """The op in PyTorch, whose int64 products wrap around as the other back ends' do."""
    keys = torch.tensor(SEED, device=tokens.device)
    for ids in blocks(tokens, n).unbind(-1):
        keys = (keys ^ ids) * MULTIPLIER
        keys ^= (keys >> 32) & 0xFFFFFFFF
    return keys.contiguous()


def _empty(tokens: Tensor, n: int, backend: str) -> Tensor:
    batch, height, width = tokens.shape
    return tokens.new_empty((batch, height - n + 1, width - n + 1))


def _block_hash(tokens: Tensor, n: int, backend: str) -> Tensor:
    """int64 [B, H, W] -> int64 [B, H - n + 1, W - n + 1]."""
    backend = choose(backend, tokens.device)
    if not len(tokens):
        return _empty(tokens, n, backend)
    if backend == "reference":
        return reference(tokens, n)
    if backend == "triton":
        return kernels("block_hash").block_hash(tokens, n)
    keys = cpp().block_hash(buffer(tokens), n, torch.get_num_threads())
    return torch.from_numpy(keys).to(tokens.device)


block_hash = register("block_hash", _block_hash, _empty)

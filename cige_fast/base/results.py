"""Results that a caller can keep by the million without fragmenting the heap.

PyTorch aligns a large batch by cutting a sliver off each end of its memory. A small tensor that is
made while the batch lives takes those slivers for its own bookkeeping. If it is kept, the freed
batch can never merge with its neighbours, the next batch does not fit there, and under glibc the
process grows by a whole batch on every call. So results go into tensors that were made in bulk.
"""

import functools

import torch
from torch import Tensor

MOST_STOCK_BYTES = 2**22
MOST_RESULT_BYTES = 2**17
FIRST_STOCK = 16
LARGEST_STOCK = 2048


class _Stock:
    """Unused tensors of one shape and type. Each refill is larger, so refills become rare."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        self._shape = shape
        self._dtype = dtype
        self._largest = min(LARGEST_STOCK, MOST_STOCK_BYTES // (shape.numel() * dtype.itemsize))
        self._refill = FIRST_STOCK
        self._tensors: list[Tensor] = []

    def take(self) -> Tensor:
        try:
            return self._tensors.pop()  # atomic, so threads need no lock
        except IndexError:
            with torch.inference_mode(False):
                made = [
                    torch.empty(self._shape, dtype=self._dtype, device="cpu")
                    for _ in range(self._refill)
                ]
            self._refill = min(self._largest, 8 * self._refill)
            taken = made.pop()
            self._tensors = made
            return taken


_stock_of = functools.lru_cache(maxsize=8)(_Stock)


def for_keeping(result: Tensor) -> Tensor:
    """The same values, in a tensor of their own that does not pin freed memory."""
    if torch.compiler.is_compiling() or not result.is_cpu:
        return result
    if not 0 < result.nbytes <= MOST_RESULT_BYTES:
        return result
    return _stock_of(result.shape, result.dtype).take().copy_(result)

"""Look-up of block keys in the document-frequency table."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Table(NamedTuple):
    """An index's keys and counts on one device. Kernels take the fields in this order."""

    keys: Tensor  # int64, ascending
    counts: Tensor  # int32
    directory: Tensor  # int32: where the keys with each value of the top `bits` start
    bits: int


@triton.jit
def find_counts(keys, live, keys_ptr, counts_ptr, directory_ptr, bits):
    """Each key's count, or 0, by bisecting its bucket."""
    bucket = (keys >> (64 - bits).to(tl.int64)) + (1 << (bits - 1))
    low = tl.load(directory_ptr + bucket, live, other=0)
    high = tl.load(directory_ptr + bucket + 1, live, other=0)
    place = tl.full(keys.shape, -1, tl.int32)
    while tl.max(high - low) > 0:
        searching = low < high
        middle = low + (high - low) // 2
        stored = tl.load(keys_ptr + middle, searching, other=0)
        place = tl.where(searching & (stored == keys), middle, place)
        low = tl.where(searching & (stored <= keys), middle + 1, low)
        high = tl.where(searching & (stored >= keys), middle, high)
    return tl.load(counts_ptr + place, place >= 0, other=0)

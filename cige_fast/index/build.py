"""Counting how many images hold each block."""

import numpy as np
import torch
from torch import Tensor

from cige_fast.ops.block_hash import block_hash

_MIN_PENDING = 2**22


def _run_starts(ascending: np.ndarray) -> np.ndarray:
    """Along the last axis, which values differ from the one before."""
    starts = np.ones(ascending.shape, bool)
    np.not_equal(ascending[..., 1:], ascending[..., :-1], out=starts[..., 1:])
    return starts


class BlockCounter:
    """Its memory grows with the number of distinct blocks, not with the number of images."""

    def __init__(self, n: int) -> None:
        self.n, self.documents = n, 0
        self._keys, self._counts = np.empty(0, np.int64), np.empty(0, np.int32)
        self._pending: list[np.ndarray] = []
        self._pending_size = 0

    def add(self, tokens: Tensor) -> None:
        keys = block_hash(tokens, self.n, "auto").flatten(1).numpy(force=True)
        keys.sort(axis=1)
        self._pending.append(keys[_run_starts(keys)])
        self._pending_size += len(self._pending[-1])
        self.documents += len(tokens)
        if self._pending_size > max(_MIN_PENDING, len(self._keys) // 2):
            self._merge()

    def finish(self) -> tuple[Tensor, Tensor]:
        """Ascending keys and their counts. A count of 1 weighs as much as none, so it is left out."""
        self._merge()
        kept = self._counts > 1
        return torch.from_numpy(self._keys[kept]), torch.from_numpy(self._counts[kept])

    def _merge(self) -> None:
        if not self._pending:
            return
        keys = np.concatenate(self._pending)
        self._pending, self._pending_size = [], 0
        keys.sort()
        starts = np.flatnonzero(_run_starts(keys))
        keys, counts = keys[starts], np.diff(starts, append=len(keys)).astype(np.int32)
        places = np.searchsorted(self._keys, keys)
        known = places < len(self._keys)
        known[known] = self._keys[places[known]] == keys[known]
        self._counts[places[known]] += counts[known]
        self._keys = np.insert(self._keys, places[~known], keys[~known])
        self._counts = np.insert(self._counts, places[~known], counts[~known])

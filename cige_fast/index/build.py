"""Counting how many images hold each block, in bounded memory.

A run is the sorted keys of some images, with each key once an image. Runs wait on disk, and are
then merged one range of keys at a time.
"""

import collections
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cige_fast.base import storage
from cige_fast.ops.block_hash import block_hash

RUN_TOKENS = 2**23
MERGE_KEYS = 2**21
_RANGES = 4096
_STARTS = np.arange(-_RANGES // 2, _RANGES // 2) * (2**64 // _RANGES)
# A run's int64 values: its number of images, where each range starts and the last ends, its keys.
_HEADER = _RANGES + 2
_MAX_THREADS = 8  # each holds a run in memory


def _threads() -> int:
    return min(_MAX_THREADS, torch.get_num_threads())


def _firsts(ascending: np.ndarray) -> np.ndarray:
    """Along the last axis, which values differ from the one before."""
    firsts = np.ones(ascending.shape, bool)
    np.not_equal(ascending[..., 1:], ascending[..., :-1], out=firsts[..., 1:])
    return firsts


def block_keys(tokens: Tensor, n: int) -> np.ndarray:
    """[B, H, W] -> [B, blocks], in new memory."""
    return block_hash(tokens, n, "auto").flatten(1).numpy(force=True)


def write_run(parts: Sequence[np.ndarray], path: Path) -> None:
    """`parts` come from `block_keys`, and are sorted in place."""
    keys, size = np.empty(sum(part.size for part in parts), np.int64), 0
    for part in parts:
        for some in np.array_split(part, -(-part.size // 2**16) or 1):  # to stay in cache
            some.sort(axis=1)
            distinct = some[_firsts(some)]
            keys[size : size + len(distinct)] = distinct
            size += len(distinct)
    keys = keys[:size]
    keys.sort()
    with path.open("wb") as file:
        file.write(
            np.array(
                [sum(map(len, parts)), *np.searchsorted(keys, _STARTS).tolist(), size], np.int64
            ).data
        )
        file.write(keys.data)


def merge_runs(paths: Sequence[Path]) -> tuple[Tensor, Tensor, int]:
    """Ascending keys, their counts and the number of images.

    A count of 1 weighs as much as none, so it is left out.
    """
    headers = np.array([np.fromfile(path, np.int64, _HEADER) for path in paths]).reshape(
        -1, _HEADER
    )
    starts = headers[:, 1:]
    edges = np.flatnonzero(_firsts(starts.sum(0)[:-1] // MERGE_KEYS)).tolist() + [_RANGES]

    def count(first: int, last: int) -> tuple[np.ndarray, np.ndarray]:
        sizes = starts[:, last] - starts[:, first]
        keys = np.empty(sizes.sum(), np.int64)
        for path, start, part in zip(
            paths, starts[:, first], np.split(keys, sizes.cumsum()), strict=False
        ):
            with open(path, "rb", buffering=0) as file:
                file.seek(8 * (_HEADER + start))
                if file.readinto(part.data) != part.nbytes:
                    raise ValueError(f"{path} is truncated; remove it and run again")
        keys.sort()
        repeats = keys[1:][keys[1:] == keys[:-1]]
        firsts = np.flatnonzero(_firsts(repeats))
        return repeats[firsts], (np.diff(firsts, append=len(repeats)) + 1).astype(np.int32)

    with ThreadPoolExecutor(_threads()) as pool:
        keys, counts = (
            torch.from_numpy(np.concatenate(parts))
            for parts in zip(*pool.map(count, edges, edges[1:]), strict=True)
        )
    return keys, counts, int(headers[:, 0].sum())


def _in_runs(batches: Iterable[Tensor], n: int) -> Iterator[list[np.ndarray]]:
    parts, size = [], 0
    for batch in batches:
        for tokens in batch.split(max(1, 2**20 // (batch.shape[1] * batch.shape[2]))):
            parts.append(block_keys(tokens, n))
            size += tokens.numel()
            if size >= RUN_TOKENS:
                yield parts
                parts, size = [], 0
    yield parts


def count_blocks(
    batches: Iterable[Tensor], n: int, scratch: storage.PathLike | None
) -> tuple[Tensor, Tensor, int]:
    """Like `merge_runs`, for token grids. The runs go to a temporary folder in `scratch`."""
    with (
        tempfile.TemporaryDirectory(prefix="cige-", dir=scratch) as folder,
        ThreadPoolExecutor(_threads()) as pool,
    ):
        paths: list[Path] = []
        writing: collections.deque[Future[None]] = collections.deque()
        for parts in _in_runs(batches, n):
            paths.append(Path(folder, str(len(paths))))
            writing.append(pool.submit(write_run, parts, paths[-1]))
            if len(writing) > _threads():
                writing.popleft().result()
        for run in writing:
            run.result()
        return merge_runs(paths)

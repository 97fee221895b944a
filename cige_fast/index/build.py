"""Counting how many images hold each block, in bounded memory.

A run is the sorted keys of some images, with each key once an image. Runs wait on disk, and are
then merged one range of keys at a time.
"""

import collections
import functools
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cige_fast.base import storage
from cige_fast.ops.block_hash import block_hash

RUN_TOKENS = 2**23  # in one run, at most
MERGE_KEYS = 2**21  # that a thread merges at once, roughly
_HASHED_TOKENS = 2**20  # that are turned into keys at once
_CACHED_KEYS = 2**16  # that are sorted at once, which stay in cache
_RANGES = 4096  # equal parts of the int64 keys
_STARTS = np.arange(-_RANGES // 2, _RANGES // 2) * (2**64 // _RANGES)
# A run's int64 values: its number of images, where each range starts and the last ends, its keys.
_HEADER = _RANGES + 2
_MAX_THREADS = 8  # each holds a run in memory


class Counts(NamedTuple):
    """Ascending block keys, how many images hold each, and how many images there are."""

    keys: Tensor
    counts: Tensor
    documents: int


def _threads() -> int:
    return min(_MAX_THREADS, torch.get_num_threads())


def _firsts(ascending: np.ndarray) -> np.ndarray:
    """Along the last axis, which values differ from the one before."""
    firsts = np.ones(ascending.shape, bool)
    np.not_equal(ascending[..., 1:], ascending[..., :-1], out=firsts[..., 1:])
    return firsts


def block_keys(tokens: Tensor, n: int) -> np.ndarray:
    """The keys of the n×n blocks of [B, H, W] tokens, as [B, blocks] in new memory."""
    return block_hash(tokens, n, "auto").flatten(1).numpy(force=True)


def write_run(parts: Sequence[np.ndarray], path: Path) -> None:
    """Writes the run of some images. `parts` come from `block_keys`, and are sorted in place."""
    keys = np.empty(sum(part.size for part in parts), np.int64)
    size = 0
    for part in parts:
        pieces = max(1, math.ceil(part.size / _CACHED_KEYS))
        for images in np.array_split(part, pieces):
            images.sort(axis=1)
            distinct = images[_firsts(images)]
            keys[size : size + len(distinct)] = distinct
            size += len(distinct)
    keys = keys[:size]
    keys.sort()
    documents = sum(len(part) for part in parts)
    header = np.array([documents, *np.searchsorted(keys, _STARTS).tolist(), size], np.int64)
    with path.open("wb") as file:
        file.write(header.data)
        file.write(keys.data)


def _count_ranges(
    paths: Sequence[Path], starts: np.ndarray, first: int, last: int
) -> tuple[np.ndarray, np.ndarray]:
    """The keys in the ranges from `first` to before `last` that repeat, and their counts."""
    sizes = starts[:, last] - starts[:, first]
    keys = np.empty(sizes.sum(), np.int64)
    parts = np.split(keys, sizes.cumsum()[:-1])
    for path, start, part in zip(paths, starts[:, first], parts, strict=True):
        with open(path, "rb", buffering=0) as file:
            file.seek(keys.itemsize * (_HEADER + start))
            if file.readinto(part.data) != part.nbytes:
                raise ValueError(f"{path} is truncated; remove it and run again")
    keys.sort()
    repeats = keys[1:][keys[1:] == keys[:-1]]
    firsts = np.flatnonzero(_firsts(repeats))
    counts = np.diff(firsts, append=len(repeats)) + 1
    return repeats[firsts], counts.astype(np.int32)


def merge_runs(paths: Sequence[Path]) -> Counts:
    """The counts of one or more runs together. A count of 1 weighs as none, so it is left out."""
    headers = np.stack([np.fromfile(path, np.int64, _HEADER) for path in paths])
    starts = headers[:, 1:]  # [runs, ranges + 1]
    keys_before = starts[:, :-1].sum(0)
    edges = [*np.flatnonzero(_firsts(keys_before // MERGE_KEYS)).tolist(), _RANGES]
    with ThreadPoolExecutor(_threads()) as pool:
        parts = list(pool.map(functools.partial(_count_ranges, paths, starts), edges, edges[1:]))
    return Counts(
        keys=torch.from_numpy(np.concatenate([keys for keys, _ in parts])),
        counts=torch.from_numpy(np.concatenate([counts for _, counts in parts])),
        documents=int(headers[:, 0].sum()),
    )


def _in_runs(batches: Iterable[Tensor], n: int) -> Iterator[list[np.ndarray]]:
    """The `block_keys` of the batches, a run's worth at a time. The last may be empty."""
    parts = []
    size = 0
    for batch in batches:
        _, height, width = batch.shape
        for tokens in batch.split(max(1, _HASHED_TOKENS // (height * width))):
            parts.append(block_keys(tokens, n))
            size += tokens.numel()
            if size >= RUN_TOKENS:
                yield parts
                parts = []
                size = 0
    yield parts


def count_blocks(batches: Iterable[Tensor], n: int, scratch: storage.PathLike | None) -> Counts:
    """The counts of the n×n blocks of token grids. Runs wait in a temporary folder in `scratch`."""
    place = f"in {scratch or tempfile.gettempdir()} (scratch= moves it)"

    def write(parts: Sequence[np.ndarray], path: Path) -> None:
        with storage.naming_write_errors(place):
            write_run(parts, path)

    with storage.naming_write_errors(place):
        temporary = tempfile.TemporaryDirectory(prefix="cige-", dir=scratch)
    with temporary as folder, ThreadPoolExecutor(_threads()) as pool:
        paths: list[Path] = []
        writing: collections.deque[Future[None]] = collections.deque()
        for parts in _in_runs(batches, n):
            paths.append(Path(folder, str(len(paths))))
            writing.append(pool.submit(write, parts, paths[-1]))
            if len(writing) > _threads():
                writing.popleft().result()
        for run in writing:
            run.result()
        return merge_runs(paths)

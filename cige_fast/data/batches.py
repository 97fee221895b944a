"""Reading images a batch ahead of the work on them."""

import collections
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from cige_fast.base import ranks
from cige_fast.data.files import read_any

T = TypeVar("T")
R = TypeVar("R")
Reader = Callable[[list[np.ndarray]], Any]
BATCH = 16


def _workers() -> int:
    return max(2, torch.get_num_threads())


def prefetched(
    read: Callable[[T], R], batches: Iterable[Iterable[T]], ahead: int = 1
) -> Generator[list[R], None, None]:
    """`read` of each item, by batch. Threads read `ahead` batches while the caller works on one."""
    coming: collections.deque[Iterator[R]] = collections.deque()
    with ThreadPoolExecutor(_workers()) as pool:
        for batch in batches:
            coming.append(pool.map(read, batch))
            if len(coming) > ahead:
                yield list(coming.popleft())
        while coming:
            yield list(coming.popleft())


def in_batches(
    work: Callable[[Sequence[T]], Tensor], items: Sequence[T], unit: str
) -> Iterator[Tensor]:
    """`work` on each batch, in order. Threads let one batch decode while another is scored."""
    jobs = ([batch] for batch in in_runs(items))
    with tqdm(total=len(items), unit=unit, disable=ranks.rank() > 0 or None) as progress:
        for [result] in prefetched(work, jobs, ahead=2 * _workers()):
            progress.update(len(result))
            yield result


def in_runs(items: Sequence[T], size: int = BATCH) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def one_pass(images: Sequence[Any], readers: Mapping[str, Reader], about: str) -> dict[str, list]:
    """Each reader's result for each batch. An image is decoded once, for all of them."""
    results: dict[str, list] = {name: [] for name in readers}
    if not readers:
        return results
    with tqdm(total=len(images), desc=about, unit="image", disable=ranks.rank() > 0 or None) as bar:
        for batch in prefetched(_pixels, in_runs(images)):
            for name, reader in readers.items():
                results[name].append(reader(batch))
            bar.update(len(batch))
    return results


def _pixels(image: Any) -> np.ndarray:
    return image if isinstance(image, np.ndarray) else read_any(image)

"""Reading images a batch ahead of the work on them."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from cige_fast.base import ranks
from cige_fast.data.files import read_any

T = TypeVar("T")
R = TypeVar("R")
Reader = Callable[[list[np.ndarray]], Any]
BATCH = 16


def prefetched(
    read: Callable[[T], R], batches: Iterable[Iterable[T]]
) -> Generator[list[R], None, None]:
    """`read` of each item; threads read the next batch while the caller works on one."""
    with ThreadPoolExecutor(max(2, torch.get_num_threads())) as pool:
        coming = None
        for batch in batches:
            ready, coming = coming, pool.map(read, batch)
            if ready is not None:
                yield list(ready)
        if coming is not None:
            yield list(coming)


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

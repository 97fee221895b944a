"""Sharing a command's work among the processes that torchrun starts."""

import contextlib
import datetime
import os
from collections.abc import Iterator, Sequence
from typing import TypeVar

from torch import distributed

T = TypeVar("T")


@contextlib.contextmanager
def joined() -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or distributed.is_initialized():
        yield
        return
    # Only results on the CPU are exchanged, and a fast rank may wait long for a slow one.
    distributed.init_process_group("gloo", timeout=datetime.timedelta(days=2))
    try:
        yield
    finally:
        distributed.destroy_process_group()


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def share(items: Sequence[T]) -> Sequence[T]:
    """This rank's run of the items, which may be empty."""
    return items[len(items) * rank() // count() : len(items) * (rank() + 1) // count()]


def gather(results: list[T]) -> list[T]:
    """All ranks' results in order on rank 0, and none on the others."""
    if count() == 1:
        return results
    lists: list[list[T]] = [[] for _ in range(count())]
    distributed.gather_object(results, lists if rank() == 0 else None)
    return [result for some in lists for result in some]

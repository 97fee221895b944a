"""Sharing a command's work among the processes that torchrun starts."""

import contextlib
import datetime
import os
from collections.abc import Iterator, Sequence
from typing import TypeVar

from torch import distributed

T = TypeVar("T")
_RENDEZVOUS = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def is_one_of_several() -> bool:
    """Whether a launcher started this process among others. A stray WORLD_SIZE is not enough."""
    return all(os.environ.get(name) for name in _RENDEZVOUS) and int(os.environ["WORLD_SIZE"]) > 1


def is_under_torchrun() -> bool:
    """Whether torchrun itself is that launcher."""
    return is_one_of_several() and distributed.is_torchelastic_launched()


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Within it, this process works together with any others that its launcher started."""
    if not is_one_of_several() or distributed.is_initialized():
        yield
        return
    # Only results on the CPU are exchanged, and a fast rank may wait long for a slow one.
    distributed.init_process_group("gloo", timeout=datetime.timedelta(days=2))
    try:
        yield
    finally:
        distributed.destroy_process_group()


def rank() -> int:
    """This process's number among those that have joined; 0 if it works alone."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def count() -> int:
    """How many processes share the work."""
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

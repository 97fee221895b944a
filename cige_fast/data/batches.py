"""Decoding images on threads, ahead of the work on them, and accounting for unreadable ones."""

import collections
import contextlib
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import distributed
from tqdm import tqdm

from cige_fast.base import ranks
from cige_fast.data.files import Readable, UnreadableImage, read_any

T = TypeVar("T")
R = TypeVar("R")
Reader = Callable[[list[np.ndarray]], Any]
BATCH = 16
BATCH_BYTES = 2**26  # a batch of large images ends early, at so many bytes of pixels


class Unreadable:
    """The images that a job could not read, in any of its passes and processes.

    It is a context, which every process enters. Leaving it raises one error that names all those
    images or, with `skip`, says on standard error that they were left out.
    """

    def __init__(self, skip: bool = False) -> None:
        self.skip = skip
        self._problems: dict[str, str] = {}  # each image's error, by its name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            if issubclass(kind, Exception):
                self.check()  # a pass that ended early is the likely cause of that error
            return
        if ranks.count() > 1:
            shares: list[dict[str, str]] = [{} for _ in range(ranks.count())]
            distributed.all_gather_object(shares, self._problems)
            self._problems = {name: why for share in shares for name, why in share.items()}
        self.check()
        if self._problems and ranks.rank() == 0:
            print(f"cige: left out {self._listing()}", file=sys.stderr)

    def __contains__(self, image: object) -> bool:
        return bool(self._problems) and str(image) in self._problems

    @property
    def names(self) -> list[str]:
        """The unreadable images, as messages name them."""
        return list(self._problems)

    @property
    def is_fatal(self) -> bool:
        """Whether the job will fail, so that all that is left to do is to find the other ones."""
        return bool(self._problems) and not self.skip

    def add(self, image: object, error: UnreadableImage) -> None:
        """Records that `image` could not be read."""
        self._problems[str(image)] = str(error)

    def check(self) -> None:
        """Raises the error that names every image so far, unless they are to be skipped."""
        if self.is_fatal:
            advice = "Mend or remove them, or give --skip-unreadable where the command has it."
            raise UnreadableImage(f"found {self._listing()}.\n{advice}")

    def kept(self, images: Sequence[T]) -> list[T]:
        """The readable ones among `images`, in order. It is an error if there are none."""
        readable = [image for image in images if image not in self]
        if images and not readable:
            raise UnreadableImage(f"none of the {len(images)} images could be read")
        return readable

    def _listing(self) -> str:
        count = len(self._problems)
        heading = f"{count} unreadable {'image' if count == 1 else 'images'}:"
        return f"{heading}\n  " + ";\n  ".join(self._problems.values())


class Decoded(NamedTuple):
    """A batch: its images' places among all that were given, and their uint8 [H, W, 3] pixels."""

    positions: list[int]
    pixels: list[np.ndarray]


def decoded(
    images: Sequence[Readable | np.ndarray], about: str, unreadable: Unreadable | None = None
) -> Iterator[Decoded]:
    """The readable images in order, in batches, under a progress bar that says `about`.

    Unless they are to be skipped, the batches end at the first unreadable image, and the rest are
    only checked. All of them are recorded in `unreadable`; without it, one error names them.
    """
    problems = Unreadable() if unreadable is None else unreadable
    batch = Decoded([], [])
    # tqdm reads None as "only on a terminal".
    hidden = True if ranks.rank() > 0 or not len(images) else None
    with (
        tqdm(total=len(images), desc=about, unit="image", disable=hidden) as progress,
        contextlib.closing(_read_ahead(images)) as results,
    ):
        for position, result in enumerate(results):
            progress.update()
            if isinstance(result, UnreadableImage):
                problems.add(images[position], result)
            elif not problems.is_fatal:
                batch.positions.append(position)
                batch.pixels.append(result)
                size = sum(pixels.nbytes for pixels in batch.pixels)
                if len(batch.pixels) == BATCH or size >= BATCH_BYTES:
                    yield batch
                    batch = Decoded([], [])
    if unreadable is None:
        problems.check()
    if batch.pixels and not problems.is_fatal:
        yield batch


def in_batches(
    work: Callable[[list[np.ndarray]], R],
    images: Sequence[Readable | np.ndarray],
    about: str,
    unreadable: Unreadable | None = None,
) -> Iterator[R]:
    """`work` on the pixels of each batch that `decoded` gives."""
    return (work(batch.pixels) for batch in decoded(images, about, unreadable))


def one_pass(
    images: Sequence[Readable | np.ndarray],
    readers: Mapping[str, Reader],
    about: str,
    unreadable: Unreadable | None = None,
) -> dict[str, list]:
    """Each reader's result for each batch. An image is decoded once, for all of them."""
    results: dict[str, list] = {name: [] for name in readers}
    if readers:
        for batch in decoded(images, about, unreadable):
            for name, reader in readers.items():
                results[name].append(reader(batch.pixels))
    return results


def prefetched(
    read: Callable[[T], R], batches: Iterable[Iterable[T]]
) -> Generator[list[R], None, None]:
    """`read` of each item, in the caller's own batches. Threads keep one batch ahead."""
    coming: collections.deque[Iterator[R]] = collections.deque()
    with ThreadPoolExecutor(_workers()) as pool:
        for batch in batches:
            coming.append(pool.map(read, batch))
            if len(coming) > 1:
                yield list(coming.popleft())
        while coming:
            yield list(coming.popleft())


def in_runs(items: Sequence[T], size: int = BATCH) -> list[Sequence[T]]:
    """`items` cut into runs of `size`, of which the last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def _workers() -> int:
    return max(2, torch.get_num_threads())


def _read_ahead(
    images: Sequence[Readable | np.ndarray],
) -> Generator[np.ndarray | UnreadableImage, None, None]:
    """Each image's pixels or error. Threads are ahead by one image each, and by about a batch."""
    coming: collections.deque[Future[np.ndarray | UnreadableImage]] = collections.deque()
    workers = _workers()
    ahead = workers
    pool = ThreadPoolExecutor(workers)
    try:
        for image in images:
            coming.append(pool.submit(_pixels_or_error, image))
            while len(coming) > ahead:
                result = coming.popleft().result()
                if isinstance(result, np.ndarray):
                    ahead = workers + min(BATCH, BATCH_BYTES // max(1, result.nbytes))
                yield result
        while coming:
            yield coming.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _pixels_or_error(image: Readable | np.ndarray) -> np.ndarray | UnreadableImage:
    try:
        return image if isinstance(image, np.ndarray) else read_any(image)
    except UnreadableImage as error:
        return error

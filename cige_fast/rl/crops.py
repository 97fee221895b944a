"""Batches of crops at the photos' own resolution, on which to train a restoration model."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cige_fast.base.scalars import as_integer
from cige_fast.base.storage import PathLike
from cige_fast.data.files import read_any
from cige_fast.data.sources import read_source
from cige_fast.rl.data import CACHE_BYTES


def random_crops(source: PathLike, size: int, batch_size: int, seed: int = 0) -> Iterator[Tensor]:
    """Endless float32 [batch_size, 3, size, size] batches in [0, 1], cut from photos at random.

    The photos are not resized, so none may be smaller than `size`. The first gigabyte of them is
    kept in memory, and the rest are read each time.
    """
    as_integer(size, "size", 1, 2**15)
    as_integer(batch_size, "batch_size", 1, 2**20)
    rng = np.random.default_rng(as_integer(seed, "seed", 0, 2**62))
    entries = read_source(source).entries
    kept: dict[int, np.ndarray] = {}
    room = CACHE_BYTES

    def read(number: int) -> np.ndarray:
        nonlocal room
        if number in kept:
            return kept[number]
        photo = read_any(entries[number].item)
        if min(photo.shape[:2]) < size:
            raise ValueError(
                f"{entries[number].name} is {photo.shape[1]}x{photo.shape[0]} px, "
                f"too small for a crop of {size} px"
            )
        if photo.nbytes <= room:
            room -= photo.nbytes
            kept[number] = photo
        return photo

    def crop(number: int) -> np.ndarray:
        photo = read(number)
        top = rng.integers(photo.shape[0] - size + 1)
        left = rng.integers(photo.shape[1] - size + 1)
        return photo[top : top + size, left : left + size]

    def batch() -> Tensor:
        numbers = rng.integers(len(entries), size=batch_size).tolist()
        pixels = torch.from_numpy(np.stack([crop(number) for number in numbers]))
        return pixels.permute(0, 3, 1, 2).float() / 255

    return (batch() for _ in itertools.count())

"""Training images. What a run sees at each position depends on nothing but its seed."""

import functools
import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cige_fast.base.storage import PathLike
from cige_fast.data.files import read_any
from cige_fast.data.sources import Item, list_source

CACHE_BYTES = 2**30  # a collection that fits is decoded only once


def square(image: Item, size: int) -> np.ndarray:
    """The central square of an image, as uint8 [size, size, 3]."""
    return _crop(Image.fromarray(read_any(image)), size, 1, 0.5, 0.5)


def _crop(image: Image.Image, size: int, share: float, across: float, down: float) -> np.ndarray:
    side = share * min(image.size)
    left, top = across * (image.width - side), down * (image.height - side)
    box = left, top, min(left + side, image.width), min(top + side, image.height)
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, box))


def as_batch(images: Sequence[np.ndarray]) -> Tensor:
    """uint8 [H, W, 3] images as float32 [B, 3, H, W] in [-1, 1]."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1


class Photos:
    """The images of a source. An image's class is the subfolder that it is in."""

    def __init__(self, source: PathLike) -> None:
        self.source = source
        self.names, self.items = zip(*list_source(source), strict=True)

    def digest(self) -> str:
        return hashlib.sha256("\0".join(self.names).encode(errors="backslashreplace")).hexdigest()

    def classes(self) -> list[str]:
        """The subfolders' names, sorted."""
        if loose := [name for name in self.names if "/" not in name]:
            raise ValueError(
                f"class labels need each image of {self.source} in its class's subfolder, "
                f"and {loose[0]!r} is in none"
            )
        return sorted({name.partition("/")[0] for name in self.names})

    def labels(self, count: int, known: Sequence[str] | None) -> Tensor:
        """Each image's label for a model of `count` classes, whose names may be `known`."""
        found = self.classes()
        if known is not None:
            numbers = {name: number for number, name in enumerate(known)}
        elif all(name.isdecimal() and int(name) < count for name in found):
            numbers = {name: int(name) for name in found}
        elif len(found) == count:
            numbers = {name: number for number, name in enumerate(found)}
        else:
            raise ValueError(
                f"the model has {count} classes and {self.source} has {len(found)} subfolders; "
                f"give all the classes, or name each subfolder by its label, 0 to {count - 1}"
            )
        if unknown := [name for name in found if name not in numbers]:
            raise ValueError(f"the model has no class {unknown[0]!r}, found in {self.source}")
        return torch.tensor([numbers[name.partition("/")[0]] for name in self.names])


class Views:
    """An endless run of square crops, half of them mirrored, shuffled anew in each epoch.

    A crop's side is at least the share `crop` of the image's shorter side; with 1, it is central.
    """

    def __init__(self, photos: Photos, size: int, crop: float, seed: int) -> None:
        self.items, self.size, self.crop, self.seed = photos.items, size, crop, seed
        self._side = math.ceil(size / crop)
        fits = len(self.items) * 8 * self._side**2 <= CACHE_BYTES
        self._read = functools.cache(self._reduced) if fits else self._reduced
        self._order = functools.lru_cache(4)(self._shuffled)

    def __getitem__(self, position: int) -> tuple[np.ndarray, int]:
        """A view, and the number of its image."""
        epoch, place = divmod(position, len(self.items))
        number = int(self._order(epoch)[place])
        share, across, down, mirror = np.random.default_rng([self.seed, 1, position]).random(4)
        box = (self.crop**share, across, down) if self.crop < 1 else (1, 0.5, 0.5)
        view = _crop(self._read(number), self.size, *box)
        return view[:, ::-1] if mirror < 0.5 else view, number

    def _shuffled(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.seed, 0, epoch]).permutation(len(self.items))

    def _reduced(self, number: int) -> Image.Image:
        image = Image.fromarray(read_any(self.items[number]))
        scale = min(1, self._side / min(image.size))
        return image.resize((round(image.width * scale), round(image.height * scale)))

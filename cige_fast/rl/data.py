"""Training images. What a run sees at each position depends on nothing but its seed."""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, distributed

from cige_fast.base import ranks
from cige_fast.base.storage import PathLike
from cige_fast.data.batches import Unreadable, decoded
from cige_fast.data.files import read_any
from cige_fast.data.sources import Item, read_source

CACHE_BYTES = 2**30  # a collection that fits is kept in memory, reduced
_BYTES_PER_PIXEL = 8  # of the shorter side squared: Pillow's four, in a photo of up to 2:1
# Independent streams of random numbers from one seed.
_ORDER_STREAM = 0
_CROP_STREAM = 1


def square(image: Item, size: int) -> np.ndarray:
    """The central square of an image, as uint8 [size, size, 3]."""
    return _crop(Image.fromarray(read_any(image)), size)


def _crop(
    image: Image.Image, size: int, share: float = 1, across: float = 0.5, down: float = 0.5
) -> np.ndarray:
    """A square of that `share` of the shorter side, placed from 0 to 1 `across` and `down`."""
    side = share * min(image.size)
    left = across * (image.width - side)
    top = down * (image.height - side)
    box = left, top, min(left + side, image.width), min(top + side, image.height)
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, box))


def as_batch(images: Sequence[np.ndarray]) -> Tensor:
    """uint8 [H, W, 3] images as float32 [B, 3, H, W] in [-1, 1]."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1


def fingerprints(images: Sequence[Item]) -> list[int]:
    """A hash of each image's pixels, on every rank. One error names all the unreadable images."""
    with Unreadable() as unreadable:
        batches = decoded(ranks.share(images), "reading", unreadable)
        own = [_fingerprint(pixels) for batch in batches for pixels in batch.pixels]
    if ranks.count() == 1:
        return own
    shares: list[list[int]] = [[] for _ in range(ranks.count())]
    distributed.all_gather_object(shares, own)
    return [value for share in shares for value in share]


def _fingerprint(pixels: np.ndarray) -> int:
    total = hashlib.sha256(repr(pixels.shape).encode())
    total.update(np.ascontiguousarray(pixels).data)
    return int.from_bytes(total.digest()[:8], signed=True)


def names_digest(names: Sequence[str]) -> str:
    """A short hash of names, in their order."""
    return hashlib.sha256("\0".join(names).encode(errors="backslashreplace")).hexdigest()[:12]


class Photos:
    """The images of a source. An image's class is the subfolder that it is in.

    `image_field` is as for `read_source`.
    """

    def __init__(self, source: PathLike, image_field: str | None = None) -> None:
        self.source = source
        entries = read_source(source, image=image_field).entries
        self.keys = [entry.keys[0] for entry in entries]
        self.names = [entry.name for entry in entries]
        self.items = [entry.item for entry in entries]
        self._fingerprints: dict[int, int] = {}

    def digest(self, numbers: Sequence[int]) -> str:
        """A hash of the pixels of the images with these numbers. Each is read only once."""
        new = sorted(set(numbers) - self._fingerprints.keys())
        if new:
            found = fingerprints([self.items[number] for number in new])
            self._fingerprints.update(zip(new, found, strict=True))
        values = np.array([self._fingerprints[number] for number in numbers], "<i8")
        return hashlib.sha256(values.tobytes()).hexdigest()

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


class View(NamedTuple):
    """A square crop of a photo."""

    pixels: np.ndarray  # uint8 [size, size, 3]
    number: int  # of the photo


class Views:
    """An endless run of square crops, half of them mirrored, shuffled anew in each epoch.

    A crop's side is at least the share `crop` of the image's shorter side; with 1, it is central.
    """

    def __init__(self, photos: Photos, size: int, crop: float, seed: int) -> None:
        self.items = photos.items
        self.size = size
        self.crop = crop
        self.seed = seed
        self._side = math.ceil(size / crop)
        fits = len(self.items) * _BYTES_PER_PIXEL * self._side**2 <= CACHE_BYTES
        self._read = functools.cache(self._reduced) if fits else self._reduced
        self._order = functools.lru_cache(4)(self._shuffled)

    def __getitem__(self, position: int) -> View:
        number = self.number(position)
        rng = np.random.default_rng([self.seed, _CROP_STREAM, position])
        zoom, across, down, mirror = rng.random(4)
        image = self._read(number)
        if self.crop < 1:
            pixels = _crop(image, self.size, self.crop**zoom, across, down)
        else:
            pixels = _crop(image, self.size)
        return View(pixels[:, ::-1] if mirror < 0.5 else pixels, number)

    def number(self, position: int) -> int:
        """The number of the photo that a position shows."""
        epoch, place = divmod(position, len(self.items))
        return int(self._order(epoch)[place])

    def shown(self, positions: int) -> list[int]:
        """The numbers of the photos that so many first positions show, each once and in order."""
        return self._order(0)[:positions].tolist()

    def _shuffled(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, _ORDER_STREAM, epoch])
        return rng.permutation(len(self.items))

    def _reduced(self, number: int) -> Image.Image:
        image = Image.fromarray(read_any(self.items[number]))
        scale = min(1, self._side / min(image.size))
        return image.resize((round(image.width * scale), round(image.height * scale)))

"""Reading an image from a path, bytes, a file object, a `datasets` cell or a PIL image."""

import abc
import io
import os
import threading
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from cige_fast.base.storage import PathLike
from cige_fast.data import decoding

EXTENSIONS = frozenset(ending for endings in decoding.FORMATS.values() for ending in endings)


class UnreadableImage(ValueError):
    """An image is missing, damaged, or of a kind that we do not read. The message names it."""


class StoredImage(abc.ABC):
    """An image inside another file, which is read when it is needed.

    Two of them are equal if they are the same image of the same file.
    """

    __slots__ = ()

    @property
    @abc.abstractmethod
    def path(self) -> Path:
        """The file that holds it."""

    @abc.abstractmethod
    def contents(self) -> bytes | bytearray:
        """The bytes that are stored for it."""

    def read(self) -> np.ndarray:
        """Its pixels, as uint8 [H, W, 3]."""
        return read_image(io.BytesIO(self.contents()), str(self))


Buffer = bytes | bytearray | memoryview
# The mapping is {"bytes": ..., "path": ...}, as `datasets` gives an image that it has not decoded.
Readable = Image.Image | StoredImage | PathLike | Buffer | IO[bytes] | Mapping[str, object]

# A list may hold one lazy PIL image or file object many times, and threads read its items at
# once. Each such object maps to one of these locks.
_locks: list[threading.Lock] = []


def _renew_locks() -> None:
    _locks[:] = [threading.Lock() for _ in range(251)]


_renew_locks()
os.register_at_fork(after_in_child=_renew_locks)


def read_any(image: Readable, name: str | None = None) -> np.ndarray:
    """A writable uint8 [H, W, 3] array: upright, and on white where the image is transparent.

    Args:
        image: a path, a PIL image, a file's bytes, a binary file object or a `datasets` cell.
        name: what errors call an image that has no path, such as "reference[3]".
    """
    if isinstance(image, StoredImage):
        return image.read()
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if isinstance(image, Buffer):
        return read_image(io.BytesIO(image), name or "given as bytes")
    if isinstance(image, Mapping):
        return _read_cell(image, name)
    with _locks[id(image) % len(_locks)]:
        if isinstance(image, Image.Image):
            return _read_pil(image, name)
        if hasattr(image, "read") and not isinstance(image, io.TextIOBase):
            return read_image(image, getattr(image, "name", None) or name or "in a file object")
    raise TypeError(
        f"{name or 'an image'} must be a tensor, an array, a PIL image, a path, bytes or a binary "
        f"file object, not {type(image).__name__}"
    )


def read_image(file: PathLike | IO[bytes], name: str | None = None) -> np.ndarray:
    """The first frame of an image file, as `read_any` gives it."""
    try:
        if isinstance(file, str | os.PathLike):
            with open(as_spelled_on_disk(Path(file)), "rb") as opened:
                return decoding.decode(opened)
        return decoding.decode(file)
    except MemoryError:
        raise
    except Exception as error:  # decoders raise errors of every type on damaged files
        raise unreadable(name or file, error) from error


def unreadable(image: object, reason: Exception | str) -> UnreadableImage:
    """The error that names an image and says why it cannot be read."""
    if isinstance(reason, OSError) and reason.strerror:
        reason = reason.strerror
    return UnreadableImage(f"cannot read the image {image}: {reason}")


def as_spelled_on_disk(path: Path) -> Path:
    """`path`, with accents composed or decomposed as they are on disk, if that finds a file.

    macOS and Linux spell accents differently, and the two spellings look the same.
    """
    if str(path).isascii() or os.path.exists(path):
        return path
    folder = as_spelled_on_disk(path.parent)
    for form in "NFC", "NFD":
        respelled = folder / unicodedata.normalize(form, path.name)
        if os.path.exists(respelled):
            return respelled
    return folder / path.name


def _read_cell(cell: Mapping[str, object], name: str | None) -> np.ndarray:
    data = cell.get("bytes")
    path = cell.get("path")
    if isinstance(data, Buffer):
        return read_any(data, str(path) if path else name)
    if isinstance(path, str | os.PathLike):
        return read_image(path)
    raise TypeError(
        f"{name or 'an image'} is a mapping with neither 'bytes' nor 'path'; "
        f"its keys are {list(cell)}"
    )


def _read_pil(image: Image.Image, name: str | None) -> np.ndarray:
    try:
        return decoding.pixels_of(image)
    except MemoryError:
        raise
    except Exception as error:  # an image that was only opened is decoded now
        raise unreadable(getattr(image, "filename", None) or name or image, error) from error

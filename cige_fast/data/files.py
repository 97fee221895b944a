"""Reading image files."""

import abc
import functools
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from cige_fast.base.storage import PathLike

EXTENSIONS = frozenset({
    ".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg",
    ".jxl", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp",
})  # fmt: skip
# Not EPS and the like, for which Pillow runs other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "JPEG2000", "PPM", "TIFF", "TGA")


class StoredImage(abc.ABC):
    """An image inside another file, which is read when it is needed."""

    __slots__ = ()

    @property
    @abc.abstractmethod
    def path(self) -> Path:
        """The file that holds it."""

    @abc.abstractmethod
    def read(self) -> np.ndarray:
        """uint8 [H, W, 3]."""


def read_any(image: "Image.Image | StoredImage | PathLike") -> np.ndarray:
    if isinstance(image, StoredImage):
        return image.read()
    return to_rgb(image) if isinstance(image, Image.Image) else read_image(image)


def to_rgb(image: Image.Image) -> np.ndarray:
    """uint8 [H, W, 3], as a viewer shows it: upright, and on white where it is transparent."""
    if image.getexif():
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these
        top = 1 if image.mode == "F" else 65535
        values = np.asarray(image, np.float32)
        if not 0 <= values.min() <= values.max() <= top:
            raise ValueError(f"its pixels (mode {image.mode}) lie outside [0, {top}]")
        grey = np.rint(values * (255 / top)).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def read_image(path: PathLike | BinaryIO, name: str | None = None) -> np.ndarray:
    """The first frame of a file, as `to_rgb` gives it."""
    try:
        with Image.open(path, formats=_formats()) as image:
            return to_rgb(image)
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {name or path}: {error}") from error


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]

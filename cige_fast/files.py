"""Image files: finding them, pairing them and reading them."""

import functools
import os
import unicodedata
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cige_fast.storage import PathLike

EXTENSIONS = frozenset(
    f".{extension}"
    for extension in ["apng", "avif", "bmp", "gif", "heic", "heif", "jfif", "jp2", "jpe", "jpeg", "jpg", "jxl", "pbm", "pgm", "png", "pnm", "ppm", "tga", "tif", "tiff", "webp"]
)  # fmt: skip
# Not EPS and the like, for which Pillow runs other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "JPEG2000", "PPM", "TIFF", "TGA")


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


def read_image(path: PathLike) -> np.ndarray:
    """The first frame of a file, as `to_rgb` gives it."""
    try:
        with Image.open(path, formats=_formats()) as image:
            return to_rgb(image)
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


def list_images(folder: PathLike) -> list[Path]:
    """The images in and below a folder, sorted; hidden files and folders are passed over."""
    found: list[Path] = []

    def visit(place: Path, above: frozenset[Path]) -> None:
        real = place.resolve()
        if real in above:  # a link back up
            return
        for entry in sorted(os.scandir(place), key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                visit(place / entry.name, above | {real})
            elif os.path.splitext(entry.name)[1].lower() in EXTENSIONS:
                found.append(place / entry.name)

    visit(Path(folder), frozenset())
    if not found:
        raise ValueError(f"no images in {folder}")
    return found


def _by_name(folder: Path) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for path in list_images(folder):
        # macOS and Linux spell accents differently.
        name = unicodedata.normalize(
            "NFC", "/".join((*path.parts[len(folder.parts) : -1], path.stem))
        )
        if named.setdefault(name, path) != path:
            raise ValueError(f"two images are named {name!r}: {named[name]} and {path}")
    return named


def pair_images(generated: PathLike, reference: PathLike) -> dict[str, tuple[Path, Path]]:
    """Two files, or two folders' images matched by relative name without the extension."""
    ours, theirs = Path(generated), Path(reference)
    for path in ours, theirs:
        if not path.exists():
            raise FileNotFoundError(f"no such file or folder: {path}")
    if ours.is_dir() != theirs.is_dir():
        raise ValueError(f"give two folders or two files, not one of each: {ours} and {theirs}")
    if not ours.is_dir():
        return {ours.stem: (ours, theirs)}
    left, right = _by_name(ours), _by_name(theirs)
    if unpaired := [
        str(left.get(name) or right[name]) for name in sorted(left.keys() ^ right.keys())
    ]:
        more = f" and {len(unpaired) - 5} more" if len(unpaired) > 5 else ""
        raise ValueError(
            f"unpaired, with no image of that name in the other folder: {', '.join(unpaired[:5])}{more}"
        )
    return {name: (left[name], right[name]) for name in sorted(left)}

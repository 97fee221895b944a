"""Pictures that commands write. Each carries a mark, so that no other file is written over."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from cige_fast.base import storage
from cige_fast.base.extras import require
from cige_fast.report import outputs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MARK = "cige_fast"  # a text chunk of the PNG, which says what the picture is of
_GAP = 4  # pixels between the rows of a sheet, and around their names


def _is_marked(path: Path) -> bool:
    with Image.open(path, formats=["PNG"]) as old:
        return MARK in old.info


PICTURE = outputs.Kind("a picture that cige drew", {".png": _is_marked})


def save_picture(picture: Image.Image, path: Path, about: str) -> None:
    """Writes a marked PNG. `about` says what it is of, such as by a signature."""
    notes = PngImagePlugin.PngInfo()
    notes.add_text(MARK, about)
    with storage.replacing(path) as temporary:
        picture.save(temporary, "PNG", pnginfo=notes)


def sheet(rows: Mapping[str, np.ndarray], zoom: int = 1) -> Image.Image:
    """Rows of uint8 [N, H, W, 3] images, each with its name at the left, and pixels enlarged."""
    strips = [np.concatenate(list(row), 1).repeat(zoom, 0).repeat(zoom, 1) for row in rows.values()]
    font = ImageFont.load_default(13)
    left = round(max(map(font.getlength, rows))) + 2 * _GAP
    height = len(strips[0]) + _GAP
    size = left + max(strip.shape[1] for strip in strips), height * len(rows) - _GAP
    picture = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(picture)
    for number, (name, strip) in enumerate(zip(rows, strips, strict=True)):
        picture.paste(Image.fromarray(strip), (left, height * number))
        pen.text((_GAP, height * number + len(strip) // 2), name, "black", font, "lm")
    return picture


def panels(rows: int, columns: int, extra: str, width: float = 3.0) -> tuple["Figure", np.ndarray]:
    """A matplotlib figure, and its [rows, columns] axes."""
    size = width * columns + 0.5, 0.75 * width * rows + 0.5
    figure = require("matplotlib.figure", extra).Figure(size, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def save_figure(figure: "Figure", path: Path, about: str) -> None:
    """Like `save_picture`, for a matplotlib figure."""
    with storage.replacing(path) as temporary:
        figure.savefig(temporary, format="png", dpi=90, metadata={MARK: about})

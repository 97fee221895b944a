"""Pictures that commands write. Each carries a mark, so that no other file is written over."""

from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from cige_fast.base import storage
from cige_fast.base.extras import require

MARK = "cige_fast"  # a text chunk of the PNG, which says what the picture is of


def check_picture(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise ValueError(f"--output must end in .png, not {path.name}")
    if path.exists():
        with Image.open(path, formats=["PNG"]) as old:
            if MARK not in old.info:
                raise FileExistsError(f"{path} exists and is another picture; choose another name")
    storage.check_writable(path)


def save_picture(picture: Image.Image, path: Path, about: str) -> None:
    notes = PngImagePlugin.PngInfo()
    notes.add_text(MARK, about)
    with storage.replacing(path) as temporary:
        picture.save(temporary, "PNG", pnginfo=notes)


def panels(rows: int, columns: int, extra: str, width: float = 3.0) -> tuple[Any, Any]:
    """A matplotlib figure, and its [rows, columns] axes."""
    size = width * columns + 0.5, 0.75 * width * rows + 0.5
    figure = require("matplotlib.figure", extra).Figure(size, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def save_figure(figure: Any, path: Path, about: str) -> None:
    with storage.replacing(path) as temporary:
        figure.savefig(temporary, format="png", dpi=90, metadata={MARK: about})

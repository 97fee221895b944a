"""A pair of images beside their maps of agreement, for the page and for `cige explain`."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# The colours of an agreement from 0 to 1. They grow steadily lighter, so they read in grey too.
COLOURS = ("#3b0f4f", "#a3255f", "#ee6a3c", "#fcc779", "#fbf8ef")
SCALE_ENDS = ("0: no match in the other image", "1: matched as often")
_SIDE = 512
_MARGIN = 16
_LINE = 26  # the height of a line of text


@dataclass(frozen=True)
class Panel:
    """One image of a pair, and how well the other has the blocks at each of its places."""

    pixels: np.ndarray  # uint8 [H, W, 3]
    agreement: np.ndarray  # [H', W'], from 0 to 1

    def fitted(self, side: int) -> tuple[int, int]:
        """The width and height that keep the image's proportions, the longer being `side`."""
        height, width, _ = self.pixels.shape
        scale = side / max(height, width)
        return max(1, round(width * scale)), max(1, round(height * scale))

    def picture(self, side: int) -> Image.Image:
        """The image, shrunk smoothly or else enlarged so that its pixels show."""
        shrinks = max(self.pixels.shape[:2]) > side
        method = Image.Resampling.LANCZOS if shrinks else Image.Resampling.NEAREST
        return Image.fromarray(self.pixels).resize(self.fitted(side), method)

    def heat_map(self, side: int) -> Image.Image:
        """The agreement in `COLOURS`, of the same size as the picture."""
        levels = Image.fromarray(np.rint(255 * self.agreement).astype(np.uint8))
        return _coloured(levels.resize(self.fitted(side), Image.Resampling.BOX))


def _coloured(levels: Image.Image) -> Image.Image:
    stops = np.array([list(bytes.fromhex(colour[1:])) for colour in COLOURS])
    places = np.linspace(0, 255, len(stops))
    palette = np.stack([np.interp(np.arange(256), places, channel) for channel in stops.T], 1)
    levels.putpalette(palette.round().astype(np.uint8).tobytes())
    return levels


def sheet(generated: Panel, reference: Panel, score: float) -> Image.Image:
    """The two images side by side and untouched, each above its map, with the scale below."""
    panels = {f"generated: CIGE {score:.3f}": generated, "reference": reference}
    row = _LINE + max(panel.fitted(_SIDE)[1] for panel in panels.values()) + _MARGIN
    width = 2 * _SIDE + 3 * _MARGIN
    canvas = Image.new("RGB", (width, _MARGIN + 2 * row + 2 * _LINE), "white")
    pen = ImageDraw.Draw(canvas)
    font = ImageFont.load_default(16)

    def place(picture: Image.Image, label: str, left: int, top: int) -> None:
        pen.text((left, top), label, "black", font)
        top += _LINE
        pen.rectangle((left - 1, top - 1, left + picture.width, top + picture.height), "grey")
        canvas.paste(picture, (left, top))

    for column, (label, panel) in enumerate(panels.items()):
        left = _MARGIN + column * (_SIDE + _MARGIN)
        place(panel.picture(_SIDE), label, left, _MARGIN)
        place(panel.heat_map(_SIDE), "its agreement", left, _MARGIN + row)

    top = _MARGIN + 2 * row
    ramp = np.tile(np.linspace(0, 255, _SIDE).astype(np.uint8), (14, 1))
    place(_coloured(Image.fromarray(ramp)), SCALE_ENDS[0], _MARGIN, top)
    pen.text((_MARGIN + _SIDE, top), SCALE_ENDS[1], "black", font, anchor="ra")
    return canvas

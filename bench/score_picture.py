"""Draws docs/guides/scores.png, which shows what a few values of the default score look like."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageFilter

import cige_fast as cige
from cige_fast.report import figures

PICTURE = Path(__file__).parent.parent / "docs" / "guides" / "scores.png"
SCORES = 0.9, 0.5, 0.2
SIDE = 256
STRENGTHS = [(step / 100) ** 2 for step in range(101)]
# Makes a picture from a whole photo and a strength from 0, which gives the reference, to 1.
Change = Callable[[Image.Image, float], Image.Image]


def central(photo: Image.Image, share: float = 1) -> Image.Image:
    """The central square with that share of the shorter side."""
    side = share * min(photo.size)
    left = (photo.width - side) / 2
    top = (photo.height - side) / 2
    return photo.resize((SIDE, SIDE), box=(left, top, left + side, top + side))


def blurred(photo: Image.Image, strength: float) -> Image.Image:
    return central(photo).filter(ImageFilter.GaussianBlur(8 * strength))


def noisy(photo: Image.Image, strength: float) -> Image.Image:
    noise = np.random.default_rng(0).normal(0, 160 * strength, (SIDE, SIDE, 3))
    return Image.fromarray((np.asarray(central(photo)) + noise).clip(0, 255).astype(np.uint8))


def closer(photo: Image.Image, strength: float) -> Image.Image:
    return central(photo, 1 - 0.85 * strength)


ROWS: dict[str, Change] = {"astronaut": blurred, "cat": noisy, "coffee": closer}


def main() -> None:
    """For each photo and score, shows the strength of its change that comes nearest."""
    reward = cige.Reward()
    figure, panels = figures.panels(len(ROWS), 1 + len(SCORES), "metrics")
    figure.set_size_inches(9.2, 7.4)
    for row, (name, change) in zip(panels, ROWS.items(), strict=True):
        photo = Image.fromarray(getattr(skimage.data, name)())
        pictures = [change(photo, strength) for strength in STRENGTHS]
        scores = reward.matrix(pictures, pictures[:1])[:, 0].numpy()
        shown = {"reference": pictures[0]}
        for wanted in SCORES:
            nearest = np.abs(scores - wanted).argmin()
            shown[f"{change.__name__}: {scores[nearest]:.2f}"] = pictures[nearest]
        for axes, (title, picture) in zip(row, shown.items(), strict=True):
            axes.imshow(picture)
            axes.set_title(title)
            axes.set_axis_off()
    figures.save_figure(figure, PICTURE, reward.signature)


if __name__ == "__main__":
    main()

"""Endless varied pictures from a few thousand photos: crops, collages, drawings and damage."""

import io
import string
from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont
from PIL.Image import Resampling
from torch import Tensor

from cige_fast.training.photos import with_short_side

SIDE = 256
MOST_SHORT_SIDE = 640
SIZE = (SIDE, SIDE)
Edit = Callable[[Image.Image], Image.Image]


def shrunk(photo: Image.Image) -> Image.Image:
    """A photo no larger than its crops need."""
    return with_short_side(photo, MOST_SHORT_SIDE) if min(photo.size) > MOST_SHORT_SIDE else photo


def as_batch(pictures: Sequence[Image.Image], device: torch.device) -> Tensor:
    """Pictures of one size as float32 [B, 3, H, W] in [0, 1]."""
    pixels = torch.from_numpy(np.stack([np.asarray(picture) for picture in pictures]))
    return pixels.to(device).permute(0, 3, 1, 2).float() / 255


def _as_image(values: np.ndarray) -> Image.Image:
    return Image.fromarray(np.clip(values + 0.5, 0, 255).astype(np.uint8))


def _as_values(image: Image.Image) -> np.ndarray:
    return np.asarray(image, np.float32)


def _jpeg(image: Image.Image, quality: int) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


class Views:
    """Draws 256×256 pictures from `photos`. Equal generators give equal pictures."""

    def __init__(self, photos: Sequence[Image.Image], rng: np.random.Generator) -> None:
        self.photos = photos
        self.rng = rng

    def crop(self) -> Image.Image:
        """Most of a photo, mirrored half of the time."""
        photo = self.photos[int(self.rng.integers(len(self.photos)))]
        sides = np.array(photo.size)
        least = min(0.75, SIDE / sides.min())
        kept = sides * np.minimum(1, self.rng.uniform(least, 1.1) * self.rng.uniform(0.9, 1.1, 2))
        corner = self.rng.uniform(0, sides - kept)
        box = (*corner.tolist(), *np.minimum(corner + kept, sides).tolist())
        image = photo.resize(SIZE, Resampling.BICUBIC, box)
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.chance(0.5) else image

    def varied(self) -> Image.Image:
        """A picture of any kind, which may be recoloured and damaged."""
        image = self.drawing() if self.chance(0.06) else self.recoloured(self.crop())
        if self.chance(0.15):
            image = self.collage(image)
        if self.chance(0.12):
            image = self.on_backdrop(image)
        elif self.chance(0.04):
            image = self.with_bars(image)
        if self.chance(0.3):
            image = self.damaged(image)
        return image

    def chance(self, probability: float) -> bool:
        """True with that probability."""
        return self.rng.random() < probability

    def recoloured(self, image: Image.Image) -> Image.Image:
        """The picture, at times turned or with other hues, saturation or tone."""
        if self.chance(0.15):
            image = image.rotate(90 * int(self.rng.integers(1, 4)))
        if self.chance(0.2):
            bands = image.split()
            image = Image.merge("RGB", [bands[band] for band in self.rng.permutation(3)])
        if self.chance(0.3):
            image = ImageEnhance.Color(image).enhance(max(0, self.rng.uniform(-0.1, 1.6)))
        if self.chance(0.4):
            gammas = np.exp(self.rng.normal(0, 0.3) + self.rng.normal(0, 0.1, (3, 1)))
            curves = 255 * np.linspace(0, 1, 256) ** gammas
            image = image.point(curves.round().astype(int).ravel().tolist())
        return image

    def collage(self, image: Image.Image) -> Image.Image:
        """The picture with part of another laid on it, or with another showing through."""
        if self.chance(0.3):
            return Image.blend(image, self.crop(), self.rng.uniform(0.2, 0.5))
        return Image.composite(self.crop(), image, self.outline())

    def on_backdrop(self, image: Image.Image) -> Image.Image:
        """A rounded or rectangular cut-out of the picture on a plain colour."""
        backdrop = self.blank()
        if self.chance(0.7):
            return Image.composite(image, backdrop, self.outline())
        size = self.rng.integers(SIDE // 3, SIDE - 24, 2)
        corner = self.rng.integers(SIDE - size)
        backdrop.paste(image.resize(size.tolist(), Resampling.BICUBIC), corner.tolist())
        return backdrop

    def blank(self) -> Image.Image:
        """One plain colour, most often white."""
        return Image.new("RGB", SIZE, self._plain_colour())

    def contact_sheet(self) -> Image.Image:
        """Four small cut-outs on one plain colour."""
        sheet = self.blank()
        half = SIDE // 2
        for quarter in (0, 0), (0, half), (half, 0), (half, half):
            size = self.rng.integers(60, half - 16, 2)
            corner = quarter + self.rng.integers(4, half - 3 - size)
            cut_out = self.crop().resize((160, 160)).crop((0, 0, int(size[0]), int(size[1])))
            mask = self.outline().resize(cut_out.size) if self.chance(0.6) else None
            sheet.paste(cut_out, corner.tolist(), mask)
        return sheet

    def with_bars(self, image: Image.Image) -> Image.Image:
        """The picture between two plain bars, above and below or at its sides."""
        bar = int(self.rng.integers(12, 72))
        box = (0, bar, SIDE, SIDE - bar) if self.chance(0.6) else (bar, 0, SIDE - bar, SIDE)
        barred = Image.new("RGB", SIZE, (0, 0, 0) if self.chance(0.5) else self._plain_colour())
        barred.paste(image.crop(box), box)
        return barred

    def drawing(self) -> Image.Image:
        """Overlapping shapes, lines and words in flat colours."""
        large = 2 * SIDE
        image = Image.new("RGB", (large, large), self._plain_colour())
        pen = ImageDraw.Draw(image)
        palette = self.rng.integers(256, size=(self.rng.integers(2, 12), 3)).tolist()
        kinds = self.rng.choice(4, self.rng.integers(3, 60), p=self.rng.dirichlet([0.5] * 4))
        for kind in kinds:
            colour = tuple(palette[self.rng.integers(len(palette))])
            centre = self.rng.uniform(0, large, 2)
            radius = 12 * 15 ** self.rng.random()
            points = (centre + radius * self.rng.normal(size=(4, 2))).ravel().tolist()
            if kind == 0:
                pen.circle(centre.tolist(), radius, colour)
            elif kind == 1:
                pen.polygon(points, colour)
            elif kind == 2:
                pen.line(points, colour, int(self.rng.integers(1, 9)))
            else:
                word = "".join(self.rng.choice(list(string.ascii_letters + "   "), 12))
                pen.text(
                    centre.tolist(), word, colour, ImageFont.load_default(8 + radius / 2), "mm"
                )
        return image.reduce(2)

    def damaged(self, image: Image.Image) -> Image.Image:
        """The picture with a fault that codecs, enlargers or generators leave."""
        faults: list[Edit] = [
            self._blurred,
            self._coded,
            self._noisy,
            self._enlarged,
            self._speckled,
            self._sharpened,
            self._warped,
            self._patterned,
        ]
        shares = [0.2, 0.2, 0.17, 0.18, 0.05, 0.05, 0.07, 0.08]
        return faults[self.rng.choice(len(faults), p=shares)](image)

    def retouched(self, image: Image.Image) -> Image.Image:
        """The picture with changes that people overlook, and that tokens should ignore."""
        if self.chance(0.4):
            image = _as_image(_as_values(image) + self.rng.uniform(-20, 20))
        if self.chance(0.15):
            image = _as_image(np.minimum(_as_values(image), self.rng.uniform(235, 250)))
        if self.chance(0.4):
            image = _jpeg(image, int(self.rng.integers(85, 97)))
        return image

    def dim_gain(self) -> float:
        """A share of full brightness, from 0.07 to 0.56."""
        return 0.07 * 8 ** self.rng.random()

    @staticmethod
    def dimmed(image: Image.Image, gain: float) -> Image.Image:
        """The picture at that share of its brightness."""
        return _as_image(gain * _as_values(image))

    def _plain_colour(self) -> tuple[int, ...]:
        white = [min(255, self.rng.integers(230, 290))] * 3
        grey = [self.rng.integers(256)] * 3
        colours = np.array([white, [0, 0, 0], grey, self.rng.integers(256, size=3)])
        return tuple(self.rng.choice(colours, p=[0.45, 0.2, 0.2, 0.15]).tolist())

    def outline(self) -> Image.Image:
        """The mask of a rounded, irregular shape."""
        angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
        waves = np.arange(2, 9)[:, None]
        phases = self.rng.uniform(0, 2 * np.pi, waves.shape)
        wobble = (self.rng.uniform(0, 0.4) / waves * np.cos(waves * angles + phases)).sum(0)
        radii = self.rng.uniform(0.4, 0.95, 2) * SIDE * (1 + wobble[:, None])
        centre = self.rng.uniform(0.75, 1.25, 2) * SIDE
        points = centre + radii * np.stack([np.cos(angles), np.sin(angles)], 1)
        mask = Image.new("L", (2 * SIDE, 2 * SIDE))
        ImageDraw.Draw(mask).polygon(points.ravel().tolist(), 255)
        return mask.reduce(2)

    def _blurred(self, image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(0.5 * 12 ** self.rng.random()))

    def _coded(self, image: Image.Image) -> Image.Image:
        # Coded at another scale, as a picture that was resized afterwards.
        side = SIDE if self.chance(0.5) else int(self.rng.integers(SIDE, 2 * SIDE))
        quality = int(3 * 14 ** self.rng.random())
        return _jpeg(image.resize((side, side)), quality).resize(SIZE)

    def _noisy(self, image: Image.Image) -> Image.Image:
        noise = self.rng.standard_normal((*SIZE, 1 if self.chance(0.3) else 3), np.float32)
        contrast = self.rng.uniform(0.2, 1) if self.chance(0.4) else 1
        faded = 128 + contrast * (_as_values(image) - 128)
        return _as_image(faded + 4 * 12 ** self.rng.random() * noise)

    def _enlarged(self, image: Image.Image) -> Image.Image:
        side = int(SIDE / (1.5 * 5 ** self.rng.random()))
        ways = [Resampling.NEAREST, Resampling.BICUBIC, Resampling.LANCZOS]
        return image.resize((side, side)).resize(SIZE, ways[self.rng.integers(len(ways))])

    def _speckled(self, image: Image.Image) -> Image.Image:
        draws = self.rng.random((*SIZE, 1))
        share = 0.005 * 70 ** self.rng.random()
        return _as_image(np.where(draws < share, 255 * (draws < share / 2), _as_values(image)))

    def _sharpened(self, image: Image.Image) -> Image.Image:
        percent = int(self.rng.integers(80, 400))
        return image.filter(ImageFilter.UnsharpMask(self.rng.uniform(1, 3), percent, 0))

    def _warped(self, image: Image.Image) -> Image.Image:
        knots = int(self.rng.integers(12, 64))
        coarse = self.rng.normal(0, self.rng.uniform(1, 4), (2, knots, knots)).astype(np.float32)
        offsets = np.stack([np.asarray(Image.fromarray(part).resize(SIZE)) for part in coarse])
        rows, columns = np.clip(np.indices(SIZE) + offsets.round(), 0, SIDE - 1).astype(int)
        return Image.fromarray(np.asarray(image)[rows, columns])

    def _patterned(self, image: Image.Image) -> Image.Image:
        period = self.rng.choice([2, 4, 8])
        tile = self.rng.normal(0, self.rng.uniform(3, 20), (period, period, 3))
        pattern = np.tile(tile, (SIDE // period, SIDE // period, 1))
        return _as_image(_as_values(self._blurred(image) if self.chance(0.5) else image) + pattern)

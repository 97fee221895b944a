"""Ways to change uint8 [B, H, W, 3] photos. Those of `cige study disturbance` follow the paper."""

import io
import zlib
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.nn import functional as F


def _each(photos: np.ndarray, change: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    return np.stack([np.asarray(change(Image.fromarray(photo))) for photo in photos])


def jpeg(photos: np.ndarray, quality: int) -> np.ndarray:
    """The photos after JPEG coding at a quality from 1 to 100."""

    def coded(image: Image.Image) -> Image.Image:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality)
        return Image.open(file, formats=["JPEG"])

    return _each(photos, coded)


def shift(photos: np.ndarray, right: int, down: int = 0) -> np.ndarray:
    """The photos moved by so many pixels. Their edges repeat to fill the gap."""
    height, width = photos.shape[1:3]
    moved = photos.take(np.arange(height) - down, axis=1, mode="clip")
    return moved.take(np.arange(width) - right, axis=2, mode="clip")


def crop(photos: np.ndarray, share: float) -> np.ndarray:
    """The photos with that share cut from each of the four edges, enlarged to their old size."""
    height, width = photos.shape[1:3]
    box = share * width, share * height, (1 - share) * width, (1 - share) * height
    return _each(photos, lambda image: image.resize(image.size, Image.Resampling.BICUBIC, box))


def pixelate(photos: np.ndarray, factor: int) -> np.ndarray:
    """The photos shrunk by that factor, and enlarged again by repeating pixels."""
    return _each(
        photos, lambda image: image.reduce(factor).resize(image.size, Image.Resampling.NEAREST)
    )


def brightness(photos: np.ndarray, *, factor: float = 1, offset: float = 0) -> np.ndarray:
    """Each value times `factor` plus `offset`, clipped to the pixel range."""
    levels = np.rint(np.arange(256) * factor + offset).clip(0, 255).astype(np.uint8)
    return levels[photos]


def blur(photos: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian blur with a deviation of `sigma` pixels."""
    return _each(photos, lambda image: image.filter(ImageFilter.GaussianBlur(sigma)))


def noise(photos: np.ndarray, share: float, seed: int = 0) -> np.ndarray:
    """A blend with Gaussian noise that is scaled, in each photo, to the pixel range."""
    values = np.random.default_rng(seed).standard_normal(photos.shape, np.float32)
    values -= values.min((1, 2, 3), keepdims=True)
    values *= 255 / values.max((1, 2, 3), keepdims=True)
    return np.rint((1 - share) * photos + share * values).astype(np.uint8)


def salt_and_pepper(photos: np.ndarray, share: float, seed: int = 0) -> np.ndarray:
    """That share of the pixels replaced, half by white and half by black."""
    draws = np.random.default_rng(seed).random((*photos.shape[:3], 1))
    grains = np.where(draws < share / 2, np.uint8(255), np.uint8(0))
    return np.where(draws < share, grains, photos)


def rectangles(photos: np.ndarray, share: float, seed: int = 0) -> np.ndarray:
    """Five black rectangles, each with that share of each side. One seed fixes their places."""
    sides = np.array(photos.shape[1:3])
    size = np.rint(share * sides).astype(int)
    places = np.random.default_rng(seed).random((len(photos), 5, 2))
    all_corners = (places * (sides - size + 1)).astype(int)
    height, width = size
    covered = photos.copy()
    for photo, corners in zip(covered, all_corners, strict=True):
        for top, left in corners:
            photo[top : top + height, left : left + width] = 0
    return covered


def _from_centre(height: int, width: int) -> np.ndarray:
    """Each pixel's offset from the centre, as the complex number x + iy."""
    across = np.arange(width) - (width - 1) / 2
    down = np.arange(height) - (height - 1) / 2
    return across + 1j * down[:, None]


def swirl(photos: np.ndarray, strength: float, extent: float = 25) -> np.ndarray:
    """Turns each point about the centre by strength · exp(-5 r / (extent · ln 2)) radians."""
    height, width = photos.shape[1:3]
    offsets = _from_centre(height, width)
    angles = strength * np.exp(-5 * abs(offsets) / (extent * np.log(2)))
    sources = offsets * np.exp(1j * angles)
    places = np.stack([2 * sources.real / width, 2 * sources.imag / height], axis=2)
    grid = torch.from_numpy(places).float().expand(len(photos), -1, -1, -1)
    pixels = torch.tensor(photos).permute(0, 3, 1, 2).float()
    turned = F.grid_sample(pixels, grid, "bilinear", padding_mode="border", align_corners=False)
    return turned.round().byte().permute(0, 2, 3, 1).numpy()


def letterbox(photos: np.ndarray, share: float = 0.25) -> np.ndarray:
    """Black bars over that share of the height at the top, and as much at the bottom."""
    height = photos.shape[1]
    bar = round(share * height)
    boxed = photos.copy()
    boxed[:, :bar] = 0
    boxed[:, height - bar :] = 0
    return boxed


def on_backdrop(photos: np.ndarray, grey: int, *, cut_out: bool = False) -> np.ndarray:
    """Each photo at half its size, in the middle of a plain backdrop of that grey level.

    With `cut_out` it is trimmed to a rounded, uneven outline, as an object would have. The outline
    depends on the photo alone.
    """
    small = _each(photos, lambda image: image.reduce(2))
    height, width = small.shape[1:3]
    if cut_out:
        for photo in small:
            photo[~_outline(height, width, seed=zlib.crc32(photo.tobytes()))] = grey
    top = (photos.shape[1] - height) // 2
    left = (photos.shape[2] - width) // 2
    placed = np.full_like(photos, grey)
    placed[:, top : top + height, left : left + width] = small
    return placed


def _outline(height: int, width: int, seed: int) -> np.ndarray:
    """The [height, width] mask of a disc with waves of two, three and five lobes on its rim."""
    offsets = _from_centre(height, width) / (min(height, width) / 2)
    rng = np.random.default_rng(seed)
    rim = np.full(offsets.shape, 0.82)
    for lobes in 2, 3, 5:
        rim += 0.06 * np.cos(lobes * np.angle(offsets) + rng.uniform(0, 2 * np.pi))
    return abs(offsets) <= rim


def flat(photos: np.ndarray) -> np.ndarray:
    """Each photo filled with its commonest colour: the mean of the fullest of 512 bins."""
    filled = np.empty_like(photos)
    for number, photo in enumerate(photos):
        bins = (photo >> 5) @ np.array([64, 8, 1])
        fullest = np.bincount(bins.ravel()).argmax()
        filled[number] = photo[bins == fullest].mean(0).round()
    return filled

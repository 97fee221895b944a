"""Ways to damage uint8 [B, H, W, 3] photos. Those of `cige study disturbance` follow the paper."""

import io

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.nn import functional as F


def jpeg(photos: np.ndarray, quality: int) -> np.ndarray:
    def one(photo: np.ndarray) -> np.ndarray:
        file = io.BytesIO()
        Image.fromarray(photo).save(file, "JPEG", quality=quality)
        return np.asarray(Image.open(file))

    return np.stack([one(photo) for photo in photos])


def shift(photos: np.ndarray, pixels: int) -> np.ndarray:
    """To the right, repeating the left edge."""
    return photos[:, :, np.maximum(np.arange(photos.shape[2]) - pixels, 0)]


def blur(photos: np.ndarray, sigma: float) -> np.ndarray:
    return np.stack(
        [
            np.asarray(Image.fromarray(photo).filter(ImageFilter.GaussianBlur(sigma)))
            for photo in photos
        ]
    )


def noise(photos: np.ndarray, share: float, seed: int = 0) -> np.ndarray:
    """A blend with Gaussian noise that is scaled, in each photo, to the pixel range."""
    values = np.random.default_rng(seed).standard_normal(photos.shape, np.float32)
    values -= values.min((1, 2, 3), keepdims=True)
    values *= 255 / values.max((1, 2, 3), keepdims=True)
    return np.rint((1 - share) * photos + share * values).astype(np.uint8)


def salt_and_pepper(photos: np.ndarray, share: float, seed: int = 0) -> np.ndarray:
    draws = np.random.default_rng(seed).random((*photos.shape[:3], 1))
    return np.where(draws < share, np.uint8(255) * (draws < share / 2), photos)


def rectangles(photos: np.ndarray, share: float, seed: int = 0) -> np.ndarray:
    """Five black ones, each with that share of each side. With one seed they grow in place."""
    places = np.random.default_rng(seed).random((len(photos), 5, 2))
    out, sides = photos.copy(), np.array(photos.shape[1:3])
    height, width = size = np.rint(share * sides).astype(int)
    for photo, corners in zip(out, (places * (sides - size + 1)).astype(int), strict=True):
        for top, left in corners:
            photo[top : top + height, left : left + width] = 0
    return out


def swirl(photos: np.ndarray, strength: float, extent: float = 25) -> np.ndarray:
    """Turns each point about the centre by strength · exp(-5 r / (extent · ln 2)) radians."""
    height, width = photos.shape[1:3]
    offsets = (
        np.arange(width) - (width - 1) / 2 + 1j * (np.arange(height) - (height - 1) / 2)[:, None]
    )
    sources = offsets * np.exp(1j * strength * np.exp(-5 * abs(offsets) / (extent * np.log(2))))
    grid = torch.from_numpy(
        np.stack([2 * sources.real / width, 2 * sources.imag / height], 2)
    ).float()
    pixels = torch.tensor(photos).permute(0, 3, 1, 2).float()
    turned = F.grid_sample(
        pixels, grid.expand(len(photos), -1, -1, -1), "bilinear", "border", False
    )
    return turned.round().byte().permute(0, 2, 3, 1).numpy()


def letterbox(photos: np.ndarray, share: float = 0.25) -> np.ndarray:
    """Black bars over that share of the height at the top, and as much at the bottom."""
    out, bar = photos.copy(), round(share * photos.shape[1])
    out[:, :bar] = out[:, photos.shape[1] - bar :] = 0
    return out


def flat(photos: np.ndarray) -> np.ndarray:
    """Each photo filled with its commonest colour: the mean of the fullest of 512 bins."""
    out = np.empty_like(photos)
    for filled, photo in zip(out, photos, strict=True):
        bins = (photo >> 5) @ np.array([64, 8, 1])
        filled[:] = photo[bins == np.bincount(bins.ravel()).argmax()].mean(0).round()
    return out

"""Ways to damage uint8 [B, H, W, 3] photos. Noise, blur and salt and pepper follow the paper."""

import io

import numpy as np
from PIL import Image, ImageFilter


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

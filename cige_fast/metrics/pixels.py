"""PSNR and SSIM of 8-bit images, as scikit-image gives them under its defaults."""

import math

import numpy as np
import torch
from torch import Tensor

from cige_fast.base.checks import as_tensor

PEAK = 255
WINDOW = 7
_STRIP = 2**17  # values that are worked on at once, so that they stay in the cache


def psnr(generated: np.ndarray, reference: np.ndarray) -> float:
    """In decibels, over all channels of two uint8 [H, W, C] images; infinite if they are equal."""
    ours, theirs = _as_pair(generated, reference)
    rows = _strip_rows(ours)
    squares = 0
    for our_rows, their_rows in zip(ours.split(rows), theirs.split(rows), strict=True):
        squares += int((our_rows.int() - their_rows).square_().sum())
    return 10 * math.log10(PEAK**2 * ours.numel() / squares) if squares else math.inf


def ssim(generated: np.ndarray, reference: np.ndarray) -> float:
    """The mean over the channels and the uniform 7×7 windows of two uint8 [H, W, C] images."""
    ours, theirs = _as_pair(generated, reference)
    height, width, channels = ours.shape
    if min(height, width) < WINDOW:
        raise ValueError(f"SSIM needs images of {WINDOW}×{WINDOW} or more, not {width}×{height}")
    down = height - WINDOW + 1
    across = width - WINDOW + 1
    rows = _strip_rows(ours)
    total = 0.0
    for top in range(0, down, rows):
        strip = slice(top, top + rows + WINDOW - 1)
        total += float(_similarities(ours[strip].int(), theirs[strip].int()).double().sum())
    return total / (down * across * channels)


def _as_pair(generated: np.ndarray, reference: np.ndarray) -> tuple[Tensor, Tensor]:
    ours = as_tensor(generated, "generated")
    theirs = as_tensor(reference, "reference")
    for image in ours, theirs:
        if image.dtype != torch.uint8 or image.dim() != 3 or not image.numel():
            raise ValueError(
                f"an image must be uint8 [H, W, C], not {image.dtype} {list(image.shape)}"
            )
    if ours.shape != theirs.shape:
        raise ValueError(f"the images' shapes differ: {list(ours.shape)} and {list(theirs.shape)}")
    return ours, theirs


def _strip_rows(image: Tensor) -> int:
    return max(4 * WINDOW, _STRIP * torch.get_num_threads() // image[0].numel())


def _window_sums(values: Tensor) -> Tensor:
    """The sum over each 7×7 window. Along each axis, 7 is 4 + 2 + 1."""
    for _ in range(2):
        twos = values[:-1] + values[1:]
        sevens = twos[:-5] + twos[2:-3]
        sevens += twos[4:-1]
        sevens += values[6:]
        values = sevens.transpose(0, 1)
    return values


def _similarities(x: Tensor, y: Tensor) -> Tensor:
    """Each window's SSIM. The moments are sums in int32, so they cancel without rounding."""
    count = WINDOW**2
    sum_x = _window_sums(x)
    sum_y = _window_sums(y)
    mean_product = 2 * sum_x * sum_y
    mean_squares = sum_x * sum_x + sum_y * sum_y
    covariance = 2 * count * _window_sums(x * y) - mean_product
    variances = count * _window_sums(x * x + y * y) - mean_squares
    # Wang et al.'s two constants, on the scale of those sums.
    c1 = (0.01 * PEAK) ** 2 * count**2
    c2 = (0.03 * PEAK) ** 2 * count * (count - 1)
    luminance = (mean_product.float() + c1) / (mean_squares.float() + c1)
    structure = (covariance.float() + c2) / (variances.float() + c2)
    return luminance * structure

"""What the perceptual tokenizer learns to predict: whitened features of a pretrained network."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from cige_fast.models.pyramid import Pyramid

MOST_FEATURES = 64  # of each level


@dataclass(frozen=True)
class Level:
    """Where the cells of a teacher's map lie, in pixels."""

    stride: int
    first_centre: float


# A strided convolution with an odd kernel centres its first cell on the first pixel.
LEVELS = Level(8, 2.5), Level(8, 0.5), Level(16, 0.5), Level(32, 0.5)


class Teacher:
    """A network's features at four levels, each evened out and scaled to unit length.

    Args:
        pyramid: the pretrained network.
        samples: batches of images, all of one size, which set each level's mean and axes.
    """

    def __init__(self, pyramid: Pyramid, samples: Iterable[Tensor]) -> None:
        self._pyramid = pyramid
        self._means: list[Tensor] = []
        self._projections: list[Tensor] = []
        for parts in zip(*map(self._maps, samples), strict=True):
            features = torch.cat(parts)
            # A mean for each cell also removes what the teacher's zero padding adds at the edges.
            mean = features.mean(0)
            variances, axes = torch.linalg.eigh((features - mean).flatten(0, 2).T.cov())
            scales = variances.clamp(min=1e-4 * variances[-1]) ** -0.25
            self._means.append(mean)
            self._projections.append((axes * scales)[:, -MOST_FEATURES:])
        self.widths = [projection.shape[1] for projection in self._projections]

    def __call__(self, images: Tensor) -> list[Tensor]:
        """A [B, width, h, w] map for each of `LEVELS`."""
        levels = zip(self._maps(images), self._means, self._projections, strict=True)
        return [
            F.normalize((features - mean) @ projection, dim=3).permute(0, 3, 1, 2)
            for features, mean, projection in levels
        ]

    @torch.no_grad()
    def _maps(self, images: Tensor) -> list[Tensor]:
        finest, *others = self._pyramid(images)
        # Signs at stride 4 flip with any small shift; the strength of a response does not.
        maps = [F.avg_pool2d(finest.abs(), 2), *others]
        return [features.permute(0, 2, 3, 1) for features in maps]


def under_crops(features: Tensor, level: Level, corners: Tensor, crop: int) -> Tensor:
    """A level's features at the student's cells, for square crops with those [B, 2] (x, y) corners.

    Crops start at any pixel, so the student cannot learn where the teacher's strides fall. It
    learns their average over shifts, which makes its own features steady under a shift.
    """
    centres = torch.arange(level.stride / 2, crop, level.stride, device=features.device)
    pixels = corners[:, None, None] + torch.stack(
        torch.meshgrid(centres, centres, indexing="xy"), 2
    )
    cells = (pixels - level.first_centre) / level.stride
    places = 2 * cells / (features.shape[-1] - 1) - 1
    return F.grid_sample(features, places, padding_mode="border", align_corners=True)

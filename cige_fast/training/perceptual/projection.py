"""The linear map from the student's predictions to the space in which tokens are chosen.

One set of codes cannot both ignore colour, as people do when they compare shape or gloss, and
follow it, as they do when they compare objects. So the space has two halves, the aspects, and the
cells of the grid take their tokens from one or the other in a checkerboard.

Each aspect keeps the directions along which photos vary most, after shrinking those along which
certain changes to a photo move its features.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torch.nn import functional as F
from tqdm import trange

from cige_fast.data import damage
from cige_fast.tokenizers.perceptual import LATENT_DIM
from cige_fast.training.perceptual.student import Student
from cige_fast.training.perceptual.views import Views, as_batch


class Aspect(NamedTuple):
    """What one half of the latent space attends to."""

    levels: tuple[float, ...]  # the weight of each of the teacher's levels, the finest first
    dimensions: int  # at most half of LATENT_DIM
    tolerance: Mapping[str, float]  # how far it overlooks each of `Moments.changes`
    share_of_codes: float


STRUCTURE = Aspect(
    levels=(0, 1, 0.4, 0),
    dimensions=16,
    tolerance={"colour": 100, "tone": 10, "backdrop": 2, "picture": 5},
    share_of_codes=0.3,
)
APPEARANCE = Aspect(
    levels=(0.3, 1, 0.5, 0.5),
    dimensions=12,
    tolerance={
        "colour": 0.6,
        "tone": 2,
        "sharpness": 5,
        "speckle": 1,
        "backdrop": 20,
        "position": 30,
    },
    share_of_codes=0.7,
)
ASPECTS = STRUCTURE, APPEARANCE


class Projection(NamedTuple):
    """A cell's latent is `(features - mean) @ matrix`, with the levels' features side by side."""

    mean: Tensor
    matrix: Tensor


class Moments(NamedTuple):
    """How the features of photos vary."""

    mean: Tensor
    covariance: Tensor
    # The mean outer product of what each change adds to a cell. Under "picture" is the covariance
    # of whole pictures' means: what sets one picture apart from another in every cell alike.
    changes: dict[str, Tensor]


@torch.no_grad()
def measure(student: Student, views: Views, pictures: int, device: torch.device) -> Moments:
    """The moments of the student's features, over so many crops and changed copies of them."""
    totals: dict[str, Tensor] = collections.defaultdict(lambda: torch.zeros(()))
    for _ in trange(pictures, desc="measuring", unit="picture", disable=None):
        picture = views.crop()
        outline = views.outline()
        changed = _changed(picture, outline, views)
        features, *others = _features(student, [picture, *changed.values()], device)
        totals["mean"] = totals["mean"] + features.mean((0, 1)).cpu()
        totals["picture"] = totals["picture"] + _outer(features.mean((0, 1))[None])
        totals["square"] = totals["square"] + _outer(features.flatten(0, 1))
        for name, other in zip(changed, others, strict=True):
            moved = other - features
            if name == "backdrop":
                moved = moved[torch.tensor(np.asarray(outline.reduce(8)) > 250, device=device)]
            elif name == "position":
                moved = moved[2:-2, 2:-2]  # the shift wraps around at the edges
            totals[name] = totals[name] + _outer(moved.flatten(0, -2))
    means = {name: total / pictures for name, total in totals.items()}
    mean = means.pop("mean")
    means["picture"] -= mean.outer(mean)
    return Moments(mean, means.pop("square") - mean.outer(mean), means)


def project(moments: Moments, widths: Sequence[int], aspects: Sequence[Aspect]) -> Projection:
    """The projection to those two aspects, of features whose levels have those widths."""
    halves = []
    for aspect in aspects:
        weights = torch.tensor(aspect.levels).repeat_interleave(torch.tensor(widths))
        scaling = weights.outer(weights)
        signal = moments.covariance * scaling
        noise = sum(share * moments.changes[name] for name, share in aspect.tolerance.items())
        # Tolerances count in the mean variance of a latent's dimension.
        relative_noise = noise * scaling * LATENT_DIM / signal.trace()
        strengths, directions = torch.linalg.eigh(torch.eye(len(weights)) + relative_noise)
        shrinking = directions * strengths.rsqrt()
        _, axes = torch.linalg.eigh(shrinking.T @ signal @ shrinking)
        matrix = weights[:, None] * (shrinking @ axes[:, -aspect.dimensions :])
        matrix /= (matrix.T @ moments.covariance @ matrix).trace().sqrt()
        halves.append(F.pad(matrix, (0, LATENT_DIM // 2 - aspect.dimensions)))
    return Projection(moments.mean, torch.cat(halves, 1))


def _changed(picture: Image.Image, outline: Image.Image, views: Views) -> dict[str, Image.Image]:
    """A copy of the picture for each change that an aspect may overlook."""
    rng = views.rng
    unit = np.asarray(picture, np.float32) / 255
    grey = unit.mean(2, keepdims=True)
    recoloured = grey + (unit[..., rng.permutation(3)] - grey) * rng.uniform(0, 1.3)
    tinted = np.clip(recoloured * np.exp(rng.normal(0, 0.15, 3)), 0, 1)
    toned = unit ** np.exp(rng.normal(0, 0.5)) * rng.uniform(0.5, 1)
    speckled = damage.salt_and_pepper(
        np.asarray(picture)[None], rng.uniform(0.02, 0.2), int(rng.integers(2**32))
    )
    return {
        "colour": Image.fromarray((255 * tinted).astype(np.uint8)),
        "tone": Image.fromarray((255 * toned).astype(np.uint8)),
        "sharpness": picture.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 2))),
        "speckle": Image.fromarray(speckled[0]),
        "backdrop": Image.composite(picture, views.blank(), outline),
        "position": Image.fromarray(np.roll(np.asarray(picture), (4, 4), (0, 1))),
    }


def _features(student: Student, pictures: Sequence[Image.Image], device: torch.device) -> Tensor:
    """[B, 32, 32, features]: all the levels, each enlarged as the tokenizer's heads enlarge it."""
    *finer, joined = student(as_batch(pictures, device))
    for level in reversed(finer):
        joined = torch.cat([level, F.interpolate(joined, scale_factor=2, mode="bilinear")], 1)
    return joined.permute(0, 2, 3, 1)


def _outer(cells: Tensor) -> Tensor:
    return (cells.T @ cells / max(1, len(cells))).cpu()

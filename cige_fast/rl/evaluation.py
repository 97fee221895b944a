"""How well a consistency model denoises held-out photos, and how real its samples look."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cige_fast.data.batches import in_runs, prefetched
from cige_fast.metrics import Statistics
from cige_fast.metrics.backbones import Backbone, Outputs
from cige_fast.reward import Reward
from cige_fast.rl.data import Photos, Views, as_batch, fingerprints, square
from cige_fast.rl.model import BaseDenoiser, Denoiser, Steps
from cige_fast.rl.policy import token_entropy
from cige_fast.rl.recipes import MOST_HELDOUT

SIGMAS = 0.05, 0.1, 0.2, 0.5, 1.0, 2.0
BATCH = 32
CROP = 0.4
_OTHER_CROPS = 10**6  # added to the seed, so that the real views are not those of a training run


def as_bytes(unit: Tensor) -> np.ndarray:
    """[B, 3, H, W] in [0, 1] as uint8 [B, H, W, 3]."""
    if unit.isnan().any():
        raise ValueError("the model gave NaN")
    return (unit.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()


def samples(
    model: BaseDenoiser,
    numbers: Sequence[int],
    seed: int,
    steps: Steps = 1,
    label: int | None = None,
) -> Iterator[np.ndarray]:
    """Batches of samples. Sample i has the seed `seed + i`, and by default the classes in turn."""
    for some in in_runs(numbers, BATCH):
        generators = [torch.Generator().manual_seed(seed + number) for number in some]
        labels = None
        if label is not None:
            labels = torch.full((len(some),), label)
        elif model.class_count:
            labels = torch.tensor(some) % model.class_count
        yield as_bytes(model.sample(len(some), generators, steps, labels))


class _Description(NamedTuple):
    statistics: Statistics
    entropy: float | None


class Evaluation:
    """Judges models on the same photos and the same noise.

    Args:
        like: a model with the image size and the classes of those that will be judged.
        heldout: the photos that are denoised.
        real: the photos whose views the one-step samples are compared with.
        rewards: they score the denoised photos. They may differ only in `tf`.
        backbone: gives the features for the Fréchet distance.
        count: how many samples, and how many real views.
        seed: of the noise and the views.
        most_heldout: a larger held-out set is thinned evenly to this many.
        entropy: whether to measure that of the samples' tokens.
    """

    def __init__(
        self,
        like: Denoiser,
        heldout: Photos,
        real: Photos,
        rewards: Sequence[Reward],
        backbone: Backbone,
        count: int,
        seed: int = 0,
        most_heldout: int = MOST_HELDOUT,
        entropy: bool = True,
    ) -> None:
        self.rewards = rewards
        self.backbone = backbone
        self.count = count
        self.seed = seed
        self.entropy = entropy
        self.shape = like.size, like.class_count
        chosen = slice(0, None, math.ceil(len(heldout.items) / most_heldout))
        self.labels = None
        if like.class_count:
            self.labels = heldout.labels(like.class_count, like.classes)[chosen]
        # A collection with too few photos is cropped, as it would be in training.
        crop = CROP if len(real.items) < count else 1
        views = Views(real, like.size, crop, seed + _OTHER_CROPS)
        real_items = [real.items[number] for number in views.shown(count)]
        fingerprints([*heldout.items[chosen], *real_items])  # names every bad file at once

        self.photos = np.stack([square(item, like.size) for item in heldout.items[chosen]])
        self.tokens = rewards[0].tokenize(self.photos)
        batches = prefetched(lambda position: views[position].pixels, in_runs(range(count), BATCH))
        self.real, self.real_entropy = self._describe(np.stack(batch) for batch in batches)

    def _describe(self, batches: Iterable[np.ndarray]) -> _Description:
        parts = []
        entropies = []
        for batch in batches:
            parts.append(self.backbone(list(batch)))
            if self.entropy:
                entropies += token_entropy(self.rewards[0].tokenize(batch)).tolist()
        statistics = Statistics.of(Outputs.join(parts).features)
        return _Description(statistics, fmean(entropies) if self.entropy else None)

    def __call__(self, model: Denoiser) -> dict[str, Any]:
        """The model's figures.

        "psnr", and "cige_" with each reward's `tf`, are lists with a mean for each of `SIGMAS`.
        "distance" and "entropy" are of its samples.
        """
        if (model.size, model.class_count) != self.shape:
            raise ValueError("the models differ in image size or in classes")
        by_sigma = defaultdict(list)
        for level, sigma in enumerate(SIGMAS):
            denoised = self.denoised(model, sigma, level)
            errors = np.square(denoised.astype(np.float32) - self.photos).mean((1, 2, 3))
            by_sigma["psnr"].append(float((10 * np.log10(255**2 / errors.clip(1e-6))).mean()))
            tokens = self.rewards[0].tokenize(denoised)
            for reward in self.rewards:
                scores = reward.score_tokens(tokens, self.tokens)
                by_sigma[f"cige_{reward.tf}"].append(float(scores.mean()))
        drawn = self._describe(samples(model, range(self.count), self.seed))
        distance = drawn.statistics.distance(self.real)
        return {**by_sigma, "distance": distance, "entropy": drawn.entropy}

    @torch.no_grad()
    def denoised(self, model: Denoiser, sigma: float, stream: int) -> np.ndarray:
        """The held-out photos, denoised in one step. `stream` picks the noise that they got."""
        device = model.unet.device
        rng = np.random.default_rng([self.seed, stream])
        parts = []
        for start in range(0, len(self.photos), BATCH):
            some = slice(start, start + BATCH)
            images = as_batch(list(self.photos[some]))
            noise = torch.from_numpy(rng.standard_normal(images.shape, np.float32))
            noisy = (images + sigma * noise).to(device)
            sigmas = torch.full((len(images),), sigma, device=device)
            labels = None if self.labels is None else self.labels[some].to(device)
            parts.append(as_bytes(model(noisy, sigmas, labels) / 2 + 0.5))
        return np.concatenate(parts)

"""How well a consistency model denoises held-out photos, and how real its samples look."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cige_fast.data.batches import in_runs, prefetched
from cige_fast.metrics import Statistics
from cige_fast.metrics.backbones import Backbone, Outputs
from cige_fast.metrics.precision_recall import NEIGHBOURS, precision_recall
from cige_fast.reward import Reward
from cige_fast.rl.data import Photos, Views, as_batch, fingerprints, square
from cige_fast.rl.model import BaseDenoiser, Denoiser, Steps
from cige_fast.rl.policy import token_entropy
from cige_fast.rl.recipes import CLASS_REFERENCES, CROP, MOST_HELDOUT

SIGMAS = 0.05, 0.1, 0.2, 0.5, 1.0, 2.0
BATCH = 32
_REFERENCE_STREAM = len(SIGMAS)  # the streams below it give each level's noise
_OTHER_CROPS = 10**6  # added to the seed, so that the real views are not those of a training run


def usual_crop(photos: Photos, count: int) -> float:
    """The central square, or random crops if there are fewer than `count` photos."""
    return CROP if len(photos.items) < count else 1.0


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
    label: int | Tensor | None = None,
) -> Iterator[np.ndarray]:
    """Batches of samples. Sample i has the seed `seed + i`.

    `label` is the class of them all, or of each by its number. By default the classes take turns.
    """
    for some in in_runs(numbers, BATCH):
        generators = [torch.Generator().manual_seed(seed + number) for number in some]
        labels = None
        if isinstance(label, Tensor):
            labels = label[list(some)]
        elif label is not None:
            labels = torch.full((len(some),), label)
        elif model.class_count:
            labels = torch.tensor(some) % model.class_count
        yield as_bytes(model.sample(len(some), generators, steps, labels))


def _sample_labels(like: Denoiser, real: Photos, views: Views, count: int) -> Tensor:
    """The classes of the real views, so that the two sets can match; or else each in turn."""
    if not any("/" in name for name in real.names):
        return torch.arange(count) % like.class_count
    numbers = [views.number(position) for position in range(count)]
    return real.labels(like.class_count, like.classes)[numbers]


class _Description(NamedTuple):
    """What is kept of a set of images."""

    features: Tensor
    entropy: float  # of an image's tokens, in bits, on average
    free_cige: float  # against the held-out photos of each image's class, on average


class Evaluation:
    """Judges models on the same photos and the same noise.

    Args:
        like: a model with the image size and the classes of those that will be judged.
        heldout: the photos that are denoised, and that serve as the free samples' references.
        real: the photos whose views the one-step samples are compared with.
        rewards: by the name of its figure, each reward that scores the denoised photos. The first
            also scores the free samples.
        backbone: gives the features for the Fréchet distance, precision and recall.
        count: how many samples, and how many real views.
        seed: of the noise, the views and the choice of references.
        most_heldout: a larger held-out set is thinned evenly to this many.
    """

    def __init__(
        self,
        like: Denoiser,
        heldout: Photos,
        real: Photos,
        rewards: Mapping[str, Reward],
        backbone: Backbone,
        count: int,
        seed: int = 0,
        most_heldout: int = MOST_HELDOUT,
    ) -> None:
        self.rewards = rewards
        self.backbone = backbone
        self.count = count
        self.seed = seed
        self.shape = like.size, like.class_count
        chosen = slice(0, None, math.ceil(len(heldout.items) / most_heldout))
        views = Views(real, like.size, usual_crop(real, count), seed + _OTHER_CROPS)
        real_items = [real.items[number] for number in views.shown(count)]
        fingerprints([*heldout.items[chosen], *real_items])  # names every bad file at once

        self.labels = None
        self.sample_labels = None
        if like.class_count:
            self.labels = heldout.labels(like.class_count, like.classes)[chosen]
            self.sample_labels = _sample_labels(like, real, views, count)
        self.photos = np.stack([square(item, like.size) for item in heldout.items[chosen]])
        self.tokens = {name: reward.tokenize(self.photos) for name, reward in rewards.items()}
        self.references = self._choose_references()
        batches = prefetched(lambda position: views[position].pixels, in_runs(range(count), BATCH))
        self.real = self._describe(np.stack(batch) for batch in batches)
        self._real_statistics = Statistics.of(self.real.features)

    def _choose_references(self) -> Tensor:
        """[count, CLASS_REFERENCES] numbers of held-out photos, each of its sample's class.

        A class that no held-out photo has takes its references from them all.
        """
        rng = np.random.default_rng([self.seed, _REFERENCE_STREAM])
        everyone = np.arange(len(self.photos))
        rows = []
        for sample in range(self.count):
            pool = everyone
            if self.labels is not None and self.sample_labels is not None:
                alike = (self.labels == self.sample_labels[sample]).numpy()
                pool = everyone[alike] if alike.any() else everyone
            rows.append(rng.choice(pool, CLASS_REFERENCES, replace=len(pool) < CLASS_REFERENCES))
        return torch.from_numpy(np.stack(rows))

    def _describe(self, batches: Iterable[np.ndarray]) -> _Description:
        name, reward = next(iter(self.rewards.items()))
        parts = []
        entropies = []
        scores = []
        for batch, references in zip(batches, self.references.split(BATCH), strict=True):
            parts.append(self.backbone(list(batch)))
            tokens = reward.tokenize(batch)
            entropies += token_entropy(tokens).tolist()
            scores += reward.score_tokens(tokens, self.tokens[name][references]).tolist()
        return _Description(Outputs.join(parts).features, fmean(entropies), fmean(scores))

    def __call__(self, model: Denoiser) -> dict[str, Any]:
        """The model's figures.

        "psnr", and each reward's name, are lists with a mean for each of `SIGMAS`. The others are
        of its one-step samples.
        """
        if (model.size, model.class_count) != self.shape:
            raise ValueError("the models differ in image size or in classes")
        by_sigma = defaultdict(list)
        for level, sigma in enumerate(SIGMAS):
            denoised = self.denoised(model, sigma, level)
            errors = np.square(denoised.astype(np.float32) - self.photos).mean((1, 2, 3))
            by_sigma["psnr"].append(float((10 * np.log10(255**2 / errors.clip(1e-6))).mean()))
            for name, reward in self.rewards.items():
                by_sigma[name].append(float(reward(denoised, self.tokens[name]).mean()))
        drawn = self._describe(samples(model, range(self.count), self.seed, 1, self.sample_labels))
        neighbours = min(NEIGHBOURS, self.count - 1)
        precision, recall = precision_recall(drawn.features, self.real.features, neighbours)
        return {
            "distance": Statistics.of(drawn.features).distance(self._real_statistics),
            "precision": precision,
            "recall": recall,
            "free_cige": drawn.free_cige,
            "entropy": drawn.entropy,
            **by_sigma,
        }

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

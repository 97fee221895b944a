"""How well a consistency model denoises held-out photos, and how real its samples look."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cige_fast.data.batches import in_runs, prefetched
from cige_fast.metrics import Statistics
from cige_fast.metrics.backbones import Backbone, Outputs
from cige_fast.reward import Reward
from cige_fast.rl.data import Photos, Views, as_batch, square
from cige_fast.rl.model import Denoiser
from cige_fast.rl.policy import token_entropy
from cige_fast.rl.recipes import MOST_HELDOUT

SIGMAS = 0.05, 0.1, 0.2, 0.5, 1.0, 2.0
BATCH = 32
CROP = 0.4


def as_bytes(unit: Tensor) -> np.ndarray:
    """[B, 3, H, W] in [0, 1] as uint8 [B, H, W, 3]."""
    if unit.isnan().any():
        raise ValueError("the model gave NaN")
    return (unit.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()


def samples(
    model: Denoiser, numbers: Sequence[int], seed: int, steps: int = 1, label: int | None = None
) -> Iterator[np.ndarray]:
    """Batches of samples. Sample i has the seed `seed + i`, and by default the classes in turn."""
    for start in range(0, len(numbers), BATCH):
        some = numbers[start : start + BATCH]
        generators = [torch.Generator().manual_seed(seed + number) for number in some]
        labels = None
        if model.class_count or label is not None:
            labels = torch.tensor([i % model.class_count if label is None else label for i in some])
        yield as_bytes(model.sample(len(some), generators, steps, labels))


class Evaluation:
    """Gives the same noise to every model that is `like` this one in size and classes.

    The held-out photos are denoised, and `count` one-step samples are compared with as many
    views of the `real` ones.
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
        self.rewards, self.backbone, self.count, self.seed = rewards, backbone, count, seed
        self.entropy = entropy
        self.shape = like.size, like.class_count
        chosen = range(0, len(heldout.items), -(-len(heldout.items) // most_heldout))
        self.photos = np.stack([square(heldout.items[i], like.size) for i in chosen])
        self.labels = (
            heldout.labels(like.class_count, like.classes)[list(chosen)]
            if like.class_count
            else None
        )
        self.tokens = rewards[0].tokenize(self.photos)
        # A collection with fewer photos than that is cropped, as it would be in training.
        views = Views(real, like.size, CROP if len(real.items) < count else 1, seed + 10**6)
        batches = prefetched(lambda position: views[position][0], in_runs(range(count), BATCH))
        self.real, self.real_entropy = self._describe(batches)

    def _describe(self, batches: Iterable[Any]) -> tuple[Statistics, float | None]:
        parts, entropies = [], []
        for batch in batches:
            parts.append(self.backbone(list(batch)))
            if self.entropy:
                entropies += token_entropy(self.rewards[0].tokenize(batch)).tolist()
        return Statistics.of(Outputs.join(parts).features), fmean(entropies) if entropies else None

    def __call__(self, model: Denoiser) -> dict[str, Any]:
        """The lists hold a mean for each of SIGMAS."""
        if (model.size, model.class_count) != self.shape:
            raise ValueError("the models differ in image size or in classes")
        result: dict[str, Any] = {}
        for level, sigma in enumerate(SIGMAS):
            denoised = self.denoised(model, sigma, level)
            errors = np.square(denoised.astype(np.float32) - self.photos).mean((1, 2, 3))
            figures = {"psnr": (10 * np.log10(255**2 / errors.clip(1e-6))).mean()}
            tokens = self.rewards[0].tokenize(denoised)
            for reward in self.rewards:
                scores = reward.score_tokens(tokens, self.tokens)
                figures[f"cige_{reward.tf}"] = scores.mean()
            for name, value in figures.items():
                result.setdefault(name, []).append(float(value))
        statistics, entropy = self._describe(samples(model, range(self.count), self.seed))
        return {**result, "distance": statistics.distance(self.real), "entropy": entropy}

    @torch.no_grad()
    def denoised(self, model: Denoiser, sigma: float, level: int) -> np.ndarray:
        device, rng, parts = model.unet.device, np.random.default_rng([self.seed, level]), []
        for start in range(0, len(self.photos), BATCH):
            images = as_batch(list(self.photos[start : start + BATCH]))
            noisy = images + sigma * torch.from_numpy(rng.standard_normal(images.shape, np.float32))
            labels = None if self.labels is None else self.labels[start : start + BATCH].to(device)
            clean = model(
                noisy.to(device), torch.full((len(images),), sigma, device=device), labels
            )
            parts.append(as_bytes(clean / 2 + 0.5))
        return np.concatenate(parts)

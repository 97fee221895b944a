"""`Scorer`: images in, 100 × P(plausible) out."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cige_fast.base import storage
from cige_fast.base.extras import require
from cige_fast.base.numerics import fixed_numerics
from cige_fast.data.images import Images, ImagesLike, as_range
from cige_fast.models import pretrained
from cige_fast.physical.network import Network

CHUNK = 32
NAMES = "implausible", "plausible"


def views_of(network: Network, images: Images, device: torch.device) -> Tensor:
    """uint8 [B, 3, size, size]."""
    parts = [torch.empty(0, 3, network.size, network.size, dtype=torch.uint8, device=device)]
    for pixels in images.unresized(device):
        unit = pixels.unit("auto")
        if unit.isnan().any():
            images.explain()
        with fixed_numerics(device, "fp32"), torch.no_grad():
            parts.append(network.view(unit))
    return torch.cat(parts)


class Scorer:
    """A trained scorer from its folder, as a batched reward or metric.

    It takes images in every form that `Reward` does, and `value_range` and `device` as it does.
    """

    def __init__(
        self,
        folder: storage.PathLike,
        value_range: tuple[float, float] = (0, 1),
        device: torch.device | str | None = None,
    ) -> None:
        self.value_range = as_range(value_range)
        self.device = None if device is None else torch.device(device)
        network, self.trained_on, self.report, digest = Network.load(Path(folder))
        self.network = pretrained.for_inference(network, torch.device("cpu"))
        self._copies = {torch.device("cpu"): self.network}
        self.signature = f"physical:{network.method}|scorer:{digest[:12]}"

    def __repr__(self) -> str:
        return f"Scorer({self.signature})"

    def __call__(self, images: ImagesLike) -> Tensor:
        """float32 [B] from 0 to 100, on the images' device."""
        return self.describe(images)[0]

    def describe(self, images: ImagesLike) -> tuple[Tensor, dict[str, list[str]]]:
        """The scores, and the likeliest value of each attribute that the scorer has learnt."""
        batch = Images(images, "images", self.value_range)
        if (device := self.device or batch.device) not in self._copies:
            self._copies[device] = copy.deepcopy(self.network).to(device)
        network = self._copies[device]
        if not batch.count:
            return torch.empty(0, device=batch.device), {name: [] for name in network.attributes}
        views = views_of(network, batch, device)
        with fixed_numerics(device, "fp32"):
            embeddings = torch.cat([network.embed(some) for some in views.split(CHUNK)])
            label, *others = network.classify(embeddings)
        attributes = {
            name: [values[choice] for choice in logits.argmax(1).tolist()]
            for (name, values), logits in zip(network.attributes.items(), others, strict=True)
        }
        return (100 * label.softmax(1)[:, 1]).to(batch.device), attributes


def assess(labels: Sequence[int], scores: Tensor) -> dict[str, Any]:
    """A score above 50 predicts plausible. The baseline always predicts the commoner label."""
    metrics, truth = require("sklearn.metrics", "physical"), np.array(labels)

    def figures(predicted: np.ndarray, ranked: np.ndarray) -> dict[str, Any]:
        rows = metrics.precision_recall_fscore_support(
            truth, predicted, labels=[0, 1], zero_division=0
        )
        return {
            "accuracy": float((truth == predicted).mean()),
            "auc": float(metrics.roc_auc_score(truth, ranked)),
            "classes": {
                name: {
                    figure: row[label].item()
                    for figure, row in zip(
                        ("precision", "recall", "f1", "count"), rows, strict=True
                    )
                }
                for label, name in enumerate(NAMES)
            },
        }

    values, majority = scores.cpu().numpy(), np.full_like(truth, truth.mean() >= 0.5)
    return {
        "count": len(truth),
        **figures((values > 50).astype(int), values),
        "majority_baseline": figures(majority, majority),
    }

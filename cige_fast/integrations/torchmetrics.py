"""CIGE as a torchmetrics metric."""

import zlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cige_fast.base.extras import require
from cige_fast.data.images import ImagesLike
from cige_fast.references import ReferencesLike
from cige_fast.reward import Reward

if TYPE_CHECKING:
    from torchmetrics import Metric
else:
    Metric = require("torchmetrics", "torchmetrics").Metric

_ONE = 2**30  # integer sums are exact, so the mean does not depend on batches or ranks


class CIGE(Metric):
    """The mean of `reward(generated, reference)` over all updates; NaN before the first."""

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_lower_bound, plot_upper_bound = 0.0, 1.0
    total: Tensor
    count: Tensor
    bad: Tensor

    def __init__(self, reward: Reward | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.reward = reward or Reward()
        for name in "total", "count", "bad":
            self.add_state(name, torch.tensor(0), "sum")
        # A MetricCollection merges metrics whose states are equal after one update, as those of
        # two different rewards can be. This keeps them apart.
        settings = f"{self.reward.signature}{self.reward.value_range}".encode()
        self.add_state("settings", torch.tensor(list(zlib.crc32(settings).to_bytes(4))), "max")

    def update(self, generated: ImagesLike, reference: ReferencesLike) -> None:
        scores = self.reward(generated, reference).to(self.device)
        self.total += (scores.nan_to_num() * _ONE).round().long().sum()
        self.bad += scores.isnan().sum()
        self.count += len(scores)

    def compute(self) -> Tensor:
        mean = (self.total // self.count.clamp_min(1)).float() / _ONE
        return mean.masked_fill((self.count == 0) | (self.bad > 0), torch.nan)

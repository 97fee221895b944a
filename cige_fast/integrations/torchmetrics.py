"""CIGE as a torchmetrics metric."""

import inspect
import zlib
from typing import TYPE_CHECKING, Any, Self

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
    """The mean of `reward(preds, target)` over all updates; NaN before the first.

    Args:
        reward: what scores the images. Without it, one is made from the options.
        options: those of `Reward`, such as `value_range`, and those of every torchmetrics
            `Metric`, such as `sync_on_compute`.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    total: Tensor  # of the scores, in units of 1 / _ONE
    count: Tensor
    bad: Tensor  # how many scores were NaN

    def __init__(self, reward: Reward | None = None, **options: Any) -> None:
        names = inspect.signature(Reward).parameters
        reward_options = {name: options.pop(name) for name in names if name in options}
        super().__init__(**options)
        if reward is None:
            reward = Reward(**reward_options)
        elif not isinstance(reward, Reward):
            raise TypeError(
                f"reward must be a cige_fast.Reward, not {type(reward).__name__}; "
                "give a tokenizer as tokenizer="
            )
        elif reward_options:
            raise ValueError(f"give either reward or its options {list(reward_options)}, not both")
        self.reward = reward
        for name in "total", "count", "bad":
            self.add_state(name, torch.tensor(0), "sum")
        # A MetricCollection merges metrics whose states are equal after one update, as those of
        # two different rewards can be. This keeps them apart.
        checksum = zlib.crc32(f"{reward.signature}{reward.value_range}".encode())
        self.add_state("settings", torch.tensor(list(checksum.to_bytes(4))), "max")

    def update(self, preds: ImagesLike, target: ReferencesLike) -> None:
        """Adds the scores of generated images, `preds`, against their references, `target`."""
        scores = self.reward(preds, target).to(self.device)
        self.total += (scores.nan_to_num() * _ONE).round().long().sum()
        self.bad += scores.isnan().sum()
        self.count += len(scores)

    def compute(self) -> Tensor:
        """The mean so far, as a float32 scalar; NaN if any score was."""
        mean = (self.total // self.count.clamp_min(1)).float() / _ONE
        return mean.masked_fill((self.count == 0) | (self.bad > 0), torch.nan)

    def set_dtype(self, dst_type: str | torch.dtype) -> Self:
        """Changes nothing: the state is exact integers, which a floating type would lose."""
        return self

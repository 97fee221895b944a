"""Reinforcement learning on CIGE: a loss for any generator, and a loop for consistency models."""

from typing import TYPE_CHECKING

from cige_fast.base import lazy

if TYPE_CHECKING:
    from cige_fast.rl.combine import combine_losses
    from cige_fast.rl.crops import random_crops
    from cige_fast.rl.loss import reward_loss
else:
    __getattr__, __dir__ = lazy.exports(
        __name__, {"combine_losses": "combine", "random_crops": "crops", "reward_loss": "loss"}
    )

__all__ = ["combine_losses", "random_crops", "reward_loss"]

"""Reinforcement learning on CIGE: a loss for any generator, and a loop for consistency models."""

from typing import TYPE_CHECKING

from cige_fast.base import lazy

if TYPE_CHECKING:
    from cige_fast.rl.loss import reward_loss
else:
    __getattr__, __dir__ = lazy.exports(__name__, {"reward_loss": "loss"})

__all__ = ["reward_loss"]

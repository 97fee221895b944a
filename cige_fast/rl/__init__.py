"""Reinforcement learning on CIGE: a loss for any generator, and a loop for consistency models."""

from cige_fast.rl.loss import reward_loss

__all__ = ["reward_loss"]

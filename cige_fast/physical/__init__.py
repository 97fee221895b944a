"""Scorers of whether a generated person's body is plausible, trained on your own labels."""

from cige_fast.physical.scorer import Scorer
from cige_fast.physical.training import Recipe, train

__all__ = ["Recipe", "Scorer", "train"]

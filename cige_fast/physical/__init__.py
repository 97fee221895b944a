"""Scorers of whether a generated person's body is plausible, trained on your own labels."""

from typing import TYPE_CHECKING

from cige_fast.base import lazy

if TYPE_CHECKING:
    from cige_fast.physical.assessment import ChanceWarning
    from cige_fast.physical.recipe import Recipe
    from cige_fast.physical.scorer import Scorer
    from cige_fast.physical.training import train
else:
    __getattr__, __dir__ = lazy.exports(
        __name__,
        {
            "ChanceWarning": "assessment",
            "Recipe": "recipe",
            "Scorer": "scorer",
            "train": "training",
        },
    )

__all__ = ["ChanceWarning", "Recipe", "Scorer", "train"]

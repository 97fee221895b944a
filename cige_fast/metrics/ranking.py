"""Several models' scores on the same references: their means, and each one against the best."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cige_fast.report.statistics import Estimate, Interval, bootstrap

TEST_RESAMPLES = 10_000


@dataclass(frozen=True)
class Standing:
    """A model's mean, and its paired difference from the best model, which itself has none."""

    estimate: Estimate
    against_best: Estimate | None


def by_reference(scores: np.ndarray, groups: Sequence[Sequence[str]]) -> np.ndarray:
    """[models, references]: the mean of each model's samples of each reference or prompt.

    `scores` holds one model's after another's, with NaN for a sample that was left out, and
    `groups` names each model's samples' references. Only those that all models have are kept.
    """
    columns = {group: column for column, group in enumerate(dict.fromkeys(groups[0]))}
    cells = np.array(
        [model * len(columns) + columns[group] for model, own in enumerate(groups) for group in own]
    )
    scored = ~np.isnan(scores)
    size = len(groups) * len(columns)
    sums = np.bincount(cells[scored], scores[scored], size).reshape(len(groups), -1)
    counts = np.bincount(cells[scored], minlength=size).reshape(len(groups), -1)
    shared = counts.all(0)
    if not shared.any():
        raise ValueError("no reference is left that has a readable image from every model")
    return sums[:, shared] / counts[:, shared]


def difference(ours: np.ndarray, theirs: np.ndarray, bounds: Interval, seed: int) -> Estimate:
    """The paired test of two models' scores, which lie within `bounds`."""
    span = bounds[1] - bounds[0]
    # Two perfect images both have an infinite PSNR, and neither is ahead.
    gaps = np.subtract(ours, theirs, out=np.zeros(len(ours)), where=ours != theirs)
    return bootstrap(gaps, (-span, span), TEST_RESAMPLES, seed)


def standings(scores: np.ndarray, bounds: Interval, seed: int) -> list[Standing]:
    """For each row of [models, references] scores, of which higher is better."""
    best = int(scores.mean(1).argmax())
    return [
        Standing(
            estimate=bootstrap(own, bounds, seed=seed),
            against_best=None if model == best else difference(own, scores[best], bounds, seed),
        )
        for model, own in enumerate(scores)
    ]

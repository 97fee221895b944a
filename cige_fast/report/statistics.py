"""Confidence intervals and tests for means of scores."""

from typing import NamedTuple

import numpy as np

from cige_fast.base.extras import require

LEVEL = 0.95


class Estimate(NamedTuple):
    mean: float
    interval: tuple[float, float]
    p_value: float  # two-sided, against a mean of 0


def bootstrap(
    values: np.ndarray, bounds: tuple[float, float], resamples: int, seed: int = 0
) -> Estimate:
    """The mean of values that lie within `bounds`, by the studentised bootstrap."""
    values = np.asarray(values, np.float64)
    count, mean = len(values), float(values.mean())
    if values.min() == values.max():
        # Nothing to resample. Up to this share of other values could have gone unseen.
        unseen = 1 - (1 - LEVEL) ** (1 / count)
        low, high = (mean + unseen * (bound - mean) for bound in bounds)
        return Estimate(mean, (low, high), 0.5 ** (count - 1) if mean else 1.0)
    rng, centred, pivots = np.random.default_rng(seed), values - mean, []
    rows = max(1, 2**18 // count)
    for start in range(0, resamples, rows):
        drawn = centred[rng.integers(count, size=(min(rows, resamples - start), count))]
        pivots.append(drawn.mean(1) / np.maximum(drawn.std(1), 1e-100))
    pivot, spread = np.concatenate(pivots), values.std()
    low, high = np.clip(
        mean - spread * np.quantile(pivot, [(1 + LEVEL) / 2, (1 - LEVEL) / 2]), *bounds
    )
    p_value = (1 + np.count_nonzero(np.abs(pivot) >= abs(mean) / spread)) / (1 + resamples)
    return Estimate(mean, (float(low), float(high)), float(p_value))


def t_interval(values: np.ndarray) -> tuple[float, float] | None:
    """Student's interval for the mean of a few values, such as one for each seed."""
    if len(values) < 2:
        return None
    quantile = require("scipy.special", "metrics").stdtrit(len(values) - 1, (1 + LEVEL) / 2)
    margin = quantile * values.std(ddof=1) / len(values) ** 0.5
    return float(values.mean() - margin), float(values.mean() + margin)

"""Confidence intervals and tests for means of scores."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from cige_fast.base.extras import require

LEVEL = 0.95
SIGNIFICANCE = 0.05  # 1 - LEVEL, without its rounding
RESAMPLES = 2000
Interval = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)
_DRAWS = 2**16  # at once
_NO_SPREAD = 1e9  # a pivot beyond this is of a resample that drew one value throughout


@dataclass(frozen=True)
class Estimate:
    """A mean, with its interval and its two-sided p-value against a mean of 0.

    The interval excludes 0 exactly when the p-value is below `SIGNIFICANCE`. Both are None for a
    single value or group, and the interval also where the values do not bound it.
    """

    mean: float
    interval: Interval | None
    p_value: float | None


def bootstrap(
    values: np.ndarray,
    bounds: Interval,
    resamples: int = RESAMPLES,
    seed: int = 0,
    groups: Sequence[Hashable] | None = None,
) -> Estimate:
    """The mean of values that lie within `bounds`, by the symmetric studentised bootstrap.

    Values of one of `groups`, such as the samples of one prompt, are resampled together.
    """
    values = np.asarray(values, np.float64)
    with np.errstate(invalid="ignore"):
        mean = float(values.mean())
    members = np.arange(len(values)) if groups is None else _numbered(groups)
    sizes = np.bincount(members).astype(np.float64)
    if len(sizes) < 2 or not math.isfinite(mean):
        return Estimate(mean, None, None)
    residuals = np.bincount(members, values - mean)
    if np.ptp(residuals / sizes) <= 1e-12 * abs(mean):
        return _without_spread(mean, len(sizes), bounds)

    error = float(np.linalg.norm(residuals)) / len(values)
    pivots = np.sort(_pivots(residuals, sizes, resamples, seed))
    # The test and the interval both compare a mean, in standard errors, with these same pivots.
    as_extreme = np.count_nonzero(pivots * error >= abs(mean))
    p_value = (1 + as_extreme) / (1 + resamples)
    rejecting = np.count_nonzero(np.arange(1, resamples + 1) / (1 + resamples) < SIGNIFICANCE)
    margin = float(pivots[-rejecting] * error) if rejecting else math.inf
    return Estimate(mean, _within(mean - margin, mean + margin, bounds), float(p_value))


def _numbered(groups: Sequence[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(group, len(numbers)) for group in groups])


def _pivots(residuals: np.ndarray, sizes: np.ndarray, resamples: int, seed: int) -> np.ndarray:
    """How far each resample's mean lies from that of all values, in its own standard errors."""
    rng = np.random.default_rng(seed)
    pivots = np.empty(resamples)
    count = len(sizes)
    are_equal = np.ptp(sizes) == 0
    rows = max(1, _DRAWS // count)
    for start in range(0, resamples, rows):
        drawn = rng.integers(count, size=(min(rows, resamples - start), count))
        sums = residuals[drawn]
        total = sums.sum(1, keepdims=True)
        if are_equal:
            sums -= total / count
        else:
            drawn_sizes = sizes[drawn]
            sums -= drawn_sizes * (total / drawn_sizes.sum(1, keepdims=True))
        spread = np.sqrt(np.einsum("ij,ij->i", sums, sums))
        pivots[start : start + rows] = np.abs(total[:, 0]) / np.maximum(spread, 1e-100)
    pivots[pivots > _NO_SPREAD] = math.inf
    return pivots


def _without_spread(mean: float, count: int, bounds: Interval) -> Estimate:
    """Nothing can be resampled, so this asks what share of other values could have gone unseen."""
    low, high = bounds
    unseen = 1 - SIGNIFICANCE ** (1 / count)
    interval = _within(mean + unseen * (low - mean), mean + unseen * (high - mean), bounds)
    if mean == 0:
        return Estimate(mean, interval, 1.0)
    if interval is None:
        return Estimate(mean, None, None)
    share_to_reach_zero = min(1.0, mean / (mean - (low if mean > 0 else high)))
    return Estimate(mean, interval, (1 - share_to_reach_zero) ** count)


def _within(low: float, high: float, bounds: Interval) -> Interval | None:
    low = max(low, bounds[0])
    high = min(high, bounds[1])
    return (low, high) if math.isfinite(high - low) else None


def p_value_text(p_value: float) -> str:
    """Two digits, or as many more as show on which side of `SIGNIFICANCE` it lies."""
    texts = (f"{p_value:.{digits}g}" for digits in range(2, 17))
    return next((text for text in texts if float(text) != SIGNIFICANCE), str(p_value))


def t_interval(values: np.ndarray) -> Interval | None:
    """Student's interval for the mean of a few values, such as one for each seed."""
    if len(values) < 2:
        return None
    quantile = require("scipy.special", "metrics").stdtrit(len(values) - 1, (1 + LEVEL) / 2)
    margin = quantile * values.std(ddof=1) / len(values) ** 0.5
    return float(values.mean() - margin), float(values.mean() + margin)

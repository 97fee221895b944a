"""How well scores agree with labels, and whether that could be chance."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cige_fast.base.extras import require
from cige_fast.report.statistics import LEVEL

NAMES = "implausible", "plausible"
THRESHOLD = 50  # a higher score predicts plausible
CHANCE = 0.5  # the AUC of scores that are unrelated to the labels
_CANDIDATES = np.linspace(0, 1, 10_001)


class ChanceWarning(UserWarning):
    """A scorer has not been shown to do better than chance."""


def assess(labels: ArrayLike, scores: ArrayLike, groups: ArrayLike | None = None) -> dict[str, Any]:
    """The figures of scores from 0 to 100, beside those of always predicting the commoner label.

    Images of one group are not independent evidence, and the intervals allow for that. They are
    for new groups; by default each image is a group of its own.
    """
    truth = np.asarray(labels)
    values = np.asarray(scores)
    clusters = np.arange(len(truth)) if groups is None else np.asarray(groups)
    predicted = (values > THRESHOLD).astype(int)
    majority = np.full_like(truth, truth.mean() >= 0.5)
    return {
        "count": len(truth),
        "groups": len(np.unique(clusters)),
        **_figures(truth, predicted, values),
        "accuracy_interval": _accuracy_interval(truth == predicted, clusters),
        "auc_interval": auc_interval(truth == 1, values, clusters),
        "majority_baseline": _figures(truth, majority, majority),
    }


def doubt(figures: Mapping[str, Any]) -> str | None:
    """Why a scorer with these figures from `assess` may know nothing; None if it beats chance."""
    interval = figures.get("auc_interval")
    if interval is None:  # release 0.2.0 stored neither an interval nor the groups
        wrong, right = (figures["classes"][name]["count"] for name in NAMES)
        interval = _interval(figures["auc"], _auc_variance(wrong, right), 1, figures["count"])
    low, high = interval
    if low > CHANCE:
        return None
    return (
        f"may know nothing: its AUC on {figures['count']} held-out images is {figures['auc']:.2f}, "
        f"and the {LEVEL:.0%} interval, {low:.2f} to {high:.2f}, does not lie above chance "
        f"({CHANCE}). Label more images, in more groups"
    )


def _figures(truth: np.ndarray, predicted: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
    metrics = require("sklearn.metrics", "physical")
    precision, recall, f1, count = metrics.precision_recall_fscore_support(
        truth, predicted, labels=[0, 1], zero_division=0
    )
    classes = {
        name: {
            "precision": float(precision[label]),
            "recall": float(recall[label]),
            "f1": float(f1[label]),
            "count": int(count[label]),
        }
        for label, name in enumerate(NAMES)
    }
    return {
        "accuracy": float((truth == predicted).mean()),
        "auc": float(metrics.roc_auc_score(truth, scores)),
        "classes": classes,
    }


def _accuracy_interval(is_right: np.ndarray, groups: np.ndarray) -> list[float]:
    """Wilson's interval, widened for the groups."""
    accuracy = is_right.mean()
    effect = _design_effect(is_right - accuracy, np.ones(len(is_right)), groups)
    return _interval(
        accuracy, lambda true: true * (1 - true) / len(is_right), effect, len(np.unique(groups))
    )


def auc_interval(is_plausible: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> list[float]:
    """The AUC's score interval, which unlike the bootstrap's keeps a width where the AUC is 1."""
    rank = require("scipy.stats", "physical").rankdata
    right = int(is_plausible.sum())
    wrong = len(is_plausible) - right
    # For each image, the share of the other class that it is ranked correctly against.
    below = rank(scores)
    for own in is_plausible, ~is_plausible:
        below[own] -= rank(scores[own])
    shares = np.where(is_plausible, below / wrong, 1 - below / right)
    auc = shares[is_plausible].mean()
    weights = np.where(is_plausible, 1 / right, 1 / wrong)
    signs = np.where(is_plausible, 1, -1)
    effect = _design_effect(weights * (shares - auc), weights * signs, groups)
    return _interval(auc, _auc_variance(wrong, right), effect, len(np.unique(groups)))


def _auc_variance(wrong: int, right: int) -> Callable[[np.ndarray], np.ndarray]:
    """Hanley and McNeil's, with the mean size of the classes. At 0.5 it is Mann and Whitney's."""

    def variance(true: np.ndarray) -> np.ndarray:
        shared = (1 - true) / (2 - true) + true / (1 + true)
        return true * (1 - true) * (1 + ((wrong + right) / 2 - 1) * shared) / (wrong * right)

    return variance


def _design_effect(influences: np.ndarray, at_worst: np.ndarray, groups: np.ndarray) -> float:
    """By how much the groups multiply the variance of a sum of the images' `influences`.

    A perfect figure has no influences to go by. Then `at_worst` stands for them: those that
    there would be if all the images of a group were scored alike.
    """
    if not influences.any():
        influences = at_worst
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], influences)
    between = np.square(sums).sum() * len(sums) / max(1, len(sums) - 1)
    within = np.square(influences).sum() * len(influences) / (len(influences) - 1)
    return max(1.0, between / within)


def _interval(
    found: float, variance: Callable[[np.ndarray], np.ndarray], effect: float, group_count: int
) -> list[float]:
    """The true values that lie within Student's bound of `found`, each by its own variance."""
    if group_count < 2:
        return [0.0, 1.0]
    quantile = require("scipy.special", "physical").stdtrit(group_count - 1, (1 + LEVEL) / 2)
    true = np.append(_CANDIDATES, found)
    possible = true[np.square(found - true) <= quantile**2 * effect * variance(true)]
    return [float(possible.min()), float(possible.max())]

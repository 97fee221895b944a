"""How well a similarity agrees with people's judgements of which images are alike."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from cige_fast.base.extras import require
from cige_fast.data.batches import in_runs, one_pass
from cige_fast.report.statistics import LEVEL
from cige_fast.reward import Reward
from cige_fast.studies.common import Results, Table, chosen_scores
from cige_fast.studies.judgements import Form, JudgedSet

# Takes a set's images and [P, 2] places among them, the generated image's and the reference's.
# Gives [P] values, of which a higher one means more alike.
Similarity = Callable[[Sequence[Path], np.ndarray], np.ndarray]

LEAST_CLUSTERS = 5  # for an interval
MOST_GROUPS = 400  # with more clusters than this, the jackknife leaves out several at a time


def _spearman(scores: np.ndarray, ratings: np.ndarray) -> float:
    if not len(ratings) or (ratings == ratings[0]).all():
        return math.nan
    if (scores == scores[0]).all():
        return 0.0
    return float(require("scipy.stats", "metrics").spearmanr(scores[:, 0], ratings).statistic)


def _with_majority(scores: np.ndarray, shares: np.ndarray) -> float:
    """The share of choices that are the majority's. A tie on either side counts half."""
    if not len(shares):
        return math.nan
    ours = (scores[:, 0] > scores[:, 1]).astype(int) - (scores[:, 0] < scores[:, 1])
    return float((1 + ours * np.sign(shares - 0.5)).mean() / 2)


def _auc(scores: np.ndarray, same: np.ndarray) -> float:
    """The chance that a pair of one subject scores above a pair of two. A tie counts half."""
    if same.all() or not same.any():
        return math.nan
    alike = scores[same, 0]
    unlike = np.sort(scores[~same, 0])
    below = np.searchsorted(unlike, alike, "left")
    below_or_tied = np.searchsorted(unlike, alike, "right")
    return float((below + below_or_tied).mean() / (2 * len(unlike)))


class _Statistic(NamedTuple):
    name: str
    of: Callable[[np.ndarray, np.ndarray], float]  # NaN where the judgements cannot give it
    least: float  # the greatest is always 1


_STATISTICS: dict[Form, _Statistic] = {
    "pairs": _Statistic("Spearman", _spearman, least=-1),
    "triplets": _Statistic("share with the majority", _with_majority, least=0),
    "labels": _Statistic("AUC", _auc, least=0),
}


def cige_similarity(reward: Reward) -> Similarity:
    """A reward's score as a `Similarity`, which encodes each image once unless size is native."""

    def of_tokens(images: Sequence[Path], pairs: np.ndarray) -> np.ndarray:
        tokens = torch.cat(one_pass(images, {"tokens": reward.tokenize}, "encoding")["tokens"])
        return chosen_scores(reward, tokens, tokens, pairs)

    def of_images(images: Sequence[Path], pairs: np.ndarray) -> np.ndarray:
        scores: list[float] = []
        for run in tqdm(in_runs(pairs.tolist()), unit="batch", disable=None):
            generated = [images[first] for first, _ in run]
            references = [images[second] for _, second in run]
            scores += reward(generated, references).tolist()
        return np.array(scores)

    return of_images if reward.size == "native" else of_tokens


def measure(sets: Sequence[JudgedSet], similarity: Similarity) -> Results:
    """Each set's agreement with its interval, and their mean. An interval may be None."""
    found = {judged.name: _agreement(judged, similarity) for judged in sets}
    mean = fmean(one["agreement"] for one in found.values())
    interval = None
    if all(one["interval"] for one in found.values()):
        # The sets are independent, so their margins add in quadrature.
        margins = np.array(
            [np.subtract(one["interval"], one["agreement"]) for one in found.values()]
        )
        below, above = np.linalg.norm(margins, axis=0) / len(found)
        interval = [mean - float(below), mean + float(above)]
    return {"sets": found, "mean": {"agreement": mean, "interval": interval}}


def _agreement(judged: JudgedSet, similarity: Similarity) -> Results:
    distinct, places = np.unique(judged.pairs.reshape(-1, 2), axis=0, return_inverse=True)
    values = np.asarray(similarity(judged.images, distinct), np.float64)
    if np.isnan(values).any():
        generated, reference = distinct[np.isnan(values).argmax()]
        raise ValueError(
            f"the score of {judged.images[generated]} against {judged.images[reference]} is NaN"
        )
    scores = values[places.reshape(judged.pairs.shape[:2])]
    statistic = _STATISTICS[judged.form]
    agreement = statistic.of(scores, judged.human)
    if math.isnan(agreement):
        raise ValueError(f"the set {judged.name} has too few judgements to give an agreement")
    return {
        "statistic": statistic.name,
        "images": len(judged.images),
        "judgements": len(judged.human),
        "clusters": int(judged.clusters.max()) + 1,
        "agreement": agreement,
        "interval": _interval(judged, scores, agreement),
    }


def _interval(judged: JudgedSet, scores: np.ndarray, agreement: float) -> list[float] | None:
    """By the jackknife: each cluster is left out in turn, with every judgement that touches it.

    Returns None if the clusters are too few, or if leaving them out shows no spread.
    """
    statistic = _STATISTICS[judged.form]
    groups = min(int(judged.clusters.max()) + 1, MOST_GROUPS)
    if groups < LEAST_CLUSTERS:
        return None
    touched = judged.clusters[judged.pairs] % groups
    without = np.empty(groups)
    for group in range(groups):
        kept = (touched != group).all(axis=(1, 2))
        without[group] = statistic.of(scores[kept], judged.human[kept])
    error = math.sqrt((groups - 1) * without.var())
    if math.isnan(error) or error < 1e-12:
        return None
    quantile = require("scipy.special", "metrics").stdtrit(groups - 1, (1 + LEVEL) / 2)
    # On Fisher's scale the interval stays within the statistic's range.
    radius = (1 - statistic.least) / 2
    middle = 1 - radius
    scaled = float(np.clip((agreement - middle) / radius, -1 + 1e-12, 1 - 1e-12))
    margin = quantile * error / radius / (1 - scaled**2)
    return [middle + radius * math.tanh(math.atanh(scaled) + side * margin) for side in (-1, 1)]


def table(results: Results) -> Table:
    """What `measure` found, with a row for each set and one for their mean."""

    def figures(one: Results) -> list[str]:
        interval = "{:.3f} to {:.3f}".format(*one["interval"]) if one["interval"] else "none"
        return [f"{one['agreement']:.3f}", interval]

    rows = [
        [name, one["images"], one["judgements"], one["statistic"], *figures(one)]
        for name, one in results["sets"].items()
    ]
    rows.append(["mean", None, None, None, *figures(results["mean"])])
    header = ["set", "images", "judgements", "statistic", "agreement", f"{LEVEL:.0%} interval"]
    if results["mean"]["interval"]:
        return Table(header, rows)
    why_none = (
        f"An interval needs {LEAST_CLUSTERS} or more references or subjects, "
        "and an agreement that varies among them."
    )
    return Table(header, rows, [why_none])

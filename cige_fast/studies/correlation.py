"""How CIGE and the Fréchet distance move together over a model's checkpoints."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import NormalDist, fmean
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from cige_fast.base.extras import require
from cige_fast.data.batches import one_pass
from cige_fast.data.sources import Item, Pair
from cige_fast.metrics import Statistics
from cige_fast.metrics.backbones import Backbone, Outputs
from cige_fast.report import figures
from cige_fast.report.statistics import LEVEL
from cige_fast.reward import Reward
from cige_fast.rl.evaluation import Evaluation
from cige_fast.rl.model import Denoiser
from cige_fast.studies.common import Results, Table, pair_scores, reference_places

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEAST = 4  # checkpoints, for an interval
FREE = "free_cige"


class Point(NamedTuple):
    """One checkpoint's metrics."""

    cige: float
    distance: float
    free_cige: float | None = None  # of a model's free samples, against photos of their class


class _Test(NamedTuple):
    """One kind of score, and how it correlates with the distance."""

    column: str  # its name in each checkpoint's row
    of: str  # the words that follow "CIGE" in its label
    found: Results


def check_folders(folders: Sequence[str]) -> None:
    """Fails unless these are enough checkpoints, with none given twice."""
    distinct = {Path(folder).resolve() for folder in folders}
    if len(folders) < LEAST or len(distinct) < len(folders):
        raise ValueError(f"a correlation needs {LEAST} or more checkpoints, each given once")


def of_models(
    folders: Sequence[str], evaluation: Evaluation, device: torch.device
) -> dict[str, Point]:
    """CIGE of denoised held-out photos, and the CIGE and the distance of one-step samples."""
    points = {}
    for folder in tqdm(folders, unit="checkpoint", disable=None):
        result = evaluation(Denoiser.load(folder).to(device))
        points[folder] = Point(
            cige=fmean(result["cige"]), distance=result["distance"], free_cige=result["free_cige"]
        )
    return points


def of_samples(
    checkpoints: Mapping[str, Sequence[Pair]], reward: Reward, backbone: Backbone
) -> dict[str, Point]:
    """Each checkpoint's samples against their references, which are encoded once for all."""

    def encode(images: Sequence[Item], about: str) -> tuple[torch.Tensor, Statistics]:
        found = one_pass(images, {"tokens": reward.tokenize, "outputs": backbone}, about)
        features = Outputs.join(found["outputs"]).features
        return torch.cat(found["tokens"]), Statistics.of(features, name=about)

    places = reference_places([pair for pairs in checkpoints.values() for pair in pairs])
    references, real = encode(list(places), "reference")
    points = {}
    for name, pairs in checkpoints.items():
        generated, statistics = encode([pair.generated for pair in pairs], name)
        scores = pair_scores(reward, pairs, generated, references, places)
        points[name] = Point(cige=float(scores.mean()), distance=statistics.distance(real))
    return points


def measure(points: Mapping[str, Point], distance_name: str) -> Results:
    """How CIGE correlates with the distance. For models, "free_samples" has that of `free_cige`."""
    # Folders of samples have no such score, and untrained models may all have 0.
    has_free = len({point.free_cige for point in points.values()}) > 1
    checkpoints = {}
    for name, point in points.items():
        free = {FREE: point.free_cige} if has_free else {}
        checkpoints[name] = {"cige": point.cige, **free, distance_name: point.distance}
    distances = [point.distance for point in points.values()]
    results = _correlations([point.cige for point in points.values()], distances)
    if has_free:
        free_scores = [point.free_cige or 0.0 for point in points.values()]
        results["free_samples"] = _correlations(free_scores, distances)
    return results | {"distance_name": distance_name, "checkpoints": checkpoints}


def _correlations(scores: Sequence[float], distances: Sequence[float]) -> Results:
    """Pearson's and Spearman's coefficients over the checkpoints, each with Fisher's interval."""
    stats = require("scipy.stats", "metrics")
    if np.ptp(scores) == 0 or np.ptp(distances) == 0:
        raise ValueError("a metric is the same for every checkpoint, so it has no correlation")
    pearson = float(stats.pearsonr(scores, distances).statistic)
    spearman = float(stats.spearmanr(scores, distances).statistic)
    variance = 1 / (len(scores) - 3)
    return {
        "pearson": _with_interval(pearson, variance),
        # Bonett and Wright's variance.
        "spearman": _with_interval(spearman, variance * (1 + spearman**2 / 2)),
    }


def _with_interval(coefficient: float, variance: float) -> Results:
    """`variance` is that of the coefficient on Fisher's scale."""
    centre = math.atanh(np.clip(coefficient, -1 + 1e-15, 1 - 1e-15))
    margin = NormalDist().inv_cdf((1 + LEVEL) / 2) * math.sqrt(variance)
    interval = [math.tanh(centre - margin), math.tanh(centre + margin)]
    return {"value": coefficient, "interval": interval}


def _coefficients(results: Results) -> list[str]:
    lines = []
    for name in "pearson", "spearman":
        low, high = results[name]["interval"]
        lines.append(f"{name.title()} {results[name]['value']:+.2f} ({low:+.2f} to {high:+.2f})")
    return lines


def _tests(results: Results) -> list[_Test]:
    if "free_samples" not in results:
        return [_Test("cige", "", results)]
    return [
        _Test("cige", " of denoised photos", results),
        _Test(FREE, " of free samples against their class", results["free_samples"]),
    ]


def table(results: Results) -> Table:
    """What `measure` found, with a row for each checkpoint, and then the coefficients."""
    tests = _tests(results)
    header = ["checkpoint", *(test.column for test in tests), results["distance_name"]]
    rows = [[name, *point.values()] for name, point in results["checkpoints"].items()]
    notes = [f"{line}, for CIGE{test.of}" for test in tests for line in _coefficients(test.found)]
    reading = f"{LEVEL:.0%} intervals. A lower distance is better, so agreement is negative."
    return Table(header, rows, [*notes, reading])


def draw(results: Results) -> "Figure":
    """The checkpoints, numbered from 1, with CIGE across and the distance up."""
    distance_name = results["distance_name"]
    tests = _tests(results)
    figure, [panels] = figures.panels(1, len(tests), "metrics", 4.5)
    for axes, test in zip(panels, tests, strict=True):
        for number, point in enumerate(results["checkpoints"].values(), 1):
            place = point[test.column], point[distance_name]
            axes.scatter(*place, color="tab:blue")
            axes.annotate(number, place, xytext=(4, 2), textcoords="offset points", size=8)
        axes.set(xlabel=f"CIGE{test.of}", ylabel=distance_name.replace("_", " "))
        axes.set_title("\n".join(_coefficients(test.found)), size=10)
    return figure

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


class Point(NamedTuple):
    """One checkpoint's two metrics."""

    cige: float
    distance: float


def check_folders(folders: Sequence[str]) -> None:
    """Fails unless these are enough checkpoints, with none given twice."""
    distinct = {Path(folder).resolve() for folder in folders}
    if len(folders) < LEAST or len(distinct) < len(folders):
        raise ValueError(f"a correlation needs {LEAST} or more checkpoints, each given once")


def of_models(
    folders: Sequence[str], evaluation: Evaluation, device: torch.device
) -> dict[str, Point]:
    """CIGE of denoised held-out photos, and the distance of one-step samples from the real set."""
    [reward] = evaluation.rewards
    points = {}
    for folder in tqdm(folders, unit="checkpoint", disable=None):
        result = evaluation(Denoiser.load(folder).to(device))
        points[folder] = Point(cige=fmean(result[f"cige_{reward.tf}"]), distance=result["distance"])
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
    """Pearson's and Spearman's coefficients over the checkpoints, each with Fisher's interval."""
    stats = require("scipy.stats", "metrics")
    cige = [point.cige for point in points.values()]
    distance = [point.distance for point in points.values()]
    if np.ptp(cige) == 0 or np.ptp(distance) == 0:
        raise ValueError("a metric is the same for every checkpoint, so it has no correlation")
    pearson = float(stats.pearsonr(cige, distance).statistic)
    spearman = float(stats.spearmanr(cige, distance).statistic)
    variance = 1 / (len(points) - 3)
    return {
        "pearson": _with_interval(pearson, variance),
        # Bonett and Wright's variance.
        "spearman": _with_interval(spearman, variance * (1 + spearman**2 / 2)),
        "distance_name": distance_name,
        "checkpoints": {
            name: {"cige": point.cige, distance_name: point.distance}
            for name, point in points.items()
        },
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


def table(results: Results) -> Table:
    """What `measure` found, with a row for each checkpoint, and then the two coefficients."""
    header = ["checkpoint", "cige", results["distance_name"]]
    rows = [[name, *point.values()] for name, point in results["checkpoints"].items()]
    reading = f"{LEVEL:.0%} intervals. A lower distance is better, so agreement is negative."
    return Table(header, rows, [*_coefficients(results), reading])


def draw(results: Results) -> "Figure":
    """The checkpoints, numbered from 1, with CIGE across and the distance up."""
    distance_name = results["distance_name"]
    figure, [[axes]] = figures.panels(1, 1, "metrics", 4.5)
    for number, point in enumerate(results["checkpoints"].values(), 1):
        place = point["cige"], point[distance_name]
        axes.scatter(*place, color="tab:blue")
        axes.annotate(number, place, xytext=(4, 2), textcoords="offset points", size=8)
    axes.set(xlabel="CIGE", ylabel=distance_name.replace("_", " "))
    axes.set_title("\n".join(_coefficients(results)), size=10)
    return figure

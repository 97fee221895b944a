"""How CIGE and the Fréchet distance move together over a model's checkpoints."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from cige_fast.base.extras import require
from cige_fast.data.batches import one_pass
from cige_fast.data.sources import pair_images
from cige_fast.metrics import Statistics
from cige_fast.metrics.backbones import Backbone, Outputs
from cige_fast.report import figures
from cige_fast.report.statistics import LEVEL
from cige_fast.report.tables import markdown
from cige_fast.reward import Reward
from cige_fast.rl.data import Photos
from cige_fast.rl.evaluation import Evaluation
from cige_fast.rl.model import Denoiser
from cige_fast.studies.common import scores

LEAST = 4  # checkpoints, for an interval
Points = dict[str, tuple[float, float]]  # by checkpoint: CIGE, and the distance


def check_folders(folders: Sequence[str]) -> None:
    if len({Path(folder).resolve() for folder in folders}) < max(LEAST, len(folders)):
        raise ValueError(f"a correlation needs {LEAST} or more checkpoints, each given once")


def of_models(
    folders: Sequence[str], heldout: str, real: str | None, reward: Reward, backbone: Backbone,
    count: int, seed: int, device: torch.device,
) -> Points:  # fmt: skip
    """CIGE of denoised held-out photos, and the distance of one-step samples from the real set."""
    first, points = Denoiser.load(folders[0]), {}
    evaluation = Evaluation(
        first,
        Photos(heldout),
        Photos(real or heldout),
        [reward],
        backbone,
        count,
        seed,
        entropy=False,
    )
    for folder in tqdm(folders, unit="checkpoint", disable=None):
        result = evaluation(Denoiser.load(folder).to(device))
        points[folder] = fmean(result[f"cige_{reward.tf}"]), result["distance"]
    return points


def of_samples(
    folders: Sequence[str], reference: str, reward: Reward, backbone: Backbone
) -> Points:
    """Each folder's images are paired with the references by name."""
    pairings = [pair_images(folder, reference) for folder in folders]
    readers: dict[str, Any] = {"tokens": reward.tokenize, "outputs": backbone}
    names, points = list(pairings[0]), {}
    theirs = one_pass([pairings[0][name][1][0] for name in names], readers, "reference")
    real = Statistics.of(Outputs.join(theirs["outputs"]).features, name=reference)
    for folder, pairs in zip(folders, pairings, strict=True):
        ours = one_pass([pairs[name][0] for name in names], readers, folder)
        mean = scores(reward, torch.cat(ours["tokens"]), torch.cat(theirs["tokens"])).mean()
        points[folder] = (
            float(mean),
            Statistics.of(Outputs.join(ours["outputs"]).features).distance(real),
        )
    return points


def measure(points: Points, distance_name: str) -> dict[str, Any]:
    """Intervals are Fisher's, with Bonett and Wright's variance for Spearman's coefficient."""
    stats, (cige, distance) = require("scipy.stats", "metrics"), np.array(list(points.values())).T
    if not (np.ptp(cige) and np.ptp(distance)):
        raise ValueError("a metric is the same for every checkpoint, so it has no correlation")

    def entry(value: float, variance: float) -> dict[str, Any]:
        centre = math.atanh(np.clip(value, -1 + 1e-15, 1 - 1e-15))
        margin = NormalDist().inv_cdf((1 + LEVEL) / 2) * math.sqrt(variance / (len(points) - 3))
        return {
            "value": float(value),
            "interval": [math.tanh(centre + side * margin) for side in (-1, 1)],
        }

    ranked = stats.spearmanr(cige, distance).statistic
    return {
        "pearson": entry(stats.pearsonr(cige, distance).statistic, 1),
        "spearman": entry(ranked, 1 + ranked**2 / 2),
        "distance_name": distance_name,
        "checkpoints": {name: {"cige": x, distance_name: y} for name, (x, y) in points.items()},
    }


def _summary(results: Mapping[str, Any]) -> list[str]:
    return [
        "{} {:+.2f} ({:+.2f} to {:+.2f})".format(
            name.title(), results[name]["value"], *results[name]["interval"]
        )
        for name in ("pearson", "spearman")
    ]


def table(results: Mapping[str, Any]) -> str:
    rows = ([name, *point.values()] for name, point in results["checkpoints"].items())
    note = f"{LEVEL:.0%} intervals. A lower distance is better, so agreement is negative."
    return "\n".join(
        [
            markdown(["checkpoint", "cige", results["distance_name"]], rows),
            "",
            *_summary(results),
            note,
        ]
    )


def draw(results: Mapping[str, Any]) -> Any:
    figure, [[axes]] = figures.panels(1, 1, "metrics", 4.5)
    cige, distance = zip(
        *(point.values() for point in results["checkpoints"].values()), strict=True
    )
    axes.scatter(cige, distance)
    for number, point in enumerate(zip(cige, distance, strict=True), 1):
        axes.annotate(number, point, (4, 2), textcoords="offset points", size=8)
    axes.set(xlabel="CIGE", ylabel=results["distance_name"].replace("_", " "))
    axes.set_title("\n".join(_summary(results)), size=10)
    return figure

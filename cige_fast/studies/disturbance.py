"""Whether each metric gets worse at every level of the paper's six disturbances."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from cige_fast.data import damage
from cige_fast.data.sources import Item
from cige_fast.metrics import Statistics
from cige_fast.metrics.alignment import Captions, Clip, clip_scores
from cige_fast.metrics.backbones import Backbone, Outputs
from cige_fast.metrics.features import check_count
from cige_fast.report import figures
from cige_fast.report.tables import markdown
from cige_fast.reward import Reward
from cige_fast.studies.common import scores, set_metrics, squares

Disturb = Callable[[np.ndarray, float, int], np.ndarray]
DISTURBANCES: dict[str, tuple[Disturb, tuple[float, ...]]] = {
    "Gaussian noise": (damage.noise, (0.25, 0.5, 0.75)),
    "Gaussian blur": (lambda photos, sigma, _: damage.blur(photos, sigma), (1, 2, 4)),
    "black rectangles": (damage.rectangles, (0.25, 0.5, 0.75)),
    "swirl": (lambda photos, strength, _: damage.swirl(photos, strength), (1, 2, 4)),
    "salt and pepper": (damage.salt_and_pepper, (0.1, 0.2, 0.3)),
}
CONTAMINATION = 0.25, 0.5, 0.75


def measure(
    photos: Sequence[Item],
    others: Sequence[Item],
    reward: Reward,
    backbone: Backbone | None,
    text: tuple[Clip, Captions] | None,
    seed: int,
) -> dict[str, Any]:
    """Each disturbed set against the clean one. `others` contaminate it, and repeat if too few."""
    check_count(len(photos), "the set of photos", 4)
    if shared := {str(item) for item in photos} & {str(item) for item in others}:
        raise ValueError(f"{min(shared)} is in both sets, so it cannot contaminate")

    def observe(batch: np.ndarray) -> dict[str, torch.Tensor]:
        seen = {"tokens": reward.tokenize(batch)}
        seen |= backbone(list(batch))._asdict() if backbone else {}
        return seen | ({"embeddings": text[0](list(batch))} if text else {})

    rng, parts = np.random.default_rng(seed), defaultdict(list)
    for batch in squares(photos, "disturbing"):
        parts["clean", 0.0].append(clean := observe(batch))
        for name, (disturb, levels) in DISTURBANCES.items():
            same = int(rng.integers(2**62))  # so that a level adds to the one before
            for level in levels:
                seen = observe(disturb(batch, level, same))
                seen["cige"] = torch.from_numpy(scores(reward, seen.pop("tokens"), clean["tokens"]))
                parts[name, level].append(seen)
    drawn = [others[i] for i in rng.permutation(len(others))[: len(photos)]]
    parts["others", 0.0] = [observe(batch) for batch in squares(drawn, "the other set")]
    sets = {
        key: {name: torch.cat([part[name] for part in some]) for name in some[0]}
        for key, some in parts.items()
    }
    clean, strangers = sets["clean", 0.0], sets["others", 0.0]
    order = torch.from_numpy(rng.permutation(len(photos)))
    for level in 0.0, *CONTAMINATION:
        mixed, replaced = (
            {name: part.clone() for name, part in clean.items()},
            order[: round(level * len(photos))],
        )
        for name, part in mixed.items():
            part[replaced] = strangers[name][torch.arange(len(replaced)) % len(drawn)]
        mixed["cige"] = torch.from_numpy(scores(reward, mixed["tokens"], clean["tokens"]))
        sets["contamination", level] = mixed
    reference = Statistics.of(clean["features"]) if backbone else None

    def metrics(seen: Mapping[str, torch.Tensor]) -> dict[str, float]:
        found = {"cige": float(seen["cige"].mean())}
        if backbone and reference:
            found |= set_metrics(backbone, Outputs(seen["features"], seen["logits"]), reference)
        if text:
            found["clipscore"] = float(clip_scores(text[0], seen["embeddings"], text[1]).mean())
        return found

    start, results = metrics(sets["contamination", 0.0]), {}
    all_levels = {name: levels for name, (_, levels) in DISTURBANCES.items()}
    for name, levels in {**all_levels, "contamination": CONTAMINATION}.items():
        rows = [start, *(metrics(sets[name, level]) for level in levels)]
        values = {metric: [row[metric] for row in rows] for metric in start}
        worse = {
            metric: 1 if backbone and metric == backbone.distance_name else -1 for metric in start
        }
        results[name] = {
            "levels": [0, *levels],
            "values": values,
            "worse_at_every_level": {
                metric: bool((worse[metric] * np.diff(series) > 0).all())
                for metric, series in values.items()
            },
        }
    return {"count": len(photos), "disturbances": results}


def table(results: Mapping[str, Any]) -> str:
    def cell(one: Mapping[str, Any], metric: str) -> str:
        series = ", ".join(f"{round(value, 6):.4g}" for value in one["values"][metric])
        return series + " (not monotonic)" * (not one["worse_at_every_level"][metric])

    found = results["disturbances"]
    metrics = list(found["swirl"]["values"])
    rows = (
        [name, ", ".join(map(str, one["levels"])), *(cell(one, metric) for metric in metrics)]
        for name, one in found.items()
    )
    return markdown(["disturbance", "levels", *metrics], rows)


def draw(results: Mapping[str, Any]) -> Any:
    found = results["disturbances"]
    metrics = list(found["swirl"]["values"])
    figure, grid = figures.panels(len(metrics), len(found), "metrics", 2.2)
    for row, metric in zip(grid, metrics, strict=True):
        row[0].set_ylabel(metric.replace("_", " "))
        for axes, (name, one) in zip(row, found.items(), strict=True):
            colour = "C0" if one["worse_at_every_level"][metric] else "C3"
            axes.plot(one["levels"], one["values"][metric], "o-", color=colour)
            axes.set(xticks=one["levels"], title=name if metric == metrics[0] else "")
    figure.supxlabel("level; red where the metric does not get worse at every level")
    return figure

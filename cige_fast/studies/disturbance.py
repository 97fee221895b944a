"""Whether each metric gets worse at every level of the paper's six disturbances."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cige_fast.data.sources import Item
from cige_fast.metrics.alignment import Captions, Clip, clip_scores
from cige_fast.metrics.backbones import Backbone, Outputs
from cige_fast.metrics.features import check_count
from cige_fast.report import figures
from cige_fast.reward import Reward
from cige_fast.studies.common import DISTURBANCES, Results, SetMetrics, Table, disturbed, squares

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONTAMINATION = 0.25, 0.5, 0.75  # shares of the photos that other images replace
LEAST_PHOTOS = 4  # so that each of those shares replaces one more

# What the metrics need of some images, with a row for each image. The keys are "tokens" or
# "cige", "features" and "logits" with a backbone, and "embeddings" with captions.
_Seen = dict[str, Tensor]


class Text(NamedTuple):
    """What CLIPScore needs: the model, and each photo's captions."""

    clip: Clip
    captions: Captions


def measure(
    photos: Sequence[Item],
    others: Sequence[Item],
    reward: Reward,
    *,
    backbone: Backbone | None = None,
    text: Text | None = None,
    seed: int = 0,
) -> Results:
    """Each disturbed set against the clean one. `others` contaminate it, and repeat if too few."""
    check_count(len(photos), "the set of photos", LEAST_PHOTOS)
    if shared := set(map(str, photos)) & set(map(str, others)):
        raise ValueError(f"{min(shared)} is in both sets, so it cannot contaminate")

    def observe(batch: np.ndarray) -> _Seen:
        seen = {"tokens": reward.tokenize(batch)}
        if backbone:
            seen["features"], seen["logits"] = backbone(list(batch))
        if text:
            seen["embeddings"] = text.clip(list(batch))
        return seen

    def scored(seen: _Seen, reference: _Seen) -> _Seen:
        """With scores in place of the tokens, which take much more room."""
        kept = {name: rows for name, rows in seen.items() if name != "tokens"}
        return kept | {"cige": reward.score_tokens(seen["tokens"], reference["tokens"])}

    rng = np.random.default_rng(seed)
    clean_batches = []
    batches = defaultdict(list)
    for batch in squares(photos, "disturbing"):
        clean_batches.append(observe(batch))
        for name, disturbance in DISTURBANCES.items():
            for level, copies in zip(disturbance.levels, disturbed(batch, name, rng), strict=True):
                batches[name, level].append(scored(observe(copies), clean_batches[-1]))
    clean = _joined(clean_batches)
    sets = {key: _joined(parts) for key, parts in batches.items()}

    drawn = [others[place] for place in rng.permutation(len(others))[: len(photos)]]
    strangers = _joined([observe(batch) for batch in squares(drawn, "the other set")])
    order = torch.from_numpy(rng.permutation(len(photos)))
    for level in CONTAMINATION:
        replaced = order[: round(level * len(photos))]
        sets["contamination", level] = scored(_mixed(clean, strangers, replaced), clean)

    set_metrics = SetMetrics(backbone, _outputs(clean)) if backbone else None

    def metrics(seen: _Seen) -> dict[str, float]:
        found = {"cige": float(seen["cige"].double().mean())}
        if set_metrics:
            found |= set_metrics(_outputs(seen))
        if text:
            scores = clip_scores(text.clip, seen["embeddings"], text.captions)
            found["clipscore"] = float(scores.mean())
        return found

    undisturbed = metrics(scored(clean, clean))
    by_level: dict[str, dict[float, dict[str, float]]] = defaultdict(lambda: {0: undisturbed})
    for (name, level), seen in sets.items():
        by_level[name][level] = metrics(seen)
    distance_name = backbone.distance_name if backbone else None
    return {
        "count": len(photos),
        "disturbances": {name: _trend(found, distance_name) for name, found in by_level.items()},
    }


def _joined(parts: Sequence[_Seen]) -> _Seen:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _outputs(seen: _Seen) -> Outputs:
    return Outputs(features=seen["features"], logits=seen["logits"])


def _mixed(clean: _Seen, strangers: _Seen, replaced: Tensor) -> _Seen:
    """The clean set with strangers at the places `replaced`."""
    mixed = {name: rows.clone() for name, rows in clean.items()}
    for name, rows in strangers.items():
        mixed[name][replaced] = rows[torch.arange(len(replaced)) % len(rows)]
    return mixed


def _trend(by_level: dict[float, dict[str, float]], distance_name: str | None) -> Results:
    """Each metric's values by level. The distance gets worse by rising, and the rest by falling."""
    values = {metric: [found[metric] for found in by_level.values()] for metric in by_level[0]}
    worse = {}
    for metric, series in values.items():
        steps = np.diff(series)
        worse[metric] = bool((steps > 0 if metric == distance_name else steps < 0).all())
    return {"levels": list(by_level), "values": values, "worse_at_every_level": worse}


def _metric_names(results: Results) -> list[str]:
    return list(results["disturbances"]["contamination"]["values"])


def table(results: Results) -> Table:
    """What `measure` found, with a row for each disturbance and a column for each metric."""

    def cell(trend: Results, metric: str) -> str:
        # Rounding shows a set's distance to itself as 0.
        series = ", ".join(f"{round(value, 6):.4g}" for value in trend["values"][metric])
        return series if trend["worse_at_every_level"][metric] else f"{series} (not monotonic)"

    metrics = _metric_names(results)
    rows = []
    for name, trend in results["disturbances"].items():
        levels = ", ".join(map(str, trend["levels"]))
        rows.append([name, levels, *(cell(trend, metric) for metric in metrics)])
    return Table(["disturbance", "levels", *metrics], rows)


def draw(results: Results) -> "Figure":
    """A panel for each metric under each disturbance."""
    trends = results["disturbances"]
    metrics = _metric_names(results)
    figure, grid = figures.panels(len(metrics), len(trends), "metrics", 2.2)
    for axes, name in zip(grid[0], trends, strict=True):
        axes.set_title(name)
    for row, metric in zip(grid, metrics, strict=True):
        row[0].set_ylabel(metric.replace("_", " "))
        for axes, trend in zip(row, trends.values(), strict=True):
            colour = "tab:blue" if trend["worse_at_every_level"][metric] else "tab:red"
            axes.plot(trend["levels"], trend["values"][metric], "o-", color=colour)
            axes.set_xticks(trend["levels"])
    figure.supxlabel("level; red where the metric does not get worse at every level")
    return figure

"""How far each metric, taken on a few images, strays from its value on all of them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cige_fast.base.scalars import as_integer
from cige_fast.data import damage
from cige_fast.data.sources import Item, Pair
from cige_fast.metrics.backbones import Backbone, Outputs
from cige_fast.metrics.features import check_count
from cige_fast.report import figures
from cige_fast.reward import Reward
from cige_fast.studies.common import (
    Encoded,
    Results,
    SetMetrics,
    Table,
    pair_scores,
    reference_places,
    squares,
    token_scores,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SIZES = 5, 10, 20, 30, 50, 70, 100, 150, 200, 500, 1000, 2000, 5000, 10_000
LARGEST_SHARE = 0.75  # of all the images, that a subset may hold
LEAST_IMAGES = 2 * SIZES[0]
BLUR = 2.0  # stands in for a generator
STEADY = 0.05  # a root mean square error of at most this share of the value


class Scored(NamedTuple):
    """Each generated image's CIGE and, with a backbone, its outputs and their judge."""

    scores: np.ndarray
    outputs: Outputs | None
    set_metrics: SetMetrics | None


def of_pairs(pairs: Sequence[Pair], reward: Reward, backbone: Backbone | None) -> Scored:
    """Generated images against their references."""
    check_count(len(pairs), "the generated set", LEAST_IMAGES)
    places = reference_places(pairs)
    ours = Encoded.read([pair.generated for pair in pairs], reward, backbone, "generated")
    theirs = Encoded.read(list(places), reward, backbone, "reference")
    scores = pair_scores(reward, pairs, ours.tokens, theirs.tokens, places)
    return _scored(scores, ours, theirs, backbone)


def of_blurred(photos: Sequence[Item], reward: Reward, backbone: Backbone | None) -> Scored:
    """Blurred copies against their photos."""
    check_count(len(photos), "the set of photos", LEAST_IMAGES)
    blurred = []
    clean = []
    for batch in squares(photos, "blurring"):
        blurred.append(Encoded.of(list(damage.blur(batch, BLUR)), reward, backbone))
        clean.append(Encoded.of(list(batch), reward, backbone))
    ours = Encoded.join(blurred)
    theirs = Encoded.join(clean)
    return _scored(token_scores(reward, ours.tokens, theirs.tokens), ours, theirs, backbone)


def _scored(
    scores: np.ndarray, ours: Encoded, theirs: Encoded, backbone: Backbone | None
) -> Scored:
    set_metrics = SetMetrics(backbone, theirs.outputs) if backbone and theirs.outputs else None
    return Scored(scores, ours.outputs, set_metrics)


def check_repeats(repeats: int) -> None:
    """Fails unless so many subsets of each size can be drawn and give a spread."""
    as_integer(repeats, "repeats", 2, 10**5)


def measure(scored: Scored, *, repeats: int = 100, seed: int = 0) -> Results:
    """Each metric on random subsets of the generated images, against all the references."""
    check_repeats(repeats)

    def metrics(chosen: np.ndarray) -> dict[str, float]:
        found = {"cige": float(scored.scores[chosen].mean())}
        if scored.set_metrics and scored.outputs:
            subset = Outputs(scored.outputs.features[chosen], scored.outputs.logits[chosen])
            found |= scored.set_metrics(subset, splits=1)
        return found

    count = len(scored.scores)
    sizes = [size for size in SIZES if size <= LARGEST_SHARE * count]
    rng = np.random.default_rng(seed)
    trials = [[metrics(rng.permutation(count)[:size]) for _ in range(repeats)] for size in sizes]
    results = {}
    for name, value in metrics(np.arange(count)).items():
        values = np.array([[trial[name] for trial in of_one_size] for of_one_size in trials])
        bias = values.mean(1) - value
        # Subsets of one set overlap, and so differ less than independent sets would.
        spread = values.std(1, ddof=1) / np.sqrt(1 - np.array(sizes) / count)
        is_steady = np.hypot(bias, spread) <= STEADY * abs(value)
        steady_sizes = [size for place, size in enumerate(sizes) if is_steady[place:].all()]
        results[name] = {
            "value": value,
            "bias": bias.tolist(),
            "spread": spread.tolist(),
            "steady_from": min(steady_sizes, default=None),
        }
    return {"count": count, "sizes": sizes, "repeats": repeats, "metrics": results}


def table(results: Results) -> Table:
    """What `measure` found, with a row for each size and a column for each metric."""
    metrics = results["metrics"].values()
    rows = []
    for place, size in enumerate(results["sizes"]):
        cells = (f"{one['bias'][place]:+.3g} ± {one['spread'][place]:.3g}" for one in metrics)
        rows.append([size, *cells])
    rows.append([f"value on all {results['count']}", *(one["value"] for one in metrics)])
    never = f"over {results['sizes'][-1]}"
    rows.append([f"within {STEADY:.0%} from", *(one["steady_from"] or never for one in metrics)])
    header = ["images", *(f"{name}: bias ± spread" for name in results["metrics"])]
    return Table(header, rows)


def draw(results: Results) -> "Figure":
    """A panel for each metric against the number of images. The steady band is grey."""
    figure, [row] = figures.panels(1, len(results["metrics"]), "metrics", 3.4)
    for axes, (name, one) in zip(row, results["metrics"].items(), strict=True):
        value = one["value"]
        axes.axhspan(value * (1 - STEADY), value * (1 + STEADY), color="0.9")
        axes.errorbar(results["sizes"], np.add(one["bias"], value), one["spread"], fmt="o-")
        axes.set(xscale="log", xlabel="images", title=name.replace("_", " "))
    return figure

"""How far each metric, taken on a few images, strays from its value on all of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from cige_fast.base.checks import as_integer
from cige_fast.data import damage
from cige_fast.data.batches import one_pass
from cige_fast.data.sources import Item
from cige_fast.metrics import Statistics
from cige_fast.metrics.backbones import Backbone, Outputs
from cige_fast.metrics.features import check_count
from cige_fast.report import figures
from cige_fast.report.tables import markdown
from cige_fast.reward import Reward
from cige_fast.studies.common import scores, set_metrics, squares

SIZES = 5, 10, 20, 30, 50, 70, 100, 150, 200, 500, 1000, 2000, 5000, 10_000
BLUR = 2.0  # stands in for a generator
STEADY = 0.05  # a root mean square error of at most this share of the value


def measure(
    references: Sequence[Item],
    generated: Sequence[Item] | None,
    reward: Reward,
    backbone: Backbone | None,
    repeats: int,
    seed: int,
) -> dict[str, Any]:
    """Subsets are of the generated images; a distance is always to all the references."""
    count = len(references)
    check_count(count, "the set", 2 * SIZES[0])
    as_integer(repeats, "repeats", 2, 10**5)
    readers: dict[str, Any] = {"tokens": reward.tokenize} | (
        {"outputs": backbone} if backbone else {}
    )
    if generated is None:
        ours, theirs = ({name: list[Any]() for name in readers} for _ in range(2))
        for batch in squares(references, "blurring"):
            for side, images in (ours, damage.blur(batch, BLUR)), (theirs, batch):
                for name, reader in readers.items():
                    side[name].append(reader(list(images)))
    else:
        ours, theirs = (
            one_pass(generated, readers, "generated"),
            one_pass(references, readers, "reference"),
        )
    each = scores(reward, torch.cat(ours["tokens"]), torch.cat(theirs["tokens"]))
    if backbone:
        outputs = Outputs.join(ours["outputs"])
        reference = Statistics.of(Outputs.join(theirs["outputs"]).features)

    def metrics(chosen: np.ndarray) -> dict[str, float]:
        found = {"cige": float(each[chosen].mean())}
        if backbone:
            found |= set_metrics(
                backbone, Outputs(*(part[chosen] for part in outputs)), reference, 1
            )
        return found

    rng, whole = np.random.default_rng(seed), metrics(np.arange(count))
    sizes = [size for size in SIZES if size <= 0.75 * count]
    trials = [[metrics(rng.permutation(count)[:size]) for _ in range(repeats)] for size in sizes]
    results = {}
    for name, value in whole.items():
        values = np.array([[trial[name] for trial in some] for some in trials])
        # Subsets of one set overlap, and so differ less than independent sets would.
        spread = values.std(1, ddof=1) / np.sqrt(1 - np.array(sizes) / count)
        bias = values.mean(1) - value
        steady = np.hypot(bias, spread) <= STEADY * abs(value)
        results[name] = {
            "value": value,
            "bias": bias.tolist(),
            "spread": spread.tolist(),
            "steady_from": next((size for i, size in enumerate(sizes) if steady[i:].all()), None),
        }
    return {"count": count, "sizes": sizes, "repeats": repeats, "metrics": results}


def table(results: Mapping[str, Any]) -> str:
    metrics = results["metrics"].values()
    rows: list[list[Any]] = [
        [size, *(f"{one['bias'][i]:+.3g} ± {one['spread'][i]:.3g}" for one in metrics)]
        for i, size in enumerate(results["sizes"])
    ]
    rows.append([f"value on all {results['count']}", *(one["value"] for one in metrics)])
    beyond = f"over {results['sizes'][-1]}"
    rows.append([f"within {STEADY:.0%} from", *(one["steady_from"] or beyond for one in metrics)])
    return markdown(["images", *(f"{name}: bias ± spread" for name in results["metrics"])], rows)


def draw(results: Mapping[str, Any]) -> Any:
    figure, grid = figures.panels(1, len(results["metrics"]), "metrics", 3.4)
    for axes, (name, one) in zip(grid[0], results["metrics"].items(), strict=True):
        axes.axhspan(*(one["value"] * (1 + side * STEADY) for side in (-1, 1)), color="0.9")
        axes.errorbar(results["sizes"], np.add(one["bias"], one["value"]), one["spread"], fmt="o-")
        axes.set(xscale="log", xlabel="images", title=name.replace("_", " "))
    return figure

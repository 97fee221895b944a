"""What n, β and the term frequency do to the scores that a tokenizer gives."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from cige_fast.data import damage
from cige_fast.data.batches import one_pass
from cige_fast.data.sources import Item
from cige_fast.index import Index
from cige_fast.metrics.features import check_count
from cige_fast.ops.score import FORMS, match_threshold
from cige_fast.report import figures
from cige_fast.report.tables import markdown
from cige_fast.reward import Reward
from cige_fast.scoring import score_tokens
from cige_fast.studies.common import squares
from cige_fast.studies.disturbance import DISTURBANCES

SIZES, BETAS = (1, 2, 3), (0.0, 0.25, 0.5, 0.75)
GRADED = "Gaussian noise", "Gaussian blur", "salt and pepper"
COLUMNS = {
    "zero": "scores of 0 at 10% salt and pepper",
    "ordering": "stronger damage scores lower",
    "unrelated": "unrelated photo",
    "letterboxed": "unrelated, both letterboxed",
    "blurred": "blur, σ = 4",
    "flat": "flat colour",
}


def measure(
    photos: Sequence[Item], corpus: Sequence[Item] | None, reward: Reward, seed: int
) -> dict[str, Any]:
    """With a corpus, an index is built for each n; without, the reward's own is used."""
    check_count(len(photos), "the set of photos")
    indexes = [reward.index]
    if corpus:
        grids = one_pass(corpus, {"tokens": reward.tokenize}, "corpus")["tokens"]
        indexes = [Index.build(grids, n, reward.tokenizer) for n in SIZES]
    rng, parts = np.random.default_rng(seed), defaultdict[Any, list](list)
    for batch in squares(photos, "damaging"):
        copies: dict[Any, np.ndarray] = {
            "clean": batch,
            "boxed": damage.letterbox(batch),
            "flat": damage.flat(batch),
        }
        for name in GRADED:
            (disturb, levels), same = DISTURBANCES[name], int(rng.integers(2**62))
            copies |= {
                (name, step): disturb(batch, level, same) for step, level in enumerate(levels)
            }
        for key, images in copies.items():
            parts[key].append(reward.tokenize(images))
    tokens = {key: torch.cat(some) for key, some in parts.items()}
    order = torch.from_numpy(rng.permutation(len(photos)))  # neighbours in a folder may be related

    def row(index: Index, beta: float, tf: Any) -> dict[str, float]:
        def scores(ours: torch.Tensor, theirs: torch.Tensor = tokens["clean"]) -> torch.Tensor:
            return score_tokens(ours, theirs, index, beta, tf, reward.backend)

        graded = {
            name: torch.stack(
                [scores(tokens[key]) for key in ("clean", *((name, i) for i in range(3)))]
            )
            for name in GRADED
        }
        values = {
            "zero": graded["salt and pepper"][1] == 0,
            "ordering": torch.cat([steps.diff(dim=0) < 0 for steps in graded.values()]),
            "unrelated": scores(tokens["clean"][order], tokens["clean"][order.roll(1)]),
            "letterboxed": scores(tokens["boxed"][order], tokens["boxed"][order.roll(1)]),
            "blurred": graded["Gaussian blur"][3],
            "flat": scores(tokens["flat"]),
        }
        return {name: float(value.double().mean()) for name, value in values.items()}

    rows = []
    for index, tf in itertools.product(indexes, FORMS):
        betas = {match_threshold(beta, index.n): beta for beta in reversed(BETAS)}
        for threshold, beta in sorted(betas.items()):
            rows.append(
                {"n": index.n, "beta": beta, "equal": threshold, "tf": tf, **row(index, beta, tf)}
            )
    return {"count": len(photos), "corpus": indexes[0].documents, "rows": rows}


def table(results: Mapping[str, Any]) -> str:
    def cells(row: Mapping[str, Any]) -> list[Any]:
        values = (
            f"{row[name]:.1%}" if name in ("zero", "ordering") else f"{row[name]:.3f}"
            for name in COLUMNS
        )
        return [row["n"], row["beta"], row["tf"], *values]

    return markdown(["n", "β", "tf", *COLUMNS.values()], map(cells, results["rows"]))


def draw(results: Mapping[str, Any]) -> Any:
    figure, grid = figures.panels(2, 3, "metrics", 3.4)
    for axes, (name, title) in zip(grid.flat, COLUMNS.items(), strict=True):
        for (n, tf), group in itertools.groupby(results["rows"], lambda row: (row["n"], row["tf"])):
            points = zip(*((row["beta"], row[name]) for row in group), strict=True)
            style = ("o-", "s--", "^:")[FORMS.index(tf)]
            axes.plot(*points, style, color=f"C{n - 1}", markersize=4, label=f"n = {n}, {tf}")
        axes.set(title=title, xlabel="β", xticks=BETAS)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", fontsize=8)
    return figure

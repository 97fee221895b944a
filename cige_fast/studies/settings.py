"""What n, β and the term frequency do to the scores that a tokenizer gives."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, get_args

import numpy as np
import torch
from torch import Tensor

from cige_fast.base.choices import Backend, TermFrequency
from cige_fast.data import damage
from cige_fast.data.batches import one_pass
from cige_fast.data.sources import Item
from cige_fast.index import Index
from cige_fast.metrics.features import check_count
from cige_fast.ops.score import match_threshold
from cige_fast.report import figures
from cige_fast.reward import Reward
from cige_fast.scoring import score_tokens
from cige_fast.studies.common import DISTURBANCES, GRADED, Results, Table, disturbed, squares

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLOCK_SIDES = 1, 2, 3
BETAS = 0.0, 0.25, 0.5, 0.75
COLUMNS = {
    "zero": "scores of 0 at 10% salt and pepper",
    "ordering": "stronger damage scores lower",
    "unrelated": "unrelated photo",
    "letterboxed": "unrelated, both letterboxed",
    "blurred": "blur, σ = 4",
    "flat": "flat colour",
}
_SHARES = "zero", "ordering"  # the other columns are mean scores
_LINE_STYLES = {"count": "o-", "log": "s--", "binary": "^:"}

# The tokens of all the photos: "clean", "boxed", "flat", or under a disturbance at a level.
_Copies = Mapping[str | tuple[str, float], Tensor]


def measure(
    photos: Sequence[Item], reward: Reward, *, corpus: Sequence[Item] | None = None, seed: int = 0
) -> Results:
    """A row for each setting. A corpus gives an index for each n, in place of the reward's own."""
    check_count(len(photos), "the set of photos")
    indexes = [reward.index]
    if corpus:
        grids = one_pass(corpus, {"tokens": reward.tokenize}, "corpus")["tokens"]
        indexes = [Index.build(grids, n, reward.tokenizer) for n in BLOCK_SIDES]
    rng = np.random.default_rng(seed)
    copies = _copies(photos, reward, rng)
    order = torch.from_numpy(rng.permutation(len(photos)))  # neighbours in a folder may be related
    rows = []
    for index, tf in itertools.product(indexes, get_args(TermFrequency)):
        for equal, beta in _distinct_betas(index.n).items():
            found = _figures(copies, order, index, beta=beta, tf=tf, backend=reward.backend)
            rows.append({"n": index.n, "beta": beta, "equal": equal, "tf": tf, **found})
    return {"count": len(photos), "corpus": indexes[0].documents, "rows": rows}


def _copies(photos: Sequence[Item], reward: Reward, rng: np.random.Generator) -> _Copies:
    batches: dict[str | tuple[str, float], list[Tensor]] = defaultdict(list)
    for batch in squares(photos, "damaging"):
        batches["clean"].append(reward.tokenize(batch))
        batches["boxed"].append(reward.tokenize(damage.letterbox(batch)))
        batches["flat"].append(reward.tokenize(damage.flat(batch)))
        for name in GRADED:
            levels = DISTURBANCES[name].levels
            for level, copies in zip(levels, disturbed(batch, name, rng), strict=True):
                batches[name, level].append(reward.tokenize(copies))
    return {key: torch.cat(parts) for key, parts in batches.items()}


def _distinct_betas(n: int) -> dict[int, float]:
    """For each number of equal tokens that a match can need, the least β that asks for it."""
    betas: dict[int, float] = {}
    for beta in BETAS:
        betas.setdefault(match_threshold(beta, n), beta)
    return betas


def _figures(
    copies: _Copies,
    order: Tensor,
    index: Index,
    *,
    beta: float,
    tf: TermFrequency,
    backend: Backend,
) -> dict[str, float]:
    """The value of each of COLUMNS under one setting. Neighbours in `order` are unrelated."""

    def scores(generated: Tensor, reference: Tensor) -> Tensor:
        return score_tokens(generated, reference, index, beta=beta, tf=tf, backend=backend)

    def unrelated(tokens: Tensor) -> Tensor:
        return scores(tokens[order], tokens[order.roll(1)])

    damaged = {
        key: scores(tokens, copies["clean"]) for key, tokens in copies.items() if key != "boxed"
    }
    falls = []
    for name in GRADED:
        series = [damaged["clean"], *(damaged[name, level] for level in DISTURBANCES[name].levels)]
        falls.append(torch.stack(series).diff(dim=0) < 0)
    values = {
        "zero": damaged["salt and pepper", 0.1] == 0,
        "ordering": torch.cat(falls),
        "unrelated": unrelated(copies["clean"]),
        "letterboxed": unrelated(copies["boxed"]),
        "blurred": damaged["Gaussian blur", 4],
        "flat": damaged["flat"],
    }
    return {name: float(value.double().mean()) for name, value in values.items()}


def table(results: Results) -> Table:
    """What `measure` found, with a row for each setting."""
    rows = []
    for row in results["rows"]:
        cells = (format(row[name], ".1%" if name in _SHARES else ".3f") for name in COLUMNS)
        rows.append([row["n"], row["beta"], row["tf"], *cells])
    return Table(["n", "β", "tf", *COLUMNS.values()], rows)


def draw(results: Results) -> "Figure":
    """A panel for each column against β, with a line for each n and term frequency."""
    lines = defaultdict(list)
    for row in results["rows"]:
        lines[row["n"], row["tf"]].append(row)
    figure, grid = figures.panels(2, 3, "metrics", 3.4)
    for axes, (name, title) in zip(grid.flat, COLUMNS.items(), strict=True):
        for (n, tf), rows in lines.items():
            axes.plot(
                [row["beta"] for row in rows],
                [row[name] for row in rows],
                _LINE_STYLES[tf],
                color=f"C{n - 1}",
                markersize=4,
                label=f"n = {n}, {tf}",
            )
        axes.set(title=title, xlabel="β", xticks=BETAS)
    handles, labels = grid[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right center", fontsize=8)
    return figure

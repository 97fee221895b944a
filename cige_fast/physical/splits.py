"""Dividing labelled images into parts. A group, and the copies of a file, stay in one part."""

from collections.abc import Sequence

import numpy as np

from cige_fast.base.extras import require
from cige_fast.physical.labels import Example

SHARES = {"train": 0.7, "validation": 0.1, "test": 0.2}
FOLDS = 5
LEAST_PARTS = 3
_TRIES = 200


def groups_of(examples: Sequence[Example]) -> np.ndarray:
    """Each example's group, from 0. Groups that share a copy of a file are one."""
    firsts: dict[int | str, int] = {}
    numbers = []
    linked_to = []
    for number, example in enumerate(examples):
        for key in example.digest, example.group:
            if key is not None:
                numbers.append(number)
                linked_to.append(firsts.setdefault(key, number))
    graph = require("scipy.sparse", "physical").coo_array(
        (np.ones(len(numbers)), (numbers, linked_to)), shape=(len(examples), len(examples))
    )
    graphs = require("scipy.sparse.csgraph", "physical")
    return graphs.connected_components(graph, directed=False)[1]


def split(examples: Sequence[Example], seed: int) -> dict[str, np.ndarray]:
    """The numbers of the examples for training, validation and test."""
    parts = _divide(examples, [list(SHARES.values())], seed)
    return dict(zip(SHARES, parts, strict=True))


def folds(examples: Sequence[Example], seed: int) -> list[np.ndarray]:
    """The numbers of the examples in each fold: `FOLDS` of them, or fewer if groups are few."""
    choices = [[1 / count] * count for count in range(FOLDS, LEAST_PARTS - 1, -1)]
    return _divide(examples, choices, seed)


def _divide(
    examples: Sequence[Example], choices: Sequence[Sequence[float]], seed: int
) -> list[np.ndarray]:
    """Parts with the first of the `choices` of shares that gives each part both classes."""
    groups = groups_of(examples)
    sizes = np.zeros((groups.max() + 1, 2))  # by group and label
    labels = np.array([example.label for example in examples])
    np.add.at(sizes, (groups, labels), 1)
    for shares in choices:
        part_of = _best_deal(sizes, np.array(shares), np.random.default_rng(seed))
        if part_of is not None:
            return [np.flatnonzero(part_of[groups] == part) for part in range(len(shares))]
    raise ValueError(
        f"{len(examples)} images in {len(sizes)} groups cannot be divided into {LEAST_PARTS} parts "
        f"that each have both classes; each class needs at least {LEAST_PARTS} groups"
    )


def _best_deal(
    sizes: np.ndarray, shares: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """Each group's part, in the random deal that gives each class its shares most nearly."""
    best = None
    least_error = np.inf
    for _ in range(_TRIES):
        part_of = _deal(sizes.sum(1), shares, rng)
        held = np.stack([sizes[part_of == part].sum(0) for part in range(len(shares))])
        error = np.abs(held / sizes.sum(0) - shares[:, None]).sum()
        if held.all() and error < least_error:
            best = part_of
            least_error = error
    return best


def _deal(sizes: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Lines the groups up at random, and cuts the line by the shares."""
    order = rng.permutation(len(sizes))
    middles = (sizes[order].cumsum() - sizes[order] / 2) / sizes.sum()
    part_of = np.empty(len(sizes), int)
    part_of[order] = np.searchsorted(shares.cumsum(), middles)
    for part in range(len(shares)):  # a few large groups can leave a part empty
        if part not in part_of:
            fullest = np.bincount(part_of).argmax()
            part_of[rng.choice(np.flatnonzero(part_of == fullest))] = part
    return part_of

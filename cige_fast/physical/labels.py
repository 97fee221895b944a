"""Labelled images, and their split into training, validation and test."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cige_fast.base import storage
from cige_fast.base.extras import require
from cige_fast.data.sources import manifest

BODY = "head", "hands", "legs"  # 1 where that part is right
ATTRIBUTES = "people", "size", "facing", *BODY
MAX_VALUES = 100  # of one attribute
SHARES = {"train": 0.7, "validation": 0.1, "test": 0.2}
_TRUTHS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}


@dataclass(frozen=True)
class Example:
    image: Path
    label: int  # 1 is plausible
    group: str | None
    attributes: Mapping[str, str]
    digest: int  # of the file, so that a copy under another name is known

    def caption(self) -> str:
        given = self.attributes
        people, quality = given.get("people", "1"), "plausible" if self.label else "implausible"
        words = [f"a photo of {people} {quality} human{' figures' * (people != '1')}"]
        words += [f"{given[name]} in size" for name in ["size"] if name in given]
        words += [f"facing {given[name]}" for name in ["facing"] if name in given]
        words += [
            f"{('wrong', 'correct')[int(given[name])]} {name}" for name in BODY if name in given
        ]
        return ", ".join(words)


def _plain(value: Any) -> str:
    """A cell as text, the same however a spreadsheet or a data frame wrote it."""
    text = " ".join(unicodedata.normalize("NFKC", "" if value is None else str(value)).split())
    if re.fullmatch(r"\d{1,15}([.,]0*)?(e\+?0+)?", text := text.casefold()):
        return re.split("[.,e]", text)[0]
    return text


def _truth(place: str, column: str, value: Any) -> int:
    if _plain(value) not in _TRUTHS:
        raise ValueError(f"{place}: {column} must be 1 or 0, not {value!r}")
    return _TRUTHS[_plain(value)]


def read_labels(path: Path) -> list[Example]:
    """Rows that repeat a file count once."""
    examples: dict[Path, tuple[str, Example]] = {}
    for place, row in manifest.rows(path, ["image", "label"]):
        attributes = {name: text for name in ATTRIBUTES if (text := _plain(row.get(name)))}
        attributes |= {
            name: str(_truth(place, name, row[name])) for name in BODY if name in attributes
        }
        label, group = _truth(place, "label", row.get("label")), _plain(row.get("group")) or None
        for file in manifest.files_in(path, place, row, "image"):
            digest = int(storage.file_digest(file)[:15], 16)
            example = Example(file.resolve(), label, group, attributes, digest)
            first_place, first = examples.setdefault(example.image, (place, example))
            if first != example:
                raise ValueError(f"{place}: {file} is labelled otherwise at {first_place}")
    found = [example for _, example in examples.values()]
    check_both_classes(found, str(path))
    return found


def check_both_classes(examples: Sequence[Example], name: str) -> None:
    labels = {example.label for example in examples}
    if len(labels) < 2:
        has = f"only one class, label {labels.pop()}" if labels else "no labelled images"
        raise ValueError(f"{name} has {has}; both plausible (1) and implausible (0) are needed")


def attribute_values(examples: Sequence[Example]) -> dict[str, list[str]]:
    """The values of each attribute that has several."""
    values = {
        name: sorted({one.attributes[name] for one in examples if name in one.attributes})
        for name in ATTRIBUTES
    }
    for name, some in values.items():
        if len(some) > MAX_VALUES:
            raise ValueError(
                f"{name} has {len(some)} values; an attribute takes up to {MAX_VALUES}"
            )
    return {name: some for name, some in values.items() if len(some) > 1}


def split(examples: Sequence[Example], seed: int) -> dict[str, np.ndarray]:
    """The numbers of the examples in each part. A group, and copies of a file, stay together."""
    graphs, sparse = (require(f"scipy.{name}", "physical") for name in ("sparse.csgraph", "sparse"))
    firsts: dict[int | str, int] = {}
    links = [
        (number, firsts.setdefault(key, number))
        for number, example in enumerate(examples)
        for key in (example.digest, example.group)
        if key is not None
    ]
    graph = sparse.coo_array((np.ones(len(links)), tuple(np.array(links).T)), (len(examples),) * 2)
    count, groups = graphs.connected_components(graph, directed=False)
    sizes = np.zeros((count, 2))
    np.add.at(sizes, (groups, [example.label for example in examples]), 1)
    rng, shares = np.random.default_rng(seed), np.array(list(SHARES.values()))
    best, least = None, np.inf
    for _ in range(200):
        order = rng.permutation(count)
        totals = sizes[order].sum(1)
        parts = np.empty(count, int)
        parts[order] = np.searchsorted(
            shares.cumsum(), (totals.cumsum() - totals / 2) / len(examples)
        )
        for part in 1, 2:  # a few large groups can leave a small part empty
            if count >= 3 and part not in parts:
                parts[rng.choice(np.flatnonzero(parts == np.bincount(parts).argmax()))] = part
        held = np.stack([sizes[parts == part].sum(0) for part in range(3)])
        error = np.abs(held / sizes.sum(0) - shares[:, None]).sum()
        if held.all() and error < least:
            best, least = parts, error
    if best is None:
        raise ValueError(
            f"{len(examples)} images in {count} groups cannot be split so that training, "
            "validation and test each have both classes; each class needs at least 3 groups"
        )
    return {name: np.flatnonzero(best[groups] == part) for part, name in enumerate(SHARES)}

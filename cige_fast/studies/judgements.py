"""People's judgements of which images are alike, as they are read from a folder."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from cige_fast.base.storage import PathLike
from cige_fast.data.sources import manifest
from cige_fast.data.sources.entries import comparable

Form = Literal["pairs", "triplets", "labels"]
SUFFIXES = ".csv", ".tsv", ".jsonl"
MOST_LABELLED = 5000  # images in a file of labels, as every pair of them is scored


@dataclass(frozen=True)
class JudgedSet:
    """J judgements of a set of images, each about one pair of them or about two pairs.

    Attributes:
        name: what a table calls the set.
        form: the kind of file that it came from.
        images: each file, once.
        pairs: places in `images`, [J, 1, 2], or [J, 2, 2] for triplets. The last axis holds the
            generated image and then the reference.
        human: [J] ratings for "pairs", shares that chose `a` for "triplets", and for "labels"
            whether the two images show one subject.
        clusters: a number for each image. Judgements that touch one cluster depend on each other.
    """

    name: str
    form: Form
    images: list[Path]
    pairs: np.ndarray
    human: np.ndarray
    clusters: np.ndarray

    def without(self, unwanted: Container[object]) -> "JudgedSet":
        """This set less those images, and less every judgement that involves one."""
        is_wanted = np.array([image not in unwanted for image in self.images])
        kept = is_wanted[self.pairs].all(axis=(1, 2))
        if not kept.any():
            raise ValueError(f"no judgement of the set {self.name} is left")
        pairs = self.pairs[kept]
        used = np.unique(pairs)
        return replace(
            self,
            images=[self.images[place] for place in used],
            pairs=np.searchsorted(used, pairs),
            human=self.human[kept],
            clusters=np.unique(self.clusters[used], return_inverse=True)[1],
        )


class _Row(NamedTuple):
    place: str  # the file and the line, for messages
    images: list[Path]  # resolved, so that two spellings of a path are one image
    judgement: object


class _Layout(NamedTuple):
    """The columns of one form of file, and the function that makes a set of its rows."""

    images: tuple[str, ...]
    judgement: str
    make: Callable[[str, Path, list[_Row]], JudgedSet]


def read_sets(folders: Sequence[PathLike], *, missing_ok: bool = False) -> list[JudgedSet]:
    """The sets in these folders. Each holds a file of judgements, or folders that hold one.

    With `missing_ok`, the files may name images that do not exist.
    """
    files: dict[Path, Path] = {}
    for folder in map(Path, folders):
        found = _files_in(folder)
        if not found:
            inner = sorted(path for path in folder.glob("[!.]*") if path.is_dir())
            found = [file for path in inner for file in _files_in(path)]
        if not found:
            raise FileNotFoundError(
                f"no pairs.csv, triplets.csv or labels.csv in {folder} or in the folders inside it"
            )
        for file in found:
            files.setdefault(file.parent.resolve() / file.name, file)
    short_names = [file.parent.name for file in files]
    sets = []
    for short_name, file in zip(short_names, files.values(), strict=True):
        name = short_name if short_names.count(short_name) == 1 else str(file)
        layout = _LAYOUTS[file.stem.lower()]
        sets.append(layout.make(name, file, _rows(file, layout, missing_ok)))
    return sets


def _files_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder; give the folder that holds a set")
    return [
        path
        for path in sorted(folder.iterdir())
        if path.stem.lower() in _LAYOUTS and path.suffix.lower() in SUFFIXES
    ]


def _rows(file: Path, layout: _Layout, missing_ok: bool) -> list[_Row]:
    columns = [*layout.images, layout.judgement]
    if next(manifest.rows(file, columns), None) is None:
        raise ValueError(f"no judgements in {file}")
    resolved = functools.cache(Path.resolve)
    rows = []
    for listed in manifest.listed_files(file, layout.images, missing_ok):
        if any(len(cell) > 1 for cell in listed.files):
            raise ValueError(f"{listed.place}: a cell must name one image, and not a list")
        images = [resolved(image) for [image] in listed.files]
        rows.append(_Row(listed.place, images, listed.cells.get(layout.judgement)))
    return rows


def _of_pairs(name: str, file: Path, rows: list[_Row]) -> JudgedSet:
    ratings = np.array([_number(row, "human") for row in rows])
    if np.ptp(ratings) == 0:
        raise ValueError(f"{file} needs two or more different ratings in the column human")
    images, places = _numbered(rows)
    pairs = places[:, None]
    return JudgedSet(name, "pairs", images, pairs, human=ratings, clusters=_by_reference(pairs))


def _of_triplets(name: str, file: Path, rows: list[_Row]) -> JudgedSet:
    shares = np.array([_number(row, "share_a") for row in rows])
    for row, share in zip(rows, shares, strict=True):
        if not 0 <= share <= 1:
            raise ValueError(f"{row.place}: share_a must lie between 0 and 1, not {share:g}")
    images, places = _numbered(rows)
    pairs = np.stack([places[:, [0, 2]], places[:, [1, 2]]], axis=1)
    return JudgedSet(name, "triplets", images, pairs, human=shares, clusters=_by_reference(pairs))


def _of_labels(name: str, file: Path, rows: list[_Row]) -> JudgedSet:
    subjects: dict[Path, str] = {}
    spellings: dict[str, str] = {}
    for place, [image], cell in rows:
        subject = comparable(manifest.text(place, "subject", cell))
        spelling = spellings.setdefault(subject.casefold(), subject)
        if spelling != subject:
            raise ValueError(
                f"{place}: the subjects {spelling!r} and {subject!r} differ only in case; "
                "spell them alike, or rename one"
            )
        if subjects.setdefault(image, subject) != subject:
            raise ValueError(f"{place}: {image} already has the subject {subjects[image]!r}")
    if len(subjects) > MOST_LABELLED:
        raise ValueError(
            f"{file} has {len(subjects):,} images; every pair is scored, "
            f"so the limit is {MOST_LABELLED:,}"
        )
    if not 1 < len(spellings) < len(subjects):
        raise ValueError(f"{file} needs two or more subjects, and two images of one of them")
    images = sorted(subjects)
    _, clusters = np.unique([subjects[image] for image in images], return_inverse=True)
    first, second = np.triu_indices(len(images), 1)
    pairs = np.stack([first, second], axis=1)[:, None]
    same = clusters[first] == clusters[second]
    return JudgedSet(name, "labels", images, pairs, human=same, clusters=clusters)


_LAYOUTS = {
    "pairs": _Layout(("generated", "reference"), "human", _of_pairs),
    "triplets": _Layout(("a", "b", "reference"), "share_a", _of_triplets),
    "labels": _Layout(("image",), "subject", _of_labels),
}


def _number(row: _Row, column: str) -> float:
    try:
        value = float(str(row.judgement))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(
            f"{row.place}: {column} must be a number written like 0.75, not {row.judgement!r}"
        )
    return value


def _numbered(rows: list[_Row]) -> tuple[list[Path], np.ndarray]:
    """The distinct images in sorted order, and each row's as places among them."""
    images = sorted({image for row in rows for image in row.images})
    places = {image: place for place, image in enumerate(images)}
    return images, np.array([[places[image] for image in row.images] for row in rows])


def _by_reference(pairs: np.ndarray) -> np.ndarray:
    """An image that is only ever held against one reference joins that reference's cluster.

    Every other image is a cluster of its own.
    """
    held_against = defaultdict(set)
    for generated, reference in pairs.reshape(-1, 2).tolist():
        held_against[generated].add(reference)
        held_against[reference].add(reference)
    owners = np.arange(len(held_against))
    for image, references in held_against.items():
        if len(references) == 1:
            owners[image] = references.pop()
    return np.unique(owners, return_inverse=True)[1]

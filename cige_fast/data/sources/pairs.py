"""Generated images with their references, and manifests that list them so."""

import collections
import dataclasses
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from cige_fast.base.storage import PathLike
from cige_fast.data.files import as_spelled_on_disk
from cige_fast.data.sources import manifest
from cige_fast.data.sources.entries import Item, comparable


@dataclass(frozen=True, slots=True)
class Pair:
    """A generated image with its references.

    Args:
        name: differs from that of every other pair.
        generated: the image to score.
        references: the images to score it against; none if a bank has them.
        group: the prompt or key that it was paired by, or else its reference's name.
    """

    name: str
    generated: Item
    references: tuple[Item, ...]
    group: str


@dataclass(frozen=True)
class Pairing:
    """Pairs, in the order of the generated images.

    Args:
        pairs: one for each generated image, or for each of its prompts.
        rule: completes "paired ...".
        grouped: whether the groups are prompts, or have several samples.
    """

    pairs: list[Pair]
    rule: str
    grouped: bool = False

    def without(self, images: Container[object]) -> "Pairing":
        """The pairing without these images, and without pairs that then have no reference."""
        kept = []
        for pair in self.pairs:
            references = tuple(image for image in pair.references if image not in images)
            if pair.generated not in images and (references or not pair.references):
                kept.append(dataclasses.replace(pair, references=references))
        if not kept:
            raise ValueError("no pair is left whose images could be read")
        return dataclasses.replace(self, pairs=kept)


def read_pairs(path: PathLike, key: str | None = None, *, missing_ok: bool = False) -> Pairing:
    """The pairs of a manifest with the columns generated and reference.

    Rows that repeat a generated image add references. The column `key`, by default a prompt,
    groups the pairs. With `missing_ok`, files need not exist.
    """
    listed = manifest.listed_files(as_spelled_on_disk(Path(path)), manifest.PAIR, missing_ok)
    if not listed:
        raise ValueError(f"no pairs in {path}")
    column = manifest.column_in(listed[0].cells, key or manifest.CAPTION)
    if key and column not in listed[0].cells:
        raise ValueError(f"--key {key}: {path} has only the columns {', '.join(listed[0].cells)}")
    has_groups = key is not None or all(row.cells.get(column) for row in listed)

    firsts: dict[str, Pair] = {}
    references: dict[str, dict[Item, None]] = collections.defaultdict(dict)
    for row in listed:
        if len(row.files[0]) > 1:
            raise ValueError(f"{row.place}: generated must be one file, not a list")
        generated = row.files[0][0]
        name = manifest.name_of(row.written[0][0])
        if has_groups:
            group = comparable(manifest.text(row.place, column, row.cells.get(column)))
        else:
            group = manifest.name_of(row.written[1][0])
        first = firsts.setdefault(name, Pair(name, generated, (), group))
        if first.generated != generated:
            raise ValueError(
                f"{row.place}: two images are named {name!r}: {first.generated} and {generated}"
            )
        references[name].update(dict.fromkeys(row.files[1]))
    pairs = [
        dataclasses.replace(pair, references=tuple(references[name]))
        for name, pair in firsts.items()
    ]
    rule = f"as listed, and grouped by the column {column!r}" if has_groups else "as listed"
    return Pairing(pairs, rule, grouped=has_groups)

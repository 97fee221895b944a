"""Labelled images, from a manifest."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cige_fast.base import storage
from cige_fast.data.sources import manifest

BODY = "head", "hands", "legs"  # 1 where that part is right
ATTRIBUTES = "people", "size", "facing", *BODY
MAX_VALUES = 100  # of one attribute
_TRUTHS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}
_WHOLE_NUMBER = re.compile(r"(\d{1,15})([.,]0*)?(e\+?0+)?")  # such as 2, 2.0, 2,0 or 2.00e+00


@dataclass(frozen=True)
class Example:
    """One labelled image."""

    image: Path
    label: int  # 1 is plausible
    group: str | None
    attributes: Mapping[str, str]
    digest: int  # of the file, so that a copy under another name is known

    def caption(self) -> str:
        """The label and the attributes in words, for the method clip."""
        given = self.attributes
        people = given.get("people", "1")
        quality = "plausible" if self.label else "implausible"
        noun = "human" if people == "1" else "human figures"
        phrases = [f"a photo of {people} {quality} {noun}"]
        if "size" in given:
            phrases.append(f"{given['size']} in size")
        if "facing" in given:
            phrases.append(f"facing {given['facing']}")
        for part in BODY:
            if part in given:
                phrases.append(f"correct {part}" if given[part] == "1" else f"wrong {part}")
        return ", ".join(phrases)


def _plain(value: object) -> str:
    """A cell as text, the same however a spreadsheet or a data frame wrote it."""
    if value is None:
        return ""
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split()).casefold()
    number = _WHOLE_NUMBER.fullmatch(text)
    return number[1] if number else text


def _truth(place: str, column: str, value: object) -> int:
    if _plain(value) not in _TRUTHS:
        raise ValueError(f"{place}: {column} must be 1 or 0, not {value!r}")
    return _TRUTHS[_plain(value)]


def _attributes(place: str, row: Mapping[str, object]) -> dict[str, str]:
    given = {}
    for name in ATTRIBUTES:
        text = _plain(row.get(name))
        if text:
            given[name] = str(_truth(place, name, row[name])) if name in BODY else text
    return given


def read_labels(path: Path) -> list[Example]:
    """The examples of a manifest. Rows that repeat a file count once."""
    examples: dict[Path, Example] = {}
    places: dict[Path, str] = {}
    for row in manifest.listed_files(path, [manifest.IMAGE], missing_ok=False):
        place = row.place
        if "label" not in row.cells:
            raise ValueError(f"{place}: there is no column label")
        attributes = _attributes(place, row.cells)
        label = _truth(place, "label", row.cells["label"])
        for file in row.files[0]:
            example = Example(
                image=file.resolve(),
                label=label,
                group=_plain(row.cells.get("group")) or None,
                attributes=attributes,
                digest=int(storage.file_digest(file)[:15], 16),  # so that it fits an int64
            )
            first_place = places.setdefault(example.image, place)
            if examples.setdefault(example.image, example) != example:
                raise ValueError(f"{place}: {file} is labelled otherwise at {first_place}")
    found = list(examples.values())
    check_both_classes(found, str(path))
    return found


def check_both_classes(examples: Sequence[Example], name: str) -> None:
    """Refuses examples that lack a label. `name` says in the error what they are."""
    labels = {example.label for example in examples}
    if len(labels) < 2:
        has = f"only one class, label {labels.pop()}" if labels else "no labelled images"
        raise ValueError(f"{name} has {has}; both plausible (1) and implausible (0) are needed")


def attribute_values(examples: Sequence[Example]) -> dict[str, list[str]]:
    """The values of each attribute that has several."""
    found = {}
    for name in ATTRIBUTES:
        values = sorted({one.attributes[name] for one in examples if name in one.attributes})
        if len(values) > MAX_VALUES:
            raise ValueError(
                f"{name} has {len(values)} values; an attribute takes up to {MAX_VALUES}"
            )
        if len(values) > 1:
            found[name] = values
    return found

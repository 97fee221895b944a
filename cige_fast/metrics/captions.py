"""The captions and object counts of generated images, from COCO's format or a manifest."""

import contextlib
import json
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cige_fast.data.files import EXTENSIONS
from cige_fast.data.sources import Entry, manifest
from cige_fast.metrics import words

Table = dict[Path | str | int, "Prompt"]  # by an image's file, name or id


@dataclass
class Prompt:
    """What one image should show. Counts that are given replace those in its captions."""

    captions: list[str] = field(default_factory=list)
    counts: dict[str, int] | None = None

    def classes(self) -> set[str]:
        """The classes that the captions name, or else those that have a count above 0."""
        if not self.captions:
            return {name for name, count in (self.counts or {}).items() if count}
        return set().union(*map(words.named_classes, self.captions))

    def stated_counts(self) -> list[dict[str, int]]:
        """The given counts, or else those of each caption that has any."""
        stated = map(words.stated_counts, self.captions) if self.counts is None else [self.counts]
        return [counts for counts in stated if counts]


def own_prompts(images: Sequence[Entry]) -> tuple[list[Prompt], list[str]]:
    """Like `read_prompts`, from the captions that the images' source holds."""
    prompts = [
        Prompt([_caption(str(image.item), text) for text in image.captions]) for image in images
    ]
    return prompts, _distinct_captions(prompts)


def read_prompts(path: Path, images: Sequence[Entry]) -> tuple[list[Prompt], list[str]]:
    """Each image's prompt, and all the distinct captions in the file."""
    tables = _manifest(path) if path.suffix.lower() in manifest.EXTENSIONS else _coco(path)
    readings = {by: [_find(table, image) for image in images] for by, table in tables.items()}
    whole = {by: found for by, found in readings.items() if None not in found}
    if not whole:
        found = min(readings.values(), key=lambda found: found.count(None))
        raise ValueError(f"{path} says nothing of the image {images[found.index(None)].item}")
    by, prompts = next(iter(whole.items()))
    if by == "image id" and whole.get("caption id", prompts) != prompts:
        raise ValueError(
            f"the images' names could be image ids or caption ids of {path}; name them by "
            "file_name, or list them in a manifest"
        )
    return [prompt for prompt in prompts if prompt], _distinct_captions(tables[by].values())


def texts_of(prompts: Sequence[Prompt], images: Sequence[Entry]) -> list[list[str]]:
    """Each image's captions, of which it must have one or more."""
    for prompt, image in zip(prompts, images, strict=True):
        if not prompt.captions:
            raise ValueError(f"there is no caption for the image {image.item}")
    return [prompt.captions for prompt in prompts]


def _distinct_captions(prompts: Iterable[Prompt]) -> list[str]:
    return sorted({text for prompt in prompts for text in prompt.captions})


def _name(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\\", "/").removeprefix("./"))


def _find(table: Table, image: Entry) -> Prompt | None:
    name = image.name
    keys: list[Path | str | int] = [name]
    if isinstance(image.item, Path):
        name = _name(image.item.stem)
        keys = [image.item.resolve(), image.name, *image.keys, name]
    if name.isdecimal():
        keys.append(int(name))
    return next((table[key] for key in keys if key in table), None)


def _caption(place: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{place}: a caption must be a text, not {value!r}")
    return " ".join(value.split())


def _class(place: str, label: str) -> str:
    if (name := words.class_of(label)) is None:
        raise ValueError(f"{place}: {label!r} is not one of COCO's classes")
    return name


def _counts(place: str, cell: object) -> dict[str, int]:
    """A manifest's cell of counts, which is a JSON object or the text of one."""
    counts = cell
    if isinstance(cell, str):
        with contextlib.suppress(json.JSONDecodeError):
            counts = json.loads(cell)
    if not isinstance(counts, dict) or not all(type(n) is int and n >= 0 for n in counts.values()):
        raise ValueError(f'{place}: counts must be like {{"dog": 2}}, not {cell}')
    return {_class(place, label): count for label, count in counts.items()}


def _manifest(path: Path) -> dict[str, Table]:
    """A row's image is a path from the manifest, or else the name of a generated image."""
    table: Table = {}
    for place, row in manifest.rows(path, [manifest.IMAGE]):
        column = manifest.column_in(row, manifest.IMAGE)
        cell = _name(manifest.text(place, column, row.get(column)))
        file = path.parent / Path(cell).expanduser()
        stem, extension = os.path.splitext(cell)
        name = stem if extension.lower() in EXTENSIONS else cell
        prompt = table.setdefault(file.resolve() if file.is_file() else name, Prompt())
        if file.is_file():  # generated images may be named after the listed ones
            table.setdefault(name, prompt)
        if counts := row.get("counts"):
            prompt.counts = _counts(place, counts)
        said = row.get(manifest.column_in(row, ("caption", *manifest.CAPTION)))
        if said or not counts:
            texts = said if isinstance(said, list) and said else [said]
            prompt.captions += [_caption(place, text) for text in texts]
    return {"name": table}


def _coco(path: Path) -> dict[str, Table]:
    """Captions, or instances. An image is named by its file name, its id or its caption's id."""
    try:
        data = json.loads(manifest.contents(path))
        by_image = {image["id"]: Prompt() for image in data["images"]}
        by_name: Table = {
            os.path.splitext(_name(image["file_name"]))[0]: by_image[image["id"]]
            for image in data["images"]
        }
        by_caption = {}
        crowds = []
        labels = {kind["id"]: kind["name"] for kind in data.get("categories", [])}
        for entry in data["annotations"]:
            prompt = by_image[entry["image_id"]]
            place = f"{path}, annotation {entry.get('id')}"
            if "caption" in entry:
                prompt.captions.append(_caption(place, entry["caption"]))
                by_caption[entry.get("id")] = Prompt(prompt.captions[-1:])
            else:
                name = _class(place, labels[entry["category_id"]])
                prompt.counts = prompt.counts or Counter()
                prompt.counts[name] += 1
                if entry.get("iscrowd"):
                    crowds.append((prompt.counts, name))
        for counts, name in crowds:  # a crowd has no count
            counts.pop(name, None)
    except (AttributeError, KeyError, TypeError, UnicodeError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} is not a file of COCO captions or instances: {error!r}"
        ) from error
    return {"file name": by_name, "image id": by_image, "caption id": by_caption}

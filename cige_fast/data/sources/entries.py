"""What a source holds: images, each with its name, keys and captions."""

import hashlib
import os
import posixpath
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cige_fast.base import storage
from cige_fast.data.files import StoredImage
from cige_fast.data.sources import manifest

Item = Path | StoredImage
KEY_COLUMNS = "key", "id", *manifest.CAPTION  # the first that a source has is its key
BY_NAME, BY_FOLDER, BY_CAPTION = "name", "folder", "caption"  # keys that need no column


@dataclass(frozen=True, slots=True)
class Entry:
    """One image of a source.

    Args:
        item: what `read_any` reads.
        name: its path without the extension, its key in a shard, or its row.
        keys: what it is filed under, such as a prompt. Rows that repeat an image add keys.
        captions: the texts that describe it, if any.
    """

    item: Item
    name: str
    keys: tuple[str, ...]
    captions: tuple[str, ...]


@dataclass(frozen=True)
class Source:
    """The images of a folder, an archive or a manifest, each once, in their order.

    Args:
        path: as the user gave it.
        entries: the images.
        key_field: the column that the keys come from, or "name", "folder" or "caption".
        keyed_by: the same, as a phrase for messages.
        key_problem: why some image has no key, if so. Its name then stands in.
        key_was_chosen: whether the user named the key.
        is_manifest: whether it is a list of files that someone wrote, keys and all.
        is_table: whether its images are its rows, one each, so that they have numbers.
    """

    path: str
    entries: list[Entry]
    key_field: str = BY_NAME
    keyed_by: str = BY_NAME
    key_problem: str | None = None
    key_was_chosen: bool = False
    is_manifest: bool = False
    is_table: bool = False

    def __len__(self) -> int:
        return len(self.entries)

    def __str__(self) -> str:
        return self.path

    @property
    def items(self) -> list[Item]:
        """The images alone."""
        return [entry.item for entry in self.entries]

    def by_name(self) -> dict[str, Entry]:
        """The entries by their names. It is an error if two have the same."""
        named: dict[str, Entry] = {}
        for entry in self.entries:
            first = named.setdefault(entry.name, entry)
            if first is not entry:
                raise ValueError(
                    f"two images are named {entry.name!r}: {first.item} and {entry.item}"
                )
        return named

    def check_keys(self) -> None:
        """Raises an error unless each image has a key. Keys that are names must differ."""
        if self.key_problem:
            raise ValueError(self.key_problem)
        if self.key_field == BY_NAME:
            self.by_name()

    def digest(self) -> str:
        """SHA-256 of the images' names and stored bytes, all of which it reads."""
        total = hashlib.sha256()
        for entry in self.entries:
            if isinstance(entry.item, Path):
                contents = storage.file_digest(entry.item)
            else:
                contents = hashlib.sha256(entry.item.contents()).hexdigest()
            total.update(f"{entry.name!a}{contents}".encode())
        return total.hexdigest()


class Mention(NamedTuple):
    """An image as one file, sample or row gives it. `place` is the row, for messages."""

    item: Item
    name: str
    cells: Mapping[str, object] = {}
    place: str | None = None


def comparable(key: str) -> str:
    """A key or prompt without the differences that come of how it was typed or saved."""
    words = " ".join(unicodedata.normalize("NFC", key).split())
    whole = words.removesuffix(".0")  # a data frame may write the id 12 as 12.0
    return whole if whole.isdecimal() else words


def collect(
    path: str,
    mentions: Sequence[Mention],
    key: str | None,
    *,
    usual_keys: Sequence[str] = KEY_COLUMNS,
    is_manifest: bool = False,
    is_table: bool = False,
) -> Source:
    """The source that has these images. Its key is `key`, or the first column of `usual_keys`."""
    if not mentions:
        raise ValueError(f"no images in {path}")
    columns = list(dict.fromkeys(column for mention in mentions for column in mention.cells))
    field = _key_field(path, columns, key, usual_keys)
    is_column = field in columns

    by_image: dict[object, list[Mention]] = {}
    for mention in mentions:
        identity = os.path.abspath(mention.item) if isinstance(mention.item, Path) else mention.item
        by_image.setdefault(identity, []).append(mention)

    entries = []
    problem = None
    for rows in by_image.values():
        name = unicodedata.normalize("NFC", rows[0].name)
        keys = []
        for row in rows:
            found = _keys_of(row, field, is_column)
            if not found and problem is None:
                problem = _key_problem(row, field, is_column)
            keys += [unicodedata.normalize("NFC", text) for text in found]
        captions = [caption for row in rows for caption in _captions_of(row)]
        entries.append(Entry(rows[0].item, name, _distinct(keys) or (name,), _distinct(captions)))
    return Source(
        path,
        entries,
        key_field=field,
        keyed_by=f"the column {field!r}" if is_column else field,
        key_problem=problem,
        key_was_chosen=key is not None and (field != BY_NAME or key == BY_NAME),
        is_manifest=is_manifest,
        is_table=is_table and len(entries) == len(mentions),
    )


def _key_field(path: str, columns: list[str], key: str | None, usual: Sequence[str]) -> str:
    if key is None:
        return next((column for column in usual if column in columns), BY_NAME)
    wanted = manifest.column_name(key)
    if wanted in columns or wanted in (BY_NAME, BY_FOLDER):
        return wanted
    if wanted in manifest.CAPTION and set(columns) & set(manifest.CAPTION):
        return BY_CAPTION
    if not columns:  # one --key serves both sides of a pairing, and one may be a plain folder
        return BY_NAME
    raise ValueError(f"--key {key}: {path} has only the columns {', '.join(columns)}")


def _keys_of(mention: Mention, field: str, is_column: bool) -> list[str]:
    if is_column:
        return _texts(mention.cells.get(field))
    if field == BY_CAPTION:
        return _captions_of(mention)
    if field == BY_FOLDER:
        return _texts(posixpath.dirname(mention.name))
    return [mention.name]


def _key_problem(mention: Mention, field: str, is_column: bool) -> str:
    if field == BY_FOLDER and not is_column:
        return f"{mention.item} is not in a subfolder, so it has no key"
    return (
        f"{mention.place or mention.item}: {field} must be a text, not "
        f"{mention.cells.get(field)!r}; fill it in, or choose another column with --key"
    )


def _captions_of(mention: Mention) -> list[str]:
    # Where a row has both, the caption describes the image and the prompt is its key.
    for column in "caption", *manifest.CAPTION:
        if texts := _texts(mention.cells.get(column)):
            return texts
    return []


def _texts(cell: object) -> list[str]:
    """The texts in a cell, which may hold one, a list of them, or none."""
    values = cell if isinstance(cell, list) else [cell]
    texts = (str(value).strip() for value in values if _is_text_or_whole(value))
    return [text for text in texts if text]


def _is_text_or_whole(value: object) -> bool:
    return type(value) in (str, int) or (isinstance(value, float) and value.is_integer())


def _distinct(texts: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))

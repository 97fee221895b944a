"""CSV and JSON Lines files that list images."""

import csv
import io
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

_JSON = ".jsonl", ".ndjson"
EXTENSIONS = ".csv", ".tsv", ".txt", *_JSON
MAX_BYTES = 2**31
Row = dict[str, Any]


def _column(name: str) -> str:
    return name.strip().lower()


def _json_rows(path: Path, content: str) -> Iterator[tuple[int, Row]]:
    for number, line in enumerate(io.StringIO(content, None), 1):
        if line.strip():
            try:
                yield number, {_column(name): value for name, value in json.loads(line).items()}
            except (AttributeError, json.JSONDecodeError) as error:
                raise ValueError(
                    f"{path}, line {number}: expected one JSON object a line"
                ) from error


def _csv_rows(path: Path, content: str, required: Sequence[str]) -> Iterator[tuple[int, Row]]:
    """The header is the first line that has the required columns, under any usual separator."""
    lines = io.StringIO(content, "").readlines()
    headers = (
        (
            number,
            separator,
            list(
                map(
                    _column,
                    next(csv.reader([line], delimiter=separator, skipinitialspace=True), []),
                )
            ),
        )
        for number, line in enumerate(lines[:100])
        for separator in ",;\t|"
    )
    top, separator, names = next(
        (found for found in headers if set(required) <= set(found[2])), (0, "", [])
    )
    if not names:
        raise ValueError(f"{path} has no header line with the columns {' and '.join(required)}")
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {repeated[0]!r}")
    reader = csv.reader(lines[top + 1 :], delimiter=separator, skipinitialspace=True)
    for cells in reader:
        number, cells = top + 1 + reader.line_num, [cell.strip() for cell in cells]
        if any(cells[len(names) :]):
            raise ValueError(
                f"{path}, line {number}: more cells than columns; "
                f"quote any text that holds {separator!r}"
            )
        if any(cells) and list(map(_column, cells)) != names:
            yield number, {name: cells[i] if i < len(cells) else "" for i, name in enumerate(names)}


def contents(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than a manifest's limit of {MAX_BYTES:,} bytes")
    return path.read_bytes()


def rows(path: Path, required: Sequence[str]) -> Iterator[tuple[str, Row]]:
    """Each row by lower-case column name, with its place for messages."""
    data = contents(path)
    try:
        content = data.decode(json.detect_encoding(data))
        is_json = path.suffix.lower() in _JSON or content.lstrip().startswith("{")
        for number, row in (
            _json_rows(path, content) if is_json else _csv_rows(path, content, required)
        ):
            yield f"{path}, line {number}", row
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8 ({error})"
        ) from error
    except csv.Error as error:
        raise ValueError(f"{path} is not a CSV file: {error}") from error


def text(place: str, column: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError(f"{place}: {column} must be a text, not {value!r}")
    return str(value)


def files_in(path: Path, place: str, row: Row, column: str) -> list[Path]:
    """A cell's file, or a JSON list of files. Relative paths start at the manifest."""
    cell = row.get(column)
    files = [
        path.parent / Path(text(place, column, value).replace("\\", "/")).expanduser()
        for value in (cell if isinstance(cell, list) and cell else [cell])
    ]
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{place}: no such file: {file}")
    return files


def keyed_images(path: Path) -> Iterator[tuple[str, Path]]:
    """The `image` column, under `key`, `id` or `prompt`, or else under the path as written."""
    for place, row in rows(path, ["image"]):
        column = next((name for name in ("key", "id", "prompt") if name in row), "image")
        for file in files_in(path, place, row, "image"):
            yield text(place, column, row[column]), file


def pairs(path: Path) -> dict[str, tuple[Path, list[Path]]]:
    """By `generated` without its extension. Rows that repeat it add references."""
    found: dict[str, tuple[Path, list[Path]]] = {}
    for place, row in rows(path, ["generated", "reference"]):
        name = os.path.splitext(text(place, "generated", row.get("generated")).replace("\\", "/"))[
            0
        ]
        [generated] = files_in(path, place, row, "generated")
        first, references = found.setdefault(name, (generated, []))
        if first != generated:
            raise ValueError(f"{place}: two images are named {name!r}: {first} and {generated}")
        references += files_in(path, place, row, "reference")
    if not found:
        raise ValueError(f"no pairs in {path}")
    return found

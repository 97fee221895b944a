"""CSV and JSON Lines files that list images."""

import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cige_fast.data import files

_JSON = ".jsonl", ".ndjson"
EXTENSIONS = ".csv", ".tsv", ".txt", *_JSON
IMAGE = "image", "file_name"  # the names that the images' column may have
CAPTION = "prompt", "text", "caption"
PAIR = "generated", "reference"
MAX_BYTES = 2**31
_SEPARATORS = ",;\t|"
_TITLE_LINES = 100  # at most so many lie above the header

Row = dict[str, Any]
Column = str | tuple[str, ...]  # a name, or several of which one will do


class MissingColumns(ValueError):
    """A file is not the kind of manifest that was asked for."""


class Listed(NamedTuple):
    """A row, and for each column that was asked for, its files and their paths as written."""

    place: str
    cells: Row
    files: list[list[Path]]
    written: list[list[str]]


def column_name(name: str) -> str:
    """A column's name as rows have it: in lower case, and without padding."""
    return name.strip().lower()


def column_in(row: Mapping[str, Any], column: Column) -> str:
    """The first of a column's names that a row has, or else its usual name."""
    names = _names(column)
    return next((name for name in names if name in row), names[0])


def contents(path: Path) -> bytes:
    """The bytes of a file that is within the limit for manifests."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than a manifest's limit of {MAX_BYTES:,} bytes")
    return path.read_bytes()


def rows(path: Path, required: Sequence[Column]) -> Iterator[tuple[str, Row]]:
    """Each row's place, for messages, and its cells by `column_name`."""
    data = contents(path)
    try:
        content = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8 ({error})"
        ) from error
    if path.suffix.lower() in _JSON or content.lstrip().startswith("{"):
        return _json_rows(path, content, required)
    return _csv_rows(path, content, required)


def has_columns(path: Path, required: Sequence[Column]) -> bool:
    """Whether a file is a manifest with these columns."""
    if path.suffix.lower() not in EXTENSIONS or not path.is_file():
        return False
    try:
        next(rows(path, required), None)
    except MissingColumns:
        return False
    return True


def is_pairs(path: Path) -> bool:
    """Whether a file is a manifest with the columns generated and reference."""
    return has_columns(path, PAIR)


def text(place: str, column: str, value: Any) -> str:
    """A cell that must hold a text or a whole number, as text."""
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError(f"{place}: {column} must be a text, not {value!r}")
    return str(value)


def name_of(written: str) -> str:
    """The name of an image that is listed under this path: the path without its extension."""
    path = unicodedata.normalize("NFC", written.replace("\\", "/"))
    return os.path.splitext(path)[0]


def files_in(path: Path, place: str, row: Row, column: Column) -> list[Path]:
    """A cell's file, or its JSON list of files, which must exist."""
    found = [_file(path, written) for written in _written(place, row, column)]
    _check_found([f"{place}: no such file: {file}" for file in found if not file.is_file()])
    return found


def listed_files(path: Path, columns: Sequence[Column], missing_ok: bool) -> list[Listed]:
    """All rows, with the files in `columns`. One error names all of those that do not exist."""
    listed = []
    missing: dict[Path, str] = {}
    for place, row in rows(path, columns):
        written = [_written(place, row, column) for column in columns]
        found = [[_file(path, one) for one in cell] for cell in written]
        listed.append(Listed(place, row, found, written))
        for file in (file for cell in found for file in cell):
            if not missing_ok and not file.is_file():
                missing.setdefault(file, f"{place}: no such file: {file}")
    _check_found(list(missing.values()), listed=len(listed))
    return listed


def _check_found(problems: list[str], listed: int | None = None) -> None:
    if listed is not None and len(problems) >= listed > 1:
        raise FileNotFoundError(
            f"{problems[0]}, and so on for {len(problems)} files; paths start at the manifest"
        )
    if problems:
        raise FileNotFoundError(";\n  ".join(problems))


def _names(column: Column) -> list[str]:
    return [column_name(name) for name in ([column] if isinstance(column, str) else column)]


def _has_all(found: Sequence[str], required: Sequence[Column]) -> bool:
    return all(not set(found).isdisjoint(_names(column)) for column in required)


def _listing(required: Sequence[Column]) -> str:
    return " and ".join(" or ".join(_names(column)) for column in required)


def _written(place: str, row: Row, column: Column) -> list[str]:
    name = column_in(row, column)
    cell = row.get(name)
    values = cell if isinstance(cell, list) and cell else [cell]
    return [text(place, name, value) for value in values]


def _file(path: Path, written: str) -> Path:
    """Relative paths start at the manifest."""
    return files.as_spelled_on_disk(path.parent / os.path.expanduser(written.replace("\\", "/")))


def _json_rows(path: Path, content: str, required: Sequence[Column]) -> Iterator[tuple[str, Row]]:
    is_first = True
    for number, line in enumerate(io.StringIO(content, None), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            row = {column_name(name): value for name, value in json.loads(line).items()}
        except (AttributeError, RecursionError, ValueError) as error:
            raise ValueError(f"{place}: expected one JSON object a line") from error
        if is_first and not _has_all(list(row), required):
            raise MissingColumns(f"{place} needs {_listing(required)}, and has {', '.join(row)}")
        is_first = False
        yield place, row


class _Header(NamedTuple):
    line: int  # counted from 1
    separator: str
    names: list[str]


class _BadQuotes(ValueError):
    """Quotes that no CSV writer would have written."""


def _header(path: Path, lines: Sequence[str], required: Sequence[Column]) -> _Header:
    """The first line that has the required columns, under any usual separator."""
    for number, line in enumerate(lines[:_TITLE_LINES], 1):
        start = line[: csv.field_size_limit()]
        for separator in _SEPARATORS:
            cells = next(csv.reader([start], delimiter=separator, skipinitialspace=True), [])
            names = [column_name(cell) for cell in cells]
            if not _has_all(names, required):
                continue
            if repeated := [name for name in names if name and names.count(name) > 1]:
                raise ValueError(f"{path} has two columns named {repeated[0]!r}")
            return _Header(number, separator, names)
    raise MissingColumns(f"{path} has no header line with the columns {_listing(required)}")


def _csv_rows(path: Path, content: str, required: Sequence[Column]) -> Iterator[tuple[str, Row]]:
    lines = io.StringIO(content, "").readlines()
    header = _header(path, lines, required)
    try:
        records = list(_quoted_records(path, lines, header))
    except _BadQuotes:
        if header.separator != "\t":
            raise
        # People join cells with tabs and no quoting at all, so these quotes are part of the text.
        numbered = enumerate(lines[header.line :], header.line + 1)
        records = [(number, line.split("\t")) for number, line in numbered]

    for number, record in records:
        cells = [cell.strip() for cell in record]
        if any(cells[len(header.names) :]):
            raise ValueError(
                f"{path}, line {number}: more cells than columns; "
                f"quote any text that holds {header.separator!r}"
            )
        is_header_again = [column_name(cell) for cell in cells] == header.names
        if any(cells) and not is_header_again:
            cells += [""] * (len(header.names) - len(cells))
            yield f"{path}, line {number}", dict(zip(header.names, cells, strict=False))


def _quoted_records(
    path: Path, lines: Sequence[str], header: _Header
) -> Iterator[tuple[int, list[str]]]:
    """The first line's number and the cells of each record, under CSV's rules for quotes."""
    separator = header.separator
    padding = re.compile(f'(?<=") +(?=[{re.escape(separator)}\\r\\n]|$)')
    reader = csv.reader(lines[header.line :], delimiter=separator, skipinitialspace=True)
    done = header.line
    try:
        for cells in reader:
            own = lines[done : header.line + reader.line_num]
            if '"' in own[0]:
                # The strict reader also refuses spaces after a closing quote, which are harmless.
                unpadded = [padding.sub("", line) for line in own]
                next(csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True))
            if _swallows_rows(own, header):
                raise csv.Error("the cell runs over other rows")
            yield done + 1, cells
            done += len(own)
    except csv.Error as error:
        raise _BadQuotes(
            f"{path}, line {done + 1}: a quote is left open, or text follows it ({error}); put "
            'the whole cell in quotes, and double those inside it: "a ""red"" door"'
        ) from error


def _swallows_rows(lines: Sequence[str], header: _Header) -> bool:
    """Whether a record of several lines is really rows, joined by two stray quotes."""
    if len(lines) == 1:
        return False
    image_columns = [
        {
            column
            for column, cell in enumerate(line.split(header.separator))
            if os.path.splitext(cell.strip())[1].lower() in files.EXTENSIONS
        }
        for line in lines
    ]
    return any(image_columns[0] & later for later in image_columns[1:])

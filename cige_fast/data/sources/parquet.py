"""Images in Parquet files, as bytes or as the {"bytes", "path"} cells that `datasets` writes."""

import os
import posixpath
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from cige_fast.base.extras import require
from cige_fast.data.files import StoredImage, as_spelled_on_disk, unreadable
from cige_fast.data.sources import manifest
from cige_fast.data.sources.entries import BY_FOLDER, BY_NAME, KEY_COLUMNS, Mention
from cige_fast.data.sources.spool import Spool

ENDING = ".parquet"
SPOOL_BYTES = 2**32  # after so many, a new spool begins, and the one before the last is dropped
_ROWS_AT_ONCE = 16


class _Group(NamedTuple):
    """One row group's images. `column` is the dotted path to their bytes."""

    path: Path
    column: str
    number: int


class _Unpacked(NamedTuple):
    """A row group in a spool: row i lies between `offsets[i]` and `offsets[i + 1]`."""

    spool: Spool
    offsets: list[int]


class _Unpacker:
    """Copies each row group's images to a spool when the first of them is needed.

    Parquet cannot seek to a row, and a row group may be larger than memory. This way the rows
    can be read in any order, and each group is decompressed once.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spool = Spool()
        self._groups: dict[_Group, _Unpacked | Exception] = {}

    def read(self, group: _Group, row: int) -> bytes:
        with self._lock:
            if group not in self._groups:
                self._make_room()
                self._groups[group] = self._unpack(group)
            unpacked = self._groups[group]
        if isinstance(unpacked, Exception):
            raise unreadable(f"{group.path}, row {row} of row group {group.number}", unpacked)
        start, end = unpacked.offsets[row : row + 2]
        return os.pread(unpacked.spool.file.fileno(), end - start, start)

    def _make_room(self) -> None:
        if self._spool.size >= SPOOL_BYTES:
            self._groups = {
                group: unpacked
                for group, unpacked in self._groups.items()
                if isinstance(unpacked, Exception) or unpacked.spool is self._spool
            }
            self._spool = Spool()

    def _unpack(self, group: _Group) -> _Unpacked | Exception:
        """The group's place in the spool or, if it is damaged, pyarrow's error."""
        offsets = [self._spool.size]
        with _open(group.path) as file:
            batches = file.iter_batches(
                _ROWS_AT_ONCE, row_groups=[group.number], columns=[group.column], use_threads=False
            )
            while True:
                try:
                    batch = next(batches, None)
                except (OSError, ValueError) as error:
                    return error
                if batch is None:
                    return _Unpacked(self._spool, offsets)
                for cell in batch.column(0).to_pylist():
                    data = cell["bytes"] if isinstance(cell, dict) else cell
                    self._spool.append([data or b""])
                    offsets.append(self._spool.size)


@dataclass(frozen=True, slots=True)
class _Row(StoredImage):
    """A row's image. A cell without bytes refers to the file `written`."""

    group: _Group
    row_in_group: int
    row: int
    written: str | None
    unpacker: _Unpacker = field(compare=False)

    @property
    def path(self) -> Path:
        return self.group.path

    def contents(self) -> bytes:
        if data := self.unpacker.read(self.group, self.row_in_group):
            return data
        if not self.written:
            raise unreadable(self, "its cell is empty")
        try:
            return as_spelled_on_disk(self.path.parent / self.written).read_bytes()
        except OSError as error:
            raise unreadable(f"{self.written}, which {self} refers to", error) from error

    def __str__(self) -> str:
        return f"{self.path}:{self.row}"


def mentions(paths: Sequence[Path], image: str | None, key: str | None) -> list[Mention]:
    """The rows of these files. They are named by their paths if each has its own, or numbered."""
    unpacker = _Unpacker()
    rows = []
    for path in paths:
        with _open(path) as file:
            try:
                rows += _rows(path, file, image, key, unpacker)
            except OSError as error:
                raise ValueError(f"cannot read the Parquet file {path}: {error}") from error
    names = {row.name for row in rows}
    if len(names) == len(rows) and "" not in names:
        return rows
    return [row._replace(name=str(number)) for number, row in enumerate(rows)]


def _open(path: Path) -> Any:
    library = require("pyarrow.parquet", "parquet")
    try:
        # Without a buffer's size, pyarrow reads a whole row group into memory.
        return library.ParquetFile(
            path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the Parquet file {path}: {error}") from error


def _rows(
    path: Path, file: Any, image: str | None, key: str | None, unpacker: _Unpacker
) -> list[Mention]:
    leaves = {leaf.path: leaf for leaf in map(file.schema.column, range(len(file.schema)))}
    of_bytes = [
        name
        for name, leaf in leaves.items()
        if leaf.physical_type == "BYTE_ARRAY"
        and leaf.logical_type.type == "NONE"
        and not leaf.max_repetition_level
    ]
    bytes_column = _image_column(path, of_bytes, image)
    top = bytes_column.removesuffix(".bytes")
    wanted = {*KEY_COLUMNS, manifest.column_name(key or "")}
    columns = file.schema_arrow.names
    text_columns = [name for name in columns if manifest.column_name(name) in wanted]
    known_keys = {BY_NAME, BY_FOLDER, *manifest.CAPTION, *map(manifest.column_name, columns)}
    if key and manifest.column_name(key) not in known_keys:
        raise ValueError(f"--key {key}: {path} has only the columns {', '.join(columns)}")
    path_columns = [f"{top}.path"] if f"{top}.path" in leaves else []

    found: list[Mention] = []
    for number in range(file.num_row_groups):
        group = _Group(path, bytes_column, number)
        table = file.read_row_group(number, text_columns + path_columns, use_threads=False)
        records = table.to_pylist() if table.num_columns else None
        for row_in_group in range(file.metadata.row_group(number).num_rows):
            record = records[row_in_group] if records else {}
            written = (record.get(top) or {}).get("path")
            item = _Row(group, row_in_group, len(found), written, unpacker)
            cells = {manifest.column_name(name): record[name] for name in text_columns}
            name = posixpath.basename(manifest.name_of(written or ""))
            found.append(Mention(item, name, cells))
    return found


def _image_column(path: Path, of_bytes: list[str], image: str | None) -> str:
    """Among the columns of bytes: the one named `image` or "image", or else the only one."""
    by_name = {manifest.column_name(column.removesuffix(".bytes")): column for column in of_bytes}
    wanted = manifest.column_name(image or "image")
    if wanted in by_name:
        return by_name[wanted]
    if not by_name:
        raise ValueError(f"{path} has no column of image bytes")
    if image is None and len(by_name) == 1:
        return of_bytes[0]
    raise ValueError(
        f"{path} has images in the columns {', '.join(by_name)}; choose one with --image-field"
    )

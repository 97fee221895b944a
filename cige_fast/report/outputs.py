"""The guard that keeps a job from writing over someone's other files, or over another job."""

import codecs
import contextlib
import csv
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cige_fast.base import ranks, storage

Recogniser = Callable[[Path], bool]  # whether an existing file is an earlier result of ours
_HEAD_BYTES = 4096
_MAX_JSON_BYTES = 2**30


@dataclass(frozen=True)
class Kind:
    """What a job writes.

    Args:
        about: completes "it is not ...", such as "a table of scores".
        recognisers: for each ending that the file may have, in lower case, the test of an earlier
            result. The ending "" stands for any.
    """

    about: str
    recognisers: Mapping[str, Recogniser]


@contextlib.contextmanager
def claim(path: storage.PathLike | None, kind: Kind) -> Iterator[None]:
    """Holds the file that a job will write. It fails now, rather than after the job, if it must.

    The file must be new, empty or an earlier result of this `kind`, in a folder that can be
    written, and no other job may hold it. Every rank may call this. None claims nothing.
    """
    if path is None:
        yield
        return
    file = Path(path)
    recognise = kind.recognisers.get(file.suffix.lower(), kind.recognisers.get(""))
    if recognise is None:
        raise ValueError(f"{path} must end in {' or '.join(kind.recognisers)}")
    if file.exists():
        is_replaceable = file.is_file() and (not file.stat().st_size or _passes(recognise, file))
        if not is_replaceable:
            raise FileExistsError(f"{path} exists and is not {kind.about}; choose another name")
    if ranks.rank() > 0:
        yield
        return
    with storage.reserved(path):
        with storage.workspace(path):
            pass  # which clears what a killed run left
        yield


@contextlib.contextmanager
def claim_folder(path: storage.PathLike, about: str, recognise: Recogniser) -> Iterator[None]:
    """Like `claim`, for a folder that a job writes in and a rerun continues in. It is made.

    For a folder that appears whole or not at all, there is `storage.new_folder`.
    """
    folder = Path(path)
    if folder.exists():
        is_usable = folder.is_dir() and (_looks_empty(folder) or _passes(recognise, folder))
        if not is_usable:
            raise FileExistsError(f"{path} exists and is not {about}; choose another name")
    if ranks.rank() > 0:
        yield
        return
    with storage.reserved(path, inside=True), storage.naming_write_errors(path, folder):
        yield


def stored(kind: str) -> Kind:
    """The files that `storage.save` writes with this `kind`, such as "index" or "bank"."""
    return Kind(f"a cige_fast {kind} file", {"": lambda path: storage.holds(path, kind)})


def json_with(*keys: str) -> Recogniser:
    """Recognises a JSON object with all these keys. A "signature" must be a reward's."""

    def recognise(path: Path) -> bool:
        if path.stat().st_size > _MAX_JSON_BYTES:
            return False
        found = json.loads(path.read_bytes())
        if not isinstance(found, dict) or not set(keys) <= found.keys():
            return False
        return "signature" not in keys or str(found["signature"]).startswith("cige_fast:")

    return recognise


def csv_headed(*headers: Sequence[str]) -> Recogniser:
    """Recognises a CSV file that has a byte-order mark, as ours do, and one of these headers."""

    def recognise(path: Path) -> bool:
        line = _head(path).splitlines()[0]
        found = next(csv.reader([line.decode("utf-8-sig")]), [])
        return line.startswith(codecs.BOM_UTF8) and found in [list(header) for header in headers]

    return recognise


def marked(mark: str) -> Recogniser:
    """Recognises a text file that has `mark` near its start."""
    return lambda path: mark.encode() in _head(path)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _looks_empty(folder: Path) -> bool:
    return all(entry.name.startswith(".") for entry in folder.iterdir())


def _passes(recognise: Recogniser, path: Path) -> bool:
    try:
        return recognise(path)
    except (OSError, RecursionError, ValueError, csv.Error):
        return False

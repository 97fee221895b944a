"""Writing files and folders atomically, and the versioned safetensors files that we store."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import safetensors

if TYPE_CHECKING:  # listing a source needs this module, and no torch
    from torch import Tensor

PathLike = str | os.PathLike[str]
_DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP  # as on some clusters' file systems


def _write_error(path: PathLike, number: int) -> OSError:
    reason = os.strerror(number)
    if number == errno.EEXIST:  # from making a folder
        reason = "a file is in the place of its folder"
    error = type(OSError(number, reason))(f"cannot write {path}: {reason}")
    error.errno = number
    return error


@contextlib.contextmanager
def naming_write_errors(path: PathLike, inside: Path | None = None) -> Iterator[None]:
    """Turns a failure to write into one line with `path`, the name that the user knows.

    Args:
        path: what is being written.
        inside: if the block also reads, the folder that it writes in. An error about another file
            then passes as it is.
    """
    try:
        yield
    except safetensors.SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        if number is None:
            raise
        raise _write_error(path, int(number[1])) from error
    except OSError as error:
        is_ours = inside is None or str(error.filename).startswith(str(inside))
        if error.errno is None or not (is_ours or error.errno in _DISK_ERRORS):
            raise
        raise _write_error(path, error.errno) from error


def _beside(path: PathLike, ending: str) -> Path:
    """A hidden name next to `path`. Every run finds the same one, and it is never too long."""
    target = Path(path).resolve()
    label = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    return target.parent / f".cige-{label}.{ending}"


def _acquire(lock: Path, wait: bool) -> int:
    """The descriptor of a lock file that this call holds. A kill releases it."""
    while True:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                os.close(descriptor)
                raise
        # The last holder removes the file, and a lock on a removed file excludes nobody.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), lock.stat()):
                return descriptor
        os.close(descriptor)


@contextlib.contextmanager
def _locked(path: PathLike, lock: Path, wait: bool) -> Iterator[None]:
    with naming_write_errors(path):
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = _acquire(lock, wait)
        except BlockingIOError:
            raise FileExistsError(
                f"another run is writing {path}; wait for it, or choose another name"
            ) from None
    try:
        yield
    finally:
        lock.unlink(missing_ok=True)
        os.close(descriptor)


def reserved(path: PathLike, *, inside: bool = False) -> contextlib.AbstractContextManager[None]:
    """Holds `path` for one job: meanwhile, it is an error for another to reserve it.

    The lock lies beside `path`, or `inside` it, if that is a folder that the job writes in.
    """
    lock = Path(path, ".lock") if inside else _beside(path, "lock")
    return _locked(path, lock, wait=False)


@contextlib.contextmanager
def workspace(path: PathLike) -> Iterator[Path]:
    """An empty hidden folder beside `path`, in which to prepare it, and which is then removed.

    Writers of one path take turns, and each clears what a killed one left.
    """
    folder = _beside(path, "tmp")
    with _locked(path, _beside(path, "tmp.lock"), wait=True), naming_write_errors(path, folder):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path, which takes the place of `path` if the block finishes."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    with workspace(path) as folder:
        temporary = folder / "new"
        temporary.touch()
        mode = (target if target.exists() else temporary).stat().st_mode
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        temporary.replace(target)


@contextlib.contextmanager
def new_folder(path: PathLike) -> Iterator[Path]:
    """A temporary folder, which becomes `path` if the block finishes."""
    target = Path(path).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(
            f"{path} exists and is not an empty folder; remove it or choose another name"
        )
    with reserved(path), workspace(path) as folder:
        temporary = folder / "new"
        temporary.mkdir()
        yield temporary
        try:
            temporary.replace(target)
        except OSError as error:
            kept = temporary.replace(f"{target}.{uuid.uuid4().hex[:8]}")
            raise OSError(
                f"cannot write {path}: {error.strerror}; the result is in {kept}"
            ) from error


def digest(tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> str:
    """SHA-256 of the settings and of each tensor's name, type, shape and bytes."""
    arrays = {name: tensors[name].contiguous().numpy() for name in sorted(tensors)}
    layout = [[name, array.dtype.name, array.shape] for name, array in arrays.items()]
    total = hashlib.sha256(json.dumps([settings, layout], sort_keys=True).encode())
    for array in arrays.values():
        total.update(array.data)
    return total.hexdigest()


def file_digest(path: Path) -> str:
    """SHA-256 of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def folder_digests(folder: Path) -> dict[str, str]:
    """`file_digest` of each file in a folder that is not hidden, by its name."""
    files = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
    return {path.name: file_digest(path) for path in files}


class Stored(NamedTuple):
    """What `save` was given, and its `digest`."""

    tensors: dict[str, Tensor]
    settings: dict[str, Any]
    digest: str


def save(
    path: PathLike,
    kind: str,
    version: int,
    tensors: Mapping[str, Tensor],
    settings: Mapping[str, Any],
    notes: Mapping[str, str] | None = None,
) -> None:
    """Writes tensors and JSON settings with their digest. `notes` are metadata outside it."""
    from safetensors.torch import save_file

    metadata = {
        **(notes or {}),
        "format": f"cige_fast.{kind}",
        "format_version": str(version),
        "settings": json.dumps(settings, sort_keys=True),
        "sha256": digest(tensors, settings),
    }
    packed = {name: tensor.contiguous() for name, tensor in tensors.items()}
    with replacing(path) as temporary:
        save_file(packed, temporary, metadata)


def load(path: PathLike, kind: str, version: int, *, mapped: bool = False) -> Stored:
    """The contents of a file that `save` wrote with this `kind` and `version`, verified.

    The tensors are copies, unless they are `mapped`; then they change if the file does.
    """
    if Path(path).is_dir():
        raise ValueError(f"{path} is a folder, not a cige_fast {kind} file")
    Path(path).open("rb").close()  # safetensors calls every file that it cannot open missing
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata, kind, version)
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        if not mapped:
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        settings = json.loads(metadata["settings"])
        intact = digest(tensors, settings) == metadata["sha256"]
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is truncated, or not a cige_fast {kind} file: {error}") from error
    if not intact:
        raise ValueError(f"the {kind} file {path} is damaged: its checksum does not match")
    return Stored(tensors, settings, metadata["sha256"])


def _check_format(path: PathLike, metadata: Mapping[str, str], kind: str, version: int) -> None:
    if metadata.get("format") != f"cige_fast.{kind}":
        raise ValueError(f"{path} is not a cige_fast {kind} file")
    if metadata.get("format_version") != str(version):
        raise ValueError(
            f"{path} has {kind} format version {metadata.get('format_version')}, and this "
            f"release reads version {version}; upgrade cige_fast"
        )


def metadata_of(path: PathLike) -> dict[str, str]:
    """The metadata of a safetensors file, with `save`'s notes; nothing for any other path."""
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            return file.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return {}


def holds(path: PathLike, kind: str) -> bool:
    """Whether `path` is a file that `save` wrote with this `kind`."""
    return metadata_of(path).get("format") == f"cige_fast.{kind}"

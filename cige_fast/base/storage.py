"""Versioned safetensors files, written atomically."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

PathLike = str | os.PathLike[str]


def temporary_name(folder: Path) -> Path:
    return folder / f".{uuid.uuid4().hex}.tmp"


def remove_temporaries(folder: Path) -> None:
    """Those that a killed process left."""
    for left in folder.glob(f".{'[0-9a-f]' * 32}.tmp"):
        shutil.rmtree(left) if left.is_dir() else left.unlink()


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path, which takes the place of `path` if the block finishes."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_name(target.parent)
    try:
        temporary.touch()
        mode = (target if target.exists() else temporary).stat().st_mode
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: PathLike) -> Iterator[Path]:
    """A temporary folder, which becomes `path` if the block finishes."""
    target = Path(path).resolve()
    if target.exists() and any(target.iterdir()):
        raise FileExistsError(f"{path} exists and is not empty; remove it or choose another name")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as parent:
        (temporary := Path(parent, "new")).mkdir()
        yield temporary
        try:
            temporary.replace(target)
        except OSError as error:
            kept = temporary.replace(f"{target}.{uuid.uuid4().hex[:8]}")
            raise OSError(f"cannot write {path} ({error}); the result is in {kept}") from error


def digest(tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> str:
    """SHA-256 of the settings and of each tensor's name, type, shape and bytes."""
    arrays = {name: tensors[name].contiguous().numpy() for name in sorted(tensors)}
    layout = [[name, array.dtype.name, array.shape] for name, array in arrays.items()]
    total = hashlib.sha256(json.dumps([settings, layout], sort_keys=True).encode())
    for array in arrays.values():
        total.update(array.data)
    return total.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def folder_digests(folder: Path) -> dict[str, str]:
    files = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
    return {path.name: file_digest(path) for path in files}


def save(
    path: PathLike,
    kind: str,
    version: int,
    tensors: Mapping[str, Tensor],
    settings: Mapping[str, Any],
) -> None:
    metadata = {
        "format": f"cige_fast.{kind}",
        "format_version": str(version),
        "settings": json.dumps(settings, sort_keys=True),
        "sha256": digest(tensors, settings),
    }
    with replacing(path) as temporary:
        packed = {name: tensor.contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(packed, temporary, metadata)


def load(path: PathLike, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any], str]:
    """A file's memory-mapped tensors, its settings and its digest, which is verified."""
    if Path(path).is_dir():
        raise ValueError(f"{path} is a folder, not a cige_fast {kind} file")
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"cige_fast.{kind}":
                raise ValueError(f"{path} is not a cige_fast {kind} file")
            if metadata.get("format_version") != str(version):
                raise ValueError(
                    f"{path} has {kind} format version {metadata.get('format_version')}, and this "
                    f"release reads version {version}; upgrade cige_fast"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        settings = json.loads(metadata["settings"])
        intact = digest(tensors, settings) == metadata["sha256"]
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is truncated, or not a cige_fast {kind} file: {error}") from error
    if not intact:
        raise ValueError(f"the {kind} file {path} is damaged: its checksum does not match")
    return tensors, settings, metadata["sha256"]


def holds(path: PathLike, kind: str) -> bool:
    """Whether `path` is a file that `save` wrote with this `kind`."""
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            return (file.metadata() or {}).get("format") == f"cige_fast.{kind}"
    except (OSError, safetensors.SafetensorError):
        return False

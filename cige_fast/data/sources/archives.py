"""Images inside `.npz` sample batches and WebDataset tar shards, read one at a time."""

import gzip
import io
import math
import os
import shutil
import struct
import tarfile
import tempfile
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from cige_fast.data.files import EXTENSIONS, StoredImage, read_image

BATCH = ".npz"
SHARDS = ".tar", ".tar.gz", ".tgz"


@dataclass(frozen=True, eq=False)
class _Bytes:
    """A file that threads read at any offset. Compressed ones are unpacked first."""

    path: Path
    unpacked: IO[bytes] | None = None

    @classmethod
    def unpack(cls, path: Path, stream: IO[bytes] | gzip.GzipFile) -> "_Bytes":
        file = tempfile.TemporaryFile()  # noqa: SIM115
        shutil.copyfileobj(stream, file)
        file.seek(0)
        return cls(path, file)

    def read(self, offset: int, size: int) -> bytes:
        if self.unpacked:
            return os.pread(self.unpacked.fileno(), size, offset)
        with self.path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)


@dataclass(frozen=True, slots=True)
class _Member(StoredImage):
    archive: _Bytes
    name: str
    offset: int
    size: int
    shape: tuple[int, ...] | None = None  # of raw pixels; None for an image file

    @property
    def path(self) -> Path:
        return self.archive.path

    def read(self) -> np.ndarray:
        data = self.archive.read(self.offset, self.size)
        if len(data) < self.size:
            raise ValueError(f"cannot read the image {self}: the file is truncated")
        if self.shape is None:
            return read_image(io.BytesIO(data), str(self))
        return np.broadcast_to(
            np.frombuffer(data, np.uint8).reshape(self.shape), (*self.shape[:2], 3)
        )

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"


def batch_images(path: Path) -> list[StoredImage]:
    """The rows of `arr_0`, which holds uint8 [N, H, W, 3]."""
    try:
        with zipfile.ZipFile(path) as batch, batch.open("arr_0.npy") as array:
            old = np.lib.format.read_magic(array) == (1, 0)
            shape, fortran, dtype = (
                np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            )(array)
            if dtype != np.uint8 or fortran or len(shape) != 4 or shape[3] not in (1, 3):
                raise ValueError(
                    f"arr_0 must be C-ordered uint8 [N, H, W, 3], not {dtype} {list(shape)}"
                )
            entry, size = batch.getinfo("arr_0.npy"), math.prod(shape[1:])
            if not size or entry.file_size - array.tell() != shape[0] * size:
                raise ValueError(f"arr_0 does not hold the pixels of its shape {list(shape)}")
            if entry.compress_type == zipfile.ZIP_STORED:
                data = _Bytes(path)
                # An entry's 30-byte header ends in the lengths of the two fields after it.
                start = (
                    entry.header_offset
                    + 30
                    + sum(struct.unpack("<2H", data.read(entry.header_offset + 26, 4)))
                    + array.tell()
                )
            else:
                data, start = _Bytes.unpack(path, array), 0
    except (KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"cannot read the sample batch {path}: {error}") from error
    return [_Member(data, str(row), start + row * size, size, shape[1:]) for row in range(shape[0])]


def shard_images(path: Path) -> list[tuple[str, StoredImage]]:
    """The image members, by their names without the extension."""
    found: list[tuple[str, StoredImage]] = []
    try:
        data = _Bytes(path)
        if path.suffix.lower() != ".tar":
            with gzip.open(path) as stream:
                data = _Bytes.unpack(path, stream)
        with tarfile.open(path, "r:", data.unpacked) as shard:
            for member in shard:
                name = PurePosixPath(member.name)
                if name.suffix.lower() in EXTENSIONS and not any(
                    part.startswith(".") for part in name.parts
                ):
                    if not member.isfile() or member.issparse():
                        raise tarfile.ReadError(f"{member.name} is a link, or not a plain file")
                    found.append(
                        (
                            str(name.with_suffix("")),
                            _Member(data, member.name, member.offset_data, member.size),
                        )
                    )
            # tarfile takes a damaged or missing header for the end of the archive.
            if data.read(shard.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is truncated or damaged")
    except (EOFError, KeyError, gzip.BadGzipFile, tarfile.TarError, zlib.error) as error:
        raise ValueError(f"cannot read the shard {path}: {error}") from error
    return found

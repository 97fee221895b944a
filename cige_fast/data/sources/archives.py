"""Images inside `.npz` sample batches and WebDataset tar shards, read one at a time."""

import gzip
import math
import os
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import numpy as np

from cige_fast.data.files import EXTENSIONS, StoredImage, unreadable
from cige_fast.data.sources.entries import Mention
from cige_fast.data.sources.spool import Spool

BATCH = ".npz"
SHARDS = ".tar", ".tar.gz", ".tgz"
ALL_IMAGES = "all"  # as the image field: a plain archive of pictures, whose names may have dots
_CAPTION = "txt"
_CHUNK_BYTES = 2**20
_ZIP_HEADER = struct.Struct("<26x2H")  # ends in the lengths of the two fields that follow it


class _Bytes(NamedTuple):
    """The bytes of the archive at `path`: in that file, or unpacked in a spool from `start`."""

    path: Path
    spool: Spool | None = None
    start: int = 0

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        if self.spool:
            count = os.preadv(self.spool.file.fileno(), [data], self.start + offset)
        else:
            with self.path.open("rb", buffering=0) as file:
                count = os.preadv(file.fileno(), [data], offset)
        del data[count:]
        return data


@dataclass(frozen=True, slots=True)
class _Member(StoredImage):
    """An image file in a shard or, with a `shape`, a row of raw pixels in a batch."""

    file: Path
    name: str
    offset: int
    size: int
    archive: _Bytes = field(compare=False)
    shape: tuple[int, ...] | None = None

    @property
    def path(self) -> Path:
        return self.file

    def contents(self) -> bytearray:
        try:
            data = self.archive.read(self.offset, self.size)
        except OSError as error:
            raise unreadable(self, error) from error
        if len(data) < self.size:
            raise unreadable(self, "the file is truncated")
        return data

    def read(self) -> np.ndarray:
        if self.shape is None:
            return StoredImage.read(self)
        pixels = np.frombuffer(self.contents(), np.uint8).reshape(self.shape)
        return pixels if self.shape[2] == 3 else pixels.repeat(3, axis=2)

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"


def _chunks(stream: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    while chunk := stream.read(_CHUNK_BYTES):
        yield chunk


def batch_images(path: Path, spool: Spool) -> list[StoredImage]:
    """The rows of `arr_0`, which holds uint8 [N, H, W, 3]. Its checksum is verified."""
    try:
        with zipfile.ZipFile(path) as batch, batch.open("arr_0.npy") as array:
            entry = batch.getinfo("arr_0.npy")
            count, *shape = _batch_shape(array)
            size = math.prod(shape)
            if not size or entry.file_size - array.tell() != count * size:
                raise ValueError(f"arr_0 does not hold the pixels of its shape {[count, *shape]}")
            if entry.compress_type == zipfile.ZIP_STORED:
                data = _Bytes(path)
                lengths = _ZIP_HEADER.unpack(data.read(entry.header_offset, _ZIP_HEADER.size))
                start = entry.header_offset + _ZIP_HEADER.size + sum(lengths) + array.tell()
                for _ in _chunks(array):
                    pass  # zipfile compares the checksum at the end
            else:
                data = _Bytes(path, spool, spool.append(_chunks(array)))
                start = 0
    except KeyError as error:
        raise ValueError(f"cannot read the sample batch {path}: it has no array arr_0") from error
    except (EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"the sample batch {path} is damaged: {error}") from error
    except ValueError as error:
        raise ValueError(f"cannot read the sample batch {path}: {error}") from error
    return [
        _Member(path, str(row), start + row * size, size, archive=data, shape=tuple(shape))
        for row in range(count)
    ]


def _batch_shape(array: IO[bytes]) -> tuple[int, ...]:
    if np.lib.format.read_magic(array) == (1, 0):
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(array)
    else:
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(array)
    if dtype != np.uint8 or is_fortran or len(shape) != 4 or shape[3] not in (1, 3):
        raise ValueError(f"arr_0 must be C-ordered uint8 [N, H, W, 3], not {dtype} {list(shape)}")
    return shape


@dataclass
class _Sample:
    """The members of a shard that share a key. An image's ending is all after the first dot."""

    key: str
    images: dict[str, _Member] = field(default_factory=dict)
    caption: _Member | None = None


def shard_samples(path: Path, image: str | None, spool: Spool) -> list[Mention]:
    """Each sample's image and caption. `image` is the ending to take, by default the plain one."""
    members = _shard_members(path, spool)
    if image == ALL_IMAGES:
        pictures = (member for member in members if not member.name.lower().endswith(_CAPTION))
        return [Mention(picture, os.path.splitext(picture.name)[0]) for picture in pictures]

    samples = _samples(members)
    # A mask is a mask even in a sample that has lost its picture.
    companions = {
        ending
        for sample in samples
        if len(sample.images) > 1
        for ending in sample.images
        if "." in ending
    }
    mentions = []
    for sample in samples:
        ending = _chosen_ending(path, sample, image, companions)
        cells = {}
        if sample.caption:
            cells["caption"] = sample.caption.contents().decode("utf-8-sig", "replace")
        mentions.append(Mention(sample.images[ending], sample.key, cells))
    return mentions


def _samples(members: list[_Member]) -> list[_Sample]:
    """The samples that have an image, in the order of their first members."""
    samples = []
    latest: dict[str, _Sample] = {}
    for member in members:
        folder, slash, base = member.name.rpartition("/")
        stem, _, ending = base.partition(".")
        key = folder + slash + stem
        ending = ending.lower()
        if key not in latest or ending in latest[key].images:  # joined shards may repeat a key
            latest[key] = _Sample(key)
            samples.append(latest[key])
        if ending == _CAPTION:
            latest[key].caption = member
        elif not ending.endswith(_CAPTION):
            latest[key].images[ending] = member
    return [sample for sample in samples if sample.images]


def _chosen_ending(path: Path, sample: _Sample, image: str | None, companions: set[str]) -> str:
    endings = list(sample.images)
    if image is not None:
        wanted = image.lower().lstrip(".")
        chosen = [ending for ending in endings if wanted in (ending, ending.rpartition(".")[0])]
    elif len(endings) == 1:
        chosen = [ending for ending in endings if ending not in companions]
    else:
        chosen = [ending for ending in endings if "." not in ending]
    if len(chosen) != 1:
        raise ValueError(
            f"{path}: the sample {sample.key!r} has {' and '.join(endings)}, and no single "
            f"{image or 'plain'} image; choose an ending with --image-field, or give "
            f"--image-field {ALL_IMAGES} if every member is a picture of its own"
        )
    return chosen[0]


def _shard_members(path: Path, spool: Spool) -> list[_Member]:
    """The images and texts of a shard, which must be whole."""
    members = []
    try:
        data = _Bytes(path)
        if path.suffix.lower() != ".tar":
            with gzip.open(path) as stream:
                data = _Bytes(path, spool, spool.append(_chunks(stream)))
            spool.file.seek(data.start)
        with tarfile.open(path, "r:", spool.file if data.spool else None) as shard:
            for info in shard:
                name = PurePosixPath(info.name)
                is_wanted = name.suffix.lower() in EXTENSIONS or name.suffix.lower() == ".txt"
                is_hidden = any(part.startswith(".") for part in name.parts)
                if not is_wanted or is_hidden or info.isdir():
                    continue
                if not info.isfile() or info.issparse():
                    raise tarfile.ReadError(f"{info.name} is a link, or not a plain file")
                offset = info.offset_data - data.start
                members.append(_Member(path, str(name), offset, info.size, archive=data))
            # tarfile takes a damaged or missing header for the end of the archive.
            if data.read(shard.offset - data.start, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is truncated or damaged")
    except (EOFError, KeyError, gzip.BadGzipFile, tarfile.TarError, zlib.error) as error:
        raise ValueError(f"cannot read the shard {path}: {error}") from error
    return members

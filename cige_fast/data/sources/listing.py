"""From a path or a pattern to the images that it stands for."""

import collections
import glob
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import braceexpand

from cige_fast.base.storage import PathLike
from cige_fast.data.files import EXTENSIONS, as_spelled_on_disk
from cige_fast.data.sources import archives, manifest, parquet
from cige_fast.data.sources.entries import KEY_COLUMNS, Item, Mention, Source, collect
from cige_fast.data.sources.spool import Spool

_METADATA = "metadata.jsonl", "metadata.csv"  # of a Hugging Face image folder
_UNREAD_FORMATS = ".jxl", ".exr", ".hdr", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".qoi"


def read_source(
    source: PathLike, *, key: str | None = None, image: str | None = None, missing_ok: bool = False
) -> Source:
    """Lists a folder, an image, an `.npz` batch, a tar shard, a Parquet file or a manifest.

    Args:
        source: its path, or a pattern with `*`, `?` or braces for several files or folders.
        key: the column that the images are filed under, or "name", "folder" or "caption".
        image: the column that has the images, or their ending in a shard's samples.
        missing_ok: whether a manifest may list files that do not exist. Reading them then fails.
    """
    typed = os.fspath(source)
    path = as_spelled_on_disk(Path(typed))
    if path.is_dir():
        return _from_files(typed, list(_walk(path)), path, key, image, missing_ok)
    if path.is_file() and path.suffix.lower() in manifest.EXTENSIONS:
        return _from_manifest(typed, path, key, image, missing_ok)
    if path.exists() and not _is_archive(path):
        return collect(typed, [Mention(path, path.stem)], key)
    matches = [path] if path.exists() else _matches(typed)
    root = Path(os.path.commonpath([match.parent for match in matches]))
    files = [file for match in matches for file in (_walk(match) if match.is_dir() else [match])]
    return _from_files(typed, list(dict.fromkeys(files)), root, key, image, missing_ok)


def list_images(source: PathLike) -> list[Item]:
    """The images of whatever `read_source` takes, each once."""
    return read_source(source).items


def _note(message: str) -> None:
    print(f"cige: {message}", file=sys.stderr)


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files in and below a folder, sorted. Hidden ones are passed over."""
    real = folder.resolve()
    if real in above:  # it is a link back up
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, above | {real})
        else:
            yield folder / entry.name


def _matches(pattern: str) -> list[Path]:
    """What a pattern finds. Each of its braces' alternatives must find something."""
    try:
        alternatives = braceexpand.braceexpand(pattern, escape=False)
    except ValueError:  # a lone brace is part of the name
        alternatives = iter([pattern])
    matches = []
    for alternative in alternatives:
        exact = as_spelled_on_disk(Path(alternative))
        found = [exact] if exact.exists() else sorted(map(Path, glob.glob(alternative)))
        if not found:
            raise FileNotFoundError(f"no such file or folder: {alternative}")
        matches += found
    return matches


def _is_archive(file: Path) -> bool:
    return file.name.lower().endswith((*archives.SHARDS, archives.BATCH, parquet.ENDING))


def _name_of(file: Path, root: Path) -> str:
    return "/".join((*file.parts[len(root.parts) : -1], file.stem))


def _from_files(
    typed: str,
    files: Sequence[Path],
    root: Path,
    key: str | None,
    image: str | None,
    missing_ok: bool,
) -> Source:
    """The image files among `files`, or else the images in the archives among them."""
    loose = [file for file in files if file.suffix.lower() in EXTENSIONS]
    packed = [file for file in files if _is_archive(file)]
    if unread := [file for file in files if file.suffix.lower() in _UNREAD_FORMATS]:
        _note(f"passing over {len(unread)} file(s) of unread formats, such as {unread[0]}")
    if loose:
        if packed:
            _note(
                f"reading the {len(loose)} image files in {typed}, "
                f"and not its archives, such as {packed[0].name}"
            )
        tables = [file for file in files if file.name in _METADATA]
        return collect(typed, _loose_mentions(loose, tables, root, image, missing_ok), key)

    # Parquet files beside shards describe those, as img2dataset writes them.
    others = [file for file in packed if file.suffix.lower() != parquet.ENDING]
    if packed and not others:
        return collect(typed, parquet.mentions(packed, image, key), key, is_table=True)
    spool = Spool()
    mentions = []
    for file in others:
        if file.suffix.lower() == archives.BATCH:
            prefix = f"{_name_of(file, root)}/" if len(others) > 1 else ""
            rows = archives.batch_images(file, spool)
            mentions += [Mention(item, f"{prefix}{row}") for row, item in enumerate(rows)]
        else:
            mentions += archives.shard_samples(file, image, spool)
    return collect(typed, mentions, key, usual_keys=())


def _loose_mentions(
    files: Sequence[Path], tables: Sequence[Path], root: Path, image: str | None, missing_ok: bool
) -> list[Mention]:
    """Image files. In a folder with a Hugging Face metadata file, those that it lists."""
    wanted = ("file_name",) if image is None else (image, f"{image}_file_name")
    mentions = []
    described = set()
    known = set()
    for table in tables:
        if table.parent not in described and manifest.has_columns(table, [wanted]):
            described.add(table.parent)
            for listed in manifest.listed_files(table, [wanted], missing_ok):
                for file in listed.files[0]:
                    name = os.path.splitext(os.path.relpath(file, root))[0]
                    mentions.append(Mention(file, name, listed.cells, listed.place))
                    known.add(os.path.abspath(file))
    if not described:
        return [Mention(file, _name_of(file, root)) for file in files]

    unlisted = []
    for file in files:
        if described.isdisjoint(file.parents):
            mentions.append(Mention(file, _name_of(file, root)))
        elif os.path.abspath(file) not in known:
            unlisted.append(file)
    if unlisted:
        _note(f"passing over {len(unlisted)} image(s) not in the metadata, such as {unlisted[0]}")
    return mentions


def _from_manifest(
    typed: str, path: Path, key: str | None, image: str | None, missing_ok: bool
) -> Source:
    wanted = manifest.IMAGE if image is None else (image,)
    mentions = []
    column = wanted[0]
    for listed in manifest.listed_files(path, [wanted], missing_ok):
        column = manifest.column_in(listed.cells, wanted)
        for file, written in zip(listed.files[0], listed.written[0], strict=True):
            cells = {**listed.cells, column: written}
            mentions.append(Mention(file, manifest.name_of(written), cells, listed.place))

    # Files that differ only in their extensions keep them in their names.
    files_named = collections.defaultdict(set)
    for mention in mentions:
        files_named[mention.name].add(mention.item)
    for number, mention in enumerate(mentions):
        if len(files_named[mention.name]) > 1:
            mentions[number] = mention._replace(name=mention.name + Path(str(mention.item)).suffix)
    usual_keys = (*KEY_COLUMNS, column)
    return collect(typed, mentions, key, usual_keys=usual_keys, is_manifest=True, is_table=True)

"""Named images from folders, sample batches, shards and manifests."""

import glob
import os
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from cige_fast.base.storage import PathLike
from cige_fast.data.files import EXTENSIONS, StoredImage
from cige_fast.data.sources import archives, manifest

Item = Path | StoredImage
Named = list[tuple[str, Item]]


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """The files in and below a folder, sorted; hidden ones are passed over."""
    real, found = folder.resolve(), []
    if real not in above:  # or it is a link back up
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if not entry.name.startswith("."):
                found += (
                    _walk(folder / entry.name, above | {real})
                    if entry.is_dir()
                    else [folder / entry.name]
                )
    return found


def _named(paths: Sequence[Path], root: Path) -> Named:
    named: Named = []
    for path in paths:
        name = "/".join((*path.parts[len(root.parts) : -1], path.stem))
        if path.name.lower().endswith(archives.SHARDS):
            named += archives.shard_images(path)
        elif path.suffix.lower() == archives.BATCH:
            prefix = f"{name}/" if len(paths) > 1 else ""
            named += [
                (f"{prefix}{row}", image) for row, image in enumerate(archives.batch_images(path))
            ]
        else:
            named.append((name, path))
    return named


def list_source(source: PathLike, distinct: bool = False) -> Named:
    """The images of a folder, an image, an `.npz` batch, a tar shard, a pattern or a manifest.

    With `distinct`, only a manifest may give two images one name.
    """
    path = Path(source)
    if path.is_dir():
        files = _walk(path)
        loose = [file for file in files if file.suffix.lower() in EXTENSIONS]
        packed = [
            file for file in files if file.name.lower().endswith((*archives.SHARDS, archives.BATCH))
        ]
        if loose and packed:
            print(
                f"cige: reading the {len(loose)} image files in {path}, "
                f"and not its archives, such as {packed[0].name}",
                file=sys.stderr,
            )
        named = _named(loose or packed, path)
    elif path.suffix.lower() in manifest.EXTENSIONS:
        named, distinct = list(manifest.keyed_images(path)), False
    elif path.exists():
        named = _named([path], path.parent)
    elif matches := sorted(map(Path, glob.glob(os.fspath(source)))):
        named = _named(matches, Path(os.path.commonpath([match.parent for match in matches])))
    else:
        raise FileNotFoundError(f"no such file or folder: {path}")
    if not named:
        raise ValueError(f"no images in {path}")
    # macOS and Linux spell accents differently.
    named = [(unicodedata.normalize("NFC", name), item) for name, item in named]
    return list(_by_name(named).items()) if distinct else named


def list_images(source: PathLike) -> list[Item]:
    return [item for _, item in list_source(source)]


def _by_name(named: Named) -> dict[str, Item]:
    items: dict[str, Item] = {}
    for name, item in named:
        if items.setdefault(name, item) is not item:
            raise ValueError(f"two images are named {name!r}: {items[name]} and {item}")
    return items


def pair_images(generated: PathLike, reference: PathLike) -> dict[str, tuple[Item, list[Item]]]:
    """Each generated image with the reference of its name; two image files always pair."""
    left, right = _by_name(list_source(generated)), _by_name(list_source(reference))
    if all(
        list(items.values()) == [Path(source)]
        for items, source in ((left, generated), (right, reference))
    ):
        return {name: (item, list(right.values())) for name, item in left.items()}
    if unpaired := [
        str(left.get(name) or right[name]) for name in sorted(left.keys() ^ right.keys())
    ]:
        more = f" and {len(unpaired) - 5} more" if len(unpaired) > 5 else ""
        raise ValueError(
            f"unpaired, with no image of that name on the other side: "
            f"{', '.join(unpaired[:5])}{more}"
        )
    return {name: (item, [right[name]]) for name, item in left.items()}

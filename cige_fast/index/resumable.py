"""Building an index from stored images, in runs that outlive a kill."""

import functools
import hashlib
import json
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cige_fast.base import ranks, storage
from cige_fast.base.choices import Backend, Precision
from cige_fast.base.scalars import as_integer
from cige_fast.data.batches import Unreadable, decoded
from cige_fast.data.files import UnreadableImage, read_any
from cige_fast.data.images import Size
from cige_fast.data.sources import Item, read_source
from cige_fast.index import build
from cige_fast.index.table import FORMAT_VERSION, Index, check_corpus
from cige_fast.ops.tokens import MAX_N, as_tokens
from cige_fast.report import outputs
from cige_fast.tokenizers import TokenizerLike, load_tokenizer

RUN_IMAGES = 4096  # a kill loses at most so many a process


class _Run(NamedTuple):
    """Some of the corpus's images, and the file that holds their blocks once they are counted."""

    path: Path
    images: Sequence[Item]

    @property
    def skipped_path(self) -> Path:
        """A JSON list of the places of the images that the file lacks, written before it."""
        return self.path.with_suffix(".skipped")


def build_index(
    source: storage.PathLike,
    output: storage.PathLike,
    n: int = 2,
    tokenizer: TokenizerLike | None = None,
    *,
    size: int | Size | None = None,
    precision: Precision = "fp32",
    backend: Backend = "auto",
    device: torch.device | str | None = None,
    image_field: str | None = None,
    skip_unreadable: bool = False,
) -> Index | None:
    """Counts the n×n blocks of a source's images, writes the index to `output`, and returns it.

    Finished work waits in a hidden folder beside `output`, so the same call resumes after a kill.
    In a torch.distributed group every rank must call it; all but the first get None.

    `image_field` is the column, or the ending in a shard, that has the images. One error names all
    unreadable images, unless `skip_unreadable` leaves them out and lists them on standard error.
    The other arguments are those of `Reward`.
    """
    images = read_source(source, image=image_field, missing_ok=skip_unreadable).items
    n = as_integer(n, "n", 1, MAX_N)
    check_corpus(len(images))
    with outputs.claim(output, outputs.stored("index")):
        encoder = load_tokenizer(tokenizer)
        size = encoder.as_size(size)
        tokenize = functools.partial(
            encoder,
            size=size,
            precision=precision,
            backend=backend,
            device=None if device is None else torch.device(device),
        )
        folder = Path(output).with_name(f".{Path(output).name}.runs")
        settings = f"{FORMAT_VERSION} {n} {encoder.encoding(size, precision)}"
        runs = _own_runs(images, folder, settings, encoder.grid(size))

        with Unreadable(skip_unreadable) as unreadable:
            missing = [run for run in runs if not _is_done(run, unreadable)]
            if done := len(runs) - len(missing):
                print(f"resuming: {done} of {len(runs)} runs are done", file=sys.stderr)
            for run, grids in _tokenized(missing, tokenize, unreadable):
                with storage.naming_write_errors(output):
                    _write(run, grids, n, unreadable)

        paths = [folder / name for name in ranks.gather([run.path.name for run in runs])]
        if ranks.rank() > 0:
            return None
        if not all(path.exists() for path in paths):
            raise FileNotFoundError(f"{folder} lacks other ranks' work; all ranks must share it")
        index = Index.from_counts(build.merge_runs(paths), n, encoder)
        index.save(output)
        shutil.rmtree(folder)
    return index


def _own_runs(images: Sequence[Item], folder: Path, settings: str, grid: Size) -> list[_Run]:
    """This rank's share of the corpus. A run's name changes with the settings and its files."""
    height, width = grid
    limit = min(RUN_IMAGES, build.RUN_TOKENS // (height * width), len(images) // ranks.count())
    length = max(1, limit)
    runs = []
    for start in ranks.share(range(0, len(images), length)):
        own = images[start : start + length]
        files = [image if isinstance(image, Path) else image.path for image in own]
        stamps = {file: _stamp(file) for file in set(files)}
        contents = [(str(image), stamps[file]) for image, file in zip(own, files, strict=True)]
        name = hashlib.sha256(json.dumps([settings, contents]).encode()).hexdigest()
        runs.append(_Run(folder / f"{start}-{name}", own))
    return runs


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:  # reading it will say why
        return None
    return status.st_size, status.st_mtime_ns


def _is_done(run: _Run, unreadable: Unreadable) -> bool:
    """Whether an earlier call counted all of a run that can be read. It records what cannot."""
    if not run.path.exists():
        return False
    skipped = json.loads(run.skipped_path.read_bytes()) if run.skipped_path.exists() else []
    for place in skipped:
        try:
            read_any(run.images[place])
        except UnreadableImage as error:
            unreadable.add(run.images[place], error)
        else:
            run.path.unlink()
            return False
    return True


def _tokenized(
    runs: Sequence[_Run], tokenize: Callable[[list[np.ndarray]], Tensor], unreadable: Unreadable
) -> Iterator[tuple[_Run, list[Tensor]]]:
    """Each run with the grids of its readable images, as soon as it is complete."""
    images = [image for run in runs for image in run.images]
    owners = [number for number, run in enumerate(runs) for _ in run.images]
    current = 0
    grids: list[Tensor] = []
    for batch in decoded(images, "indexing", unreadable):
        for position, grid in zip(batch.positions, tokenize(batch.pixels), strict=True):
            while current < owners[position]:
                yield runs[current], grids
                current += 1
                grids = []
            grids.append(grid)
    if not unreadable.is_fatal:
        for run in runs[current:]:
            yield run, grids
            grids = []


def _write(run: _Run, grids: list[Tensor], n: int, unreadable: Unreadable) -> None:
    if skipped := [place for place, image in enumerate(run.images) if image in unreadable]:
        with storage.replacing(run.skipped_path) as temporary:
            temporary.write_text(json.dumps(skipped))
    else:
        run.skipped_path.unlink(missing_ok=True)
    parts = [build.block_keys(as_tokens(torch.stack(grids), "each image", n), n)] if grids else []
    with storage.replacing(run.path) as temporary:
        build.write_run(parts, temporary)

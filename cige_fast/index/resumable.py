"""Building an index from stored images, in runs that outlive a kill."""

import functools
import hashlib
import itertools
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from cige_fast.base import ranks, storage
from cige_fast.base.checks import as_integer
from cige_fast.base.numerics import Precision
from cige_fast.data.batches import in_batches
from cige_fast.data.images import Size
from cige_fast.data.sources import Item, list_images
from cige_fast.index import build
from cige_fast.index.table import FORMAT_VERSION, Index, check_corpus
from cige_fast.ops.backend import Backend
from cige_fast.ops.tokens import MAX_N, as_tokens
from cige_fast.report.outputs import check_stored_output
from cige_fast.tokenizers import TokenizerLike, load_tokenizer

RUN_IMAGES = 4096  # a kill loses at most so many a process


def _run_name(settings: str, images: Sequence[Item]) -> str:
    """Changes with the settings and the files, so that a stale run is never used."""
    files = [image if isinstance(image, Path) else image.path for image in images]
    stamps = {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in set(files)}
    contents = [(str(image), stamps[file]) for image, file in zip(images, files, strict=True)]
    return hashlib.sha256(json.dumps([settings, contents]).encode()).hexdigest()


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
) -> Index | None:
    """Counts the n×n blocks of a source's images, writes the index to `output`, and returns it.

    Finished work waits in a hidden folder beside `output`, so the same call resumes after a kill.
    In a torch.distributed group every rank must call it; all but the first get None.
    The other arguments are those of `Reward`.
    """
    images = list_images(source)
    n = as_integer(n, "n", 1, MAX_N)
    check_corpus(len(images))
    output = Path(output)
    check_stored_output(output, "index")
    encoder = load_tokenizer(tokenizer)
    size = encoder.as_size(size)
    height, width = encoder.grid(size)
    limit = min(RUN_IMAGES, build.RUN_TOKENS // (height * width), len(images) // ranks.count())
    length = max(1, limit)

    folder = output.with_name(f".{output.name}.runs")
    settings = f"{FORMAT_VERSION} {n} {encoder.encoding(size, precision)}"
    runs = {}
    for start in ranks.share(range(0, len(images), length)):
        run = images[start : start + length]
        runs[folder / f"{start}-{_run_name(settings, run)}"] = run
    missing = {path: run for path, run in runs.items() if not path.exists()}
    if len(missing) < len(runs):
        print(f"resuming: {len(runs) - len(missing)} of {len(runs)} runs are done", file=sys.stderr)

    device = None if device is None else torch.device(device)
    tokenize = functools.partial(
        encoder, size=size, precision=precision, backend=backend, device=device
    )
    todo = [image for run in missing.values() for image in run]
    grids = itertools.chain.from_iterable(in_batches(tokenize, todo, "image"))
    for path, run in missing.items():
        tokens = as_tokens(torch.stack(list(itertools.islice(grids, len(run)))), "each image", n)
        with storage.replacing(path) as temporary:
            build.write_run([build.block_keys(tokens, n)], temporary)

    paths = [folder / name for name in ranks.gather([path.name for path in runs])]
    if ranks.rank() > 0:
        return None
    if not all(path.exists() for path in paths):
        raise FileNotFoundError(f"{folder} lacks other ranks' work; all ranks must share it")
    index = Index.from_counts(*build.merge_runs(paths), n, encoder)
    index.save(output)
    shutil.rmtree(folder)
    return index

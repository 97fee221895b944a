"""`cige index`."""

import argparse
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
from cige_fast.cli.common import Commands, add_actions, add_tokenizer_options, tokenized
from cige_fast.data.sources import Item, list_images
from cige_fast.index import Index, build
from cige_fast.index.table import FORMAT_VERSION, check_corpus
from cige_fast.ops.tokens import MAX_N, as_tokens
from cige_fast.report.outputs import check_stored_output
from cige_fast.tokenizers import load_tokenizer

RUN_IMAGES = 4096  # a kill loses at most so many a process


def add_command(commands: Commands) -> None:
    actions = add_actions(commands, "index", "build or describe an index")
    parser = actions.add_parser("build", help="count the blocks of a corpus; resumes after a kill")
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, required=True)
    parser.add_argument("-n", "--n", type=int, default=2, help="the side of a block; default: 2")
    add_tokenizer_options(parser)
    parser.set_defaults(run=run_build)
    parser = actions.add_parser("info", help="describe an index")
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(run=run_info)


def _run_name(settings: str, images: Sequence[Item]) -> str:
    """Changes with the settings and the files, so that a stale run is never used."""
    files = [image if isinstance(image, Path) else image.path for image in images]
    stamps = {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in set(files)}
    return hashlib.sha256(
        json.dumps(
            [
                settings,
                [(str(image), stamps[file]) for image, file in zip(images, files, strict=True)],
            ]
        ).encode()
    ).hexdigest()


def run_build(args: argparse.Namespace) -> None:
    images, n = list_images(args.source), as_integer(args.n, "n", 1, MAX_N)
    check_corpus(len(images))
    check_stored_output(args.output, "index")
    tokenizer = load_tokenizer(args.tokenizer)
    size = tokenizer.as_size(args.size)
    height, width = tokenizer.grid(size)
    length = max(
        1, min(RUN_IMAGES, build.RUN_TOKENS // (height * width), len(images) // ranks.count())
    )
    folder = args.output.with_name(f".{args.output.name}.runs")
    settings = f"{FORMAT_VERSION} {n} {tokenizer.encoding(size, args.precision)}"
    starts = ranks.share(range(0, len(images), length))
    runs = {
        folder / f"{start}-{_run_name(settings, images[start : start + length])}": images[
            start : start + length
        ]
        for start in starts
    }
    missing = {path: some for path, some in runs.items() if not path.exists()}
    if len(missing) < len(runs):
        print(f"resuming: {len(runs) - len(missing)} of {len(runs)} runs are done", file=sys.stderr)

    todo = [image for some in missing.values() for image in some]
    grids = itertools.chain.from_iterable(tokenized(tokenizer, todo, args))
    for path, some in missing.items():
        tokens = as_tokens(torch.stack(list(itertools.islice(grids, len(some)))), "each image", n)
        with storage.replacing(path) as temporary:
            build.write_run([build.block_keys(tokens, n)], temporary)

    names = ranks.gather([path.name for path in runs])
    if ranks.rank() == 0:
        if not all((folder / name).exists() for name in names):
            raise FileNotFoundError(f"{folder} lacks other ranks' work; all ranks must share it")
        index = Index.from_counts(
            *build.merge_runs([folder / name for name in names]), n, tokenizer
        )
        index.save(args.output)
        shutil.rmtree(folder)
        print(f"wrote {args.output}: {index}", file=sys.stderr)


def run_info(args: argparse.Namespace) -> None:
    index = Index.load(args.file)
    facts = {
        "format_version": FORMAT_VERSION,
        "hash": index.hash,
        "n": index.n,
        "images": index.documents,
        "blocks": len(index.table.keys),
        "largest_count": int(index.table.counts.numpy().max(initial=0)),
        "tokenizer": index.tokenizer_hash,
        "codebook_size": index.codebook_size,
        "bytes": Path(args.file).stat().st_size,
    }
    lines = (f"{name:<16}{'unbound' if value is None else value}" for name, value in facts.items())
    print(json.dumps(facts) if args.json else "\n".join(lines))

"""`cige index`."""

import argparse
import json
import sys
from pathlib import Path

from cige_fast.index import Index, build_index
from cige_fast.index.table import FORMAT_VERSION


def run_build(args: argparse.Namespace) -> None:
    """Counts the blocks of a source's images, and writes the index."""
    index = build_index(
        args.source,
        args.output,
        args.n,
        args.tokenizer,
        size=args.size,
        precision=args.precision,
        backend=args.backend,
        device=args.device,
        image_field=args.image_field,
        skip_unreadable=args.skip_unreadable,
    )
    if index is not None:
        print(f"wrote {args.output}: {index}", file=sys.stderr)


def run_info(args: argparse.Namespace) -> None:
    """Prints what an index holds, and what it was built with."""
    index = Index.load(args.file, mapped=True)
    facts = {
        "format_version": FORMAT_VERSION,
        "hash": index.hash,
        "n": index.n,
        "images": index.documents,
        "blocks": len(index.table.keys),
        "largest_count": int(index.table.counts.numpy().max(initial=0)),
        "tokenizer": index.tokenizer_hash,
        "shipped_tokenizer": index.shipped_tokenizer,
        "codebook_size": index.codebook_size,
        "bytes": Path(args.file).stat().st_size,
    }
    if args.json:
        print(json.dumps(facts))
        return
    for name, value in facts.items():
        print(f"{name:<19}{'none' if value is None else value}")

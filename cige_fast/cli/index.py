"""`cige index`."""

import argparse
import json
import sys
from pathlib import Path

from cige_fast.index import Index, build_index
from cige_fast.index.table import FORMAT_VERSION


def run_build(args: argparse.Namespace) -> None:
    index = build_index(
        args.source,
        args.output,
        args.n,
        args.tokenizer,
        size=args.size,
        precision=args.precision,
        backend=args.backend,
        device=args.device,
    )
    if index is not None:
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

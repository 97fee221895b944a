"""`cige bank`."""

import argparse
import sys

import numpy as np
import torch

from cige_fast.bank import Bank, compact
from cige_fast.base import ranks
from cige_fast.data.batches import Unreadable, decoded
from cige_fast.data.sources import read_source
from cige_fast.data.sources.entries import BY_FOLDER, KEY_COLUMNS
from cige_fast.report import outputs
from cige_fast.tokenizers import load_tokenizer


def run(args: argparse.Namespace) -> None:
    """Tokenises each image of a source once, and stores it under each of its keys."""
    key = BY_FOLDER if args.by_folder else args.key
    source = read_source(
        args.source, key=key, image=args.image_field, missing_ok=args.skip_unreadable
    )
    if key is not None and not source.key_was_chosen:
        raise ValueError(f"--key {key}: {source} has no columns; its keys can be name or folder")
    source.check_keys()
    if ranks.rank() == 0:
        advice = (
            "; --key chooses another" if key is None and source.key_field in KEY_COLUMNS else ""
        )
        print(f"keyed by {source.keyed_by}{advice}", file=sys.stderr)

    with outputs.claim(args.output, outputs.stored("bank")):
        tokenizer = load_tokenizer(args.tokenizer)
        size = tokenizer.as_size(args.size)
        parts = []
        with Unreadable(args.skip_unreadable) as unreadable:
            for batch in decoded(ranks.share(source.items), "references", unreadable):
                tokens = tokenizer(
                    batch.pixels,
                    size=size,
                    precision=args.precision,
                    backend=args.backend,
                    device=args.device,
                )
                parts.append(compact(tokens).numpy())
        rows = {image: row for row, image in enumerate(unreadable.kept(source.items))}
        parts = ranks.gather(parts)
        if ranks.rank() > 0:
            return

        entries = [entry for entry in source.entries if entry.item in rows]
        keys = [own for entry in entries for own in entry.keys]
        order = [rows[entry.item] for entry in entries for _ in entry.keys]
        grids = torch.from_numpy(np.concatenate(parts)[order])
        bank = Bank(keys, grids, tokenizer.encoding(size, args.precision))
        bank.save(args.output)
    print(f"wrote {args.output}: {bank}", file=sys.stderr)

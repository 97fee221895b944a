"""`cige bank`."""

import argparse
import posixpath
import sys

import numpy as np
import torch

from cige_fast.bank import Bank, compact
from cige_fast.base import ranks
from cige_fast.cli.common import tokenized
from cige_fast.data.sources import list_source
from cige_fast.report.outputs import check_stored_output
from cige_fast.tokenizers import load_tokenizer


def run(args: argparse.Namespace) -> None:
    names, images = zip(*list_source(args.source, distinct=not args.by_folder), strict=True)
    keys = [posixpath.dirname(name) if args.by_folder else name for name in names]
    if "" in keys:
        raise ValueError(f"--by-folder: {images[keys.index('')]} is not in a subfolder")
    check_stored_output(args.output, "bank")
    tokenizer = load_tokenizer(args.tokenizer)
    parts = ranks.gather(
        [compact(tokens).numpy() for tokens in tokenized(tokenizer, ranks.share(images), args)]
    )
    if ranks.rank() == 0:
        bank = Bank(
            keys,
            torch.from_numpy(np.concatenate(parts)),
            tokenizer.encoding(tokenizer.as_size(args.size), args.precision),
        )
        bank.save(args.output)
        print(f"wrote {args.output}: {bank}", file=sys.stderr)

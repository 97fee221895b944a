"""`cige index`."""

import argparse
import functools
import sys

from cige_fast import storage
from cige_fast.cli.common import Commands, add_tokenizer_options, in_batches
from cige_fast.files import list_images
from cige_fast.index import Index
from cige_fast.tokenizers import load_tokenizer


def add_command(commands: Commands) -> None:
    actions = commands.add_parser("index", help="build an index").add_subparsers(
        required=True, metavar="ACTION"
    )
    parser = actions.add_parser("build", help="count the blocks of a folder of images")
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("-o", "--output", metavar="FILE", required=True)
    parser.add_argument("-n", "--n", type=int, default=2, help="the side of a block; default: 2")
    add_tokenizer_options(parser)
    parser.set_defaults(run=build)


def build(args: argparse.Namespace) -> None:
    paths = list_images(args.source)
    storage.check_output(args.output, "index")
    tokenizer = load_tokenizer(args.tokenizer)
    tokenize = functools.partial(
        tokenizer,
        size=args.size,
        precision=args.precision,
        backend=args.backend,
        device=args.device,
    )
    index = Index.build(in_batches(tokenize, paths, "image"), args.n, tokenizer)
    index.save(args.output)
    print(f"wrote {args.output}: {index}", file=sys.stderr)

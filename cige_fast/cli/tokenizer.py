"""`cige tokenizer`."""

import argparse
import dataclasses
import sys
from pathlib import Path

from cige_fast import storage
from cige_fast.cli.common import Commands, add_device
from cige_fast.files import list_images
from cige_fast.tokenizers import INDEX_FILE, vqvae
from cige_fast.tokenizers.train import Recipe, index_of_views, load_photos, train


def add_command(commands: Commands) -> None:
    actions = commands.add_parser("tokenizer", help="train a tokenizer").add_subparsers(
        required=True, metavar="ACTION"
    )
    parser = actions.add_parser(
        "train", help="train a VQ-VAE, and its index, on a folder of photos"
    )
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("-o", "--output", metavar="FOLDER", type=Path, required=True)
    for field in dataclasses.fields(Recipe):
        option = "--" + field.name.replace("_", "-")
        parser.add_argument(
            option, type=field.type, default=field.default, help="default: %(default)s"
        )
    add_device(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    recipe = Recipe(
        **{field.name: getattr(args, field.name) for field in dataclasses.fields(Recipe)}
    )
    paths = list_images(args.source)
    for name in vqvae.FILE, INDEX_FILE:
        # Indexes made with a tokenizer are worthless without it.
        if (args.output / name).exists():
            raise FileExistsError(
                f"{args.output / name} exists; remove it or choose another folder"
            )
    storage.check_output(args.output / vqvae.FILE, "tokenizer")
    photos = load_photos(paths)
    tokenizer = train(photos, recipe, args.device)
    tokenizer.save(args.output)
    index_of_views(photos, tokenizer, recipe.seed).save(args.output / INDEX_FILE)
    print(f"wrote {args.output}: tokenizer {tokenizer.hash[:12]}", file=sys.stderr)

"""The options of `cige tokenizer`."""

from pathlib import Path

from cige_fast.cli.parsers.options import (
    Commands,
    add_actions,
    add_device,
    add_settings,
    runs,
)
from cige_fast.training.recipes import TokenizerRecipe


def add_command(commands: Commands) -> None:
    actions = add_actions(commands, "tokenizer", "make a tokenizer")
    parser = actions.add_parser("fit", help="k-means on a pretrained backbone's patch features")
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("-o", "--output", metavar="FOLDER", type=Path, required=True)
    parser.add_argument("--backbone", default="facebook/dinov2-small", help="default: %(default)s")
    for option, default in ("--codebook-size", 1024), ("--size", 224), ("--seed", 0):
        parser.add_argument(option, type=int, default=default, help="default: %(default)s")
    add_device(parser)
    runs(parser, "tokenizer:run_fit")
    parser = actions.add_parser(
        "train", help="train a VQ-VAE, and its index, on a folder of photos"
    )
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("-o", "--output", metavar="FOLDER", type=Path, required=True)
    add_settings(parser, TokenizerRecipe)
    add_device(parser)
    runs(parser, "tokenizer:run_train")

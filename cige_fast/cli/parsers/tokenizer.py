"""The options of `cige tokenizer`."""

import argparse
from pathlib import Path

from cige_fast.cli.parsers.options import (
    Commands,
    add_actions,
    add_device,
    add_settings,
    add_source_options,
    runs,
)
from cige_fast.training.recipes import DistillationRecipe, TokenizerRecipe

PHOTOS = "a folder or other source of photos"


def add_command(commands: Commands) -> None:
    """Declares the command's three actions."""
    actions = add_actions(commands, "tokenizer", "make a tokenizer, with its index")

    parser = _add_action(actions, "distil", "train a perceptual tokenizer on a teacher's features")
    parser.add_argument("sources", metavar="SOURCE", nargs="+", help=PHOTOS)
    parser.add_argument(
        "--student",
        metavar="FILE",
        type=Path,
        help="the student.safetensors of an earlier run: fit a new codebook and index to it, "
        "and train nothing",
    )
    add_settings(parser, DistillationRecipe)

    parser = _add_action(actions, "fit", "cluster a pretrained backbone's patch features")
    parser.add_argument("source", metavar="SOURCE", help=PHOTOS)
    for option, default, about in (
        ("--backbone", "facebook/dinov2-small", "a transformers vision model"),
        ("--codebook-size", 1024, "how many codes the tokenizer has"),
        ("--size", 224, "the side in pixels that images are resized to"),
        ("--seed", 0, "the seed of the sampled patches and the first codes"),
    ):
        parser.add_argument(
            option, type=type(default), default=default, help=f"{about}; default: {default}"
        )

    parser = _add_action(actions, "train", "train a VQ-VAE, the paper's kind of tokenizer")
    parser.add_argument("source", metavar="SOURCE", help=PHOTOS)
    add_settings(parser, TokenizerRecipe)


def _add_action(actions: Commands, name: str, summary: str) -> argparse.ArgumentParser:
    parser = actions.add_parser(name, help=summary, description=summary)
    parser.add_argument(
        "-o", "--output", metavar="FOLDER", type=Path, required=True, help="a new folder to write"
    )
    add_source_options(parser, key=False, skip=False)
    add_device(parser)
    runs(parser, f"tokenizer:run_{name}", alone=True)
    return parser

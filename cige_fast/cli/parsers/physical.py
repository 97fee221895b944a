"""The options of `cige physical`."""

import argparse
from pathlib import Path

from cige_fast.cli.parsers.options import (
    Commands,
    add_actions,
    add_device,
    add_output_formats,
    add_settings,
    add_source_options,
    runs,
)
from cige_fast.physical.recipe import Recipe


def add_command(commands: Commands) -> None:
    """Adds `cige physical` and its actions."""
    actions = add_actions(commands, "physical", "score whether generated people are plausible")

    parser = _action(actions, "train", "train a scorer on labelled images")
    _add_labels(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="FOLDER",
        type=Path,
        required=True,
        help="a new folder for the scorer",
    )
    add_settings(parser, Recipe)

    parser = _action(actions, "score", "score images from 0 to 100")
    _add_scorer(parser)
    parser.add_argument("images", metavar="IMAGES", help="the images, as any source")
    add_source_options(parser, key=False)

    parser = _action(actions, "eval", "compare a scorer with labels")
    _add_scorer(parser)
    _add_labels(parser)
    parser.add_argument(
        "--unseen", action="store_true", help="leave out the files that the scorer was trained on"
    )


def _action(actions: Commands, name: str, summary: str) -> argparse.ArgumentParser:
    parser = actions.add_parser(name, help=summary, description=summary)
    add_output_formats(parser)
    add_device(parser)
    runs(parser, f"physical:run_{name}", alone=True)
    return parser


def _add_scorer(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scorer", metavar="FOLDER", help="what `cige physical train` wrote")


def _add_labels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "labels",
        metavar="LABELS",
        type=Path,
        help="a CSV or JSON Lines file with the columns image, label and perhaps group",
    )

"""The options of `cige study`."""

import argparse
from pathlib import Path

from cige_fast.base.choices import CLIP
from cige_fast.cli.parsers.options import (
    Commands,
    add_actions,
    add_backbone_options,
    add_reward_options,
    runs,
)


def add_command(commands: Commands) -> None:
    actions = add_actions(commands, "study", "find how far CIGE can be trusted with a tokenizer")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        parser = actions.add_parser(name, help=summary, description=summary)
        parser.add_argument(
            "-o", "--output", metavar="FILE.png", type=Path, default=Path(f"{name}.png"),
            help="the figure; default: %(default)s",
        )  # fmt: skip
        parser.add_argument("--json", action="store_true")
        parser.add_argument("--seed", type=int, default=0)
        add_reward_options(parser)
        runs(parser, f"study:run_{name.replace('-', '_')}", alone=True)
        return parser

    first = action(
        "disturbance", "whether each metric gets worse at every level of six disturbances"
    )
    first.add_argument("photos", metavar="PHOTOS")
    first.add_argument("--other", metavar="SOURCE", required=True, help="images that contaminate")
    first.add_argument("--captions", metavar="FILE", type=Path, help="adds CLIPScore")
    first.add_argument("--clip", default=CLIP, help="default: %(default)s")

    second = action(
        "sample-size", "how far each metric, taken on a few images, strays from its value on all"
    )
    second.add_argument("photos", metavar="PHOTOS", help="the references")
    second.add_argument(
        "--generated", metavar="SOURCE", help="paired by name; default: blurred copies"
    )
    second.add_argument(
        "--repeats", type=int, default=100, help="subsets of each size; default: 100"
    )
    for parser in first, second:
        add_backbone_options(parser)
        parser.add_argument("--cige-only", action="store_true", help="use no backbone")

    parser = action(
        "correlation", "how CIGE and the Fréchet distance move together over checkpoints"
    )
    parser.add_argument(
        "folders", metavar="FOLDER", nargs="+", help="for each checkpoint, its samples or its model"
    )
    parser.add_argument(
        "--reference", metavar="SOURCE", required=True,
        help="the samples' references, or held-out photos for the models to denoise",
    )  # fmt: skip
    parser.add_argument(
        "--real", metavar="SOURCE", help="for models' samples; default: the reference"
    )
    parser.add_argument(
        "--count", type=int, default=1000, help="samples of each model; default: 1000"
    )
    add_backbone_options(parser)

    parser = action("settings", "what n, beta and the term frequency do to a tokenizer's scores")
    parser.add_argument("photos", metavar="PHOTOS")
    parser.add_argument(
        "--corpus", metavar="SOURCE", help="other photos, for indexes of n = 1 to 3"
    )

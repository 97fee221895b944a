"""The options of `cige compare`."""

import argparse

from cige_fast.base.choices import PAIR_METRICS
from cige_fast.cli.parsers.options import (
    Commands,
    add_output_formats,
    add_reward_options,
    add_source_options,
    runs,
    split_names,
)


def _pair_metrics(text: str) -> list[str]:
    names = split_names(text)
    if not names or not set(names) <= set(PAIR_METRICS):
        raise argparse.ArgumentTypeError(f"must be among {','.join(PAIR_METRICS)}, not {text!r}")
    return names


def add_command(commands: Commands) -> None:
    """Adds `cige compare`."""
    parser = commands.add_parser(
        "compare",
        help="rank models' images against the same references",
        description="Gives each model's mean and its interval, and tests it against the best.",
    )
    parser.add_argument(
        "models",
        metavar="MODEL",
        nargs="+",
        help="a source of one model's images, or a manifest of its pairs",
    )
    parser.add_argument(
        "--reference",
        metavar="SOURCE",
        help="a source of references, or a bank; a manifest of pairs names its own",
    )
    parser.add_argument(
        "--metrics",
        metavar="NAMES",
        type=_pair_metrics,
        default="cige",
        help=f"the columns, any of {','.join(PAIR_METRICS)}; default: cige",
    )
    parser.add_argument(
        "--names",
        metavar="NAME",
        nargs="+",
        help="what the table calls the models; default: their paths",
    )
    parser.add_argument("--seed", type=int, default=0, help="the bootstrap's seed; default: 0")
    add_output_formats(parser)
    add_source_options(parser)
    add_reward_options(parser, native=True)
    runs(parser, "compare:run")

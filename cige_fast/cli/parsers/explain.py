"""The options of `cige explain`."""

from pathlib import Path

from cige_fast.cli.parsers.options import (
    Commands,
    add_reward_options,
    runs,
)


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("explain", help="draw where a pair of images disagrees")
    parser.add_argument("generated", metavar="GENERATED")
    parser.add_argument("reference", metavar="REFERENCE")
    parser.add_argument("-o", "--output", metavar="FILE.png", type=Path, required=True)
    add_reward_options(parser, native=True)
    runs(parser, "explain:run")

"""The options of `cige score`."""

from pathlib import Path

from cige_fast.cli.parsers.options import (
    Commands,
    add_reward_options,
    runs,
)


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "score",
        help="score generated images against references",
        description="Scores two sources, paired by name without the extension, or one manifest "
        "with the columns generated and reference.",
    )
    parser.add_argument("generated", metavar="GENERATED", type=Path)
    parser.add_argument("reference", metavar="REFERENCE", nargs="?")
    parser.add_argument("--json", action="store_true", help="print every score, as one object")
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help="write every score, as .csv or .json"
    )
    add_reward_options(parser, native=True)
    runs(parser, "score:run")

"""The options of `cige score`."""

from pathlib import Path

from cige_fast.cli.parsers.options import Commands, add_reward_options, add_source_options, runs


def add_command(commands: Commands) -> None:
    """Adds `cige score`."""
    parser = commands.add_parser(
        "score",
        help="score generated images against references",
        description="Scores each generated image against the references of its name or prompt.",
    )
    parser.add_argument(
        "generated",
        metavar="GENERATED",
        help="a source of images, or a manifest with the columns generated and reference",
    )
    parser.add_argument(
        "reference", metavar="REFERENCE", nargs="?", help="a source of references, or a bank"
    )
    parser.add_argument("--json", action="store_true", help="print every score, as one JSON object")
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help="write every score, as .csv or .json"
    )
    parser.add_argument(
        "--report",
        metavar="FILE.html",
        type=Path,
        help="write a page with the distribution, and the worst and best pairs",
    )
    add_source_options(parser)
    add_reward_options(parser, native=True)
    runs(parser, "score:run")

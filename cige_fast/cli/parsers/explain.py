"""The options of `cige explain`."""

from pathlib import Path

from cige_fast.cli.parsers.options import Commands, add_reward_options, runs


def add_command(commands: Commands) -> None:
    """Adds `cige explain`."""
    parser = commands.add_parser(
        "explain",
        help="draw where a pair of images disagrees",
        description="Draws two images side by side, each above its map of agreement.",
    )
    parser.add_argument("generated", metavar="GENERATED", help="the generated image's file")
    parser.add_argument("reference", metavar="REFERENCE", help="the reference image's file")
    parser.add_argument(
        "-o", "--output", metavar="FILE.png", type=Path, required=True, help="the picture to write"
    )
    add_reward_options(parser, native=True)
    runs(parser, "explain:run", local=True)

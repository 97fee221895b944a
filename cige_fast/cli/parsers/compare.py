"""The options of `cige compare`."""

from cige_fast.cli.parsers.options import Commands, add_reward_options, runs


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "compare", help="test whether two sets of images score differently"
    )
    parser.add_argument("a", metavar="A")
    parser.add_argument("b", metavar="B")
    parser.add_argument("--reference", metavar="R", required=True)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="of the resampling; default: 0")
    add_reward_options(parser, native=True)
    runs(parser, "compare:run")

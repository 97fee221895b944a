"""The options of `cige demo`."""

from cige_fast.cli.parsers.options import Commands, add_device, runs


def add_command(commands: Commands) -> None:
    """Declares the command."""
    parser = commands.add_parser("demo", help="score a few photos against changed copies")
    add_device(parser)
    runs(parser, "demo:run", local=True)

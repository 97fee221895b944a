"""The options of `cige check`."""

from cige_fast.cli.parsers.options import Commands, add_device, runs

SUMMARY = "test every op on this machine, and print versions and speeds for a bug report"


def add_command(commands: Commands) -> None:
    """Declares the command."""
    parser = commands.add_parser("check", help=SUMMARY, description=SUMMARY)
    add_device(parser)
    runs(parser, "check:run", local=True)

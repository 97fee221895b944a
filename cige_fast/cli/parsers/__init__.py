"""The parser of `cige`. Nothing here imports PyTorch or NumPy, so help and usage errors are quick.

Each module declares one command's options; its namesake in `cige_fast.cli` does the work.
"""

import argparse

from cige_fast.cli.parsers import (
    bank,
    check,
    compare,
    demo,
    evaluate,
    explain,
    index,
    physical,
    rl,
    score,
    study,
    tokenizer,
)
from cige_fast.version import __version__

MODULES = (
    score,
    compare,
    explain,
    index,
    bank,
    tokenizer,
    rl,
    evaluate,
    study,
    physical,
    demo,
    check,
)


def build_parser() -> argparse.ArgumentParser:
    """The parser of every command."""
    parser = argparse.ArgumentParser(prog="cige", description="CIGE: CIDEr for images.")
    parser.add_argument("--version", action="version", version=f"cige_fast {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in MODULES:
        module.add_command(commands)
    return parser

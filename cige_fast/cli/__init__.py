"""The `cige` command. Results go to standard output; progress and messages to standard error."""

import argparse
import sys
from collections.abc import Sequence

from cige_fast.base import ranks
from cige_fast.cli import (
    bank,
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


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cige", description="CIGE: CIDEr for images.")
    parser.add_argument("--version", action="version", version=f"cige_fast {__version__}")
    parser.set_defaults(alone=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (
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
    ):
        module.add_command(commands)
    args = parser.parse_args(argv)
    try:
        with ranks.joined():
            if args.alone and ranks.count() > 1:
                raise ValueError("this command runs in one process; start it without torchrun")
            args.run(args)
    except (ImportError, OSError, TypeError, ValueError) as error:
        print(f"cige: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0

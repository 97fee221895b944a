"""The `cige` command. Results go to standard output; progress and messages to standard error."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence

from cige_fast.cli.parsers import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    args = build_parser().parse_args(argv)
    try:
        _dispatch(args)
    except (ImportError, OSError, TypeError, ValueError) as error:
        print(f"cige: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _dispatch(args: argparse.Namespace) -> None:
    # These import PyTorch, which help and usage errors do without.
    from cige_fast.base import ranks
    from cige_fast.cli.device import resolve_device

    work = pkgutil.resolve_name(args.work)
    if "device" in args:
        args.device = resolve_device(args.device)
    with ranks.joined():
        if args.alone and ranks.count() > 1:
            raise ValueError("this command runs in one process; start it without torchrun")
        work(args)

"""The `cige` command. Results go to standard output; progress and messages to standard error."""

import argparse
import contextlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence

from cige_fast.cli.parsers import build_parser

# These say by themselves what the user can put right. Any other error is probably our fault.
_EXPECTED = (ImportError, OSError, TypeError, ValueError)
# What a shell reports of a program that SIGINT or SIGPIPE has ended.
_INTERRUPTED = 130
_READER_LEFT = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status. With CIGE_DEBUG=1, errors are raised."""
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may hold any character
    try:
        _dispatch(args)
        print(end="", flush=True)
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("CIGE_DEBUG", "0") not in ("", "0"):
            raise
        return _fail(error)
    return 0


def _dispatch(args: argparse.Namespace) -> None:
    # These import PyTorch, which help and usage errors do without.
    from cige_fast.base import ranks
    from cige_fast.cli.device import resolve_device

    if args.alone and ranks.is_under_torchrun():
        raise ValueError("this command runs in one process; start it without torchrun")
    work = pkgutil.resolve_name(args.work)
    if "device" in args:
        args.device = resolve_device(args.device)
    with contextlib.nullcontext() if args.alone or args.local else ranks.joined():
        work(args)


def _fail(error: BaseException) -> int:
    """Says in one line what went wrong, and gives the exit status."""
    try:
        print(end="", flush=True)
    except OSError:  # Python would try again on its way out, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if isinstance(error, KeyboardInterrupt):
        return _INTERRUPTED
    if isinstance(error, BrokenPipeError):
        return _READER_LEFT
    message = " ".join(line.strip() for line in str(error).splitlines() if line.strip())
    if not isinstance(error, _EXPECTED):
        message = f"{type(error).__name__}: {message} (CIGE_DEBUG=1 shows the traceback)"
    print(f"cige: error: {message}", file=sys.stderr)
    return 1

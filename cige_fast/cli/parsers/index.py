"""The options of `cige index`."""

from pathlib import Path

from cige_fast.cli.parsers.options import (
    Commands,
    add_actions,
    add_tokenizer_options,
    runs,
)


def add_command(commands: Commands) -> None:
    actions = add_actions(commands, "index", "build or describe an index")
    parser = actions.add_parser("build", help="count the blocks of a corpus; resumes after a kill")
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, required=True)
    parser.add_argument("-n", "--n", type=int, default=2, help="the side of a block; default: 2")
    add_tokenizer_options(parser)
    runs(parser, "index:run_build")
    parser = actions.add_parser("info", help="describe an index")
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--json", action="store_true")
    runs(parser, "index:run_info", local=True)

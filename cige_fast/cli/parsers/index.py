"""The options of `cige index`."""

from cige_fast.cli.parsers.options import (
    Commands,
    add_actions,
    add_source_options,
    add_tokenizer_options,
    runs,
)


def add_command(commands: Commands) -> None:
    """Declares `cige index build` and `cige index info`."""
    actions = add_actions(commands, "index", "build or describe an index")

    summary = "count the blocks of a corpus; resumes after a kill"
    parser = actions.add_parser("build", help=summary, description=summary)
    parser.add_argument(
        "source", metavar="SOURCE", help="the corpus: a folder, an archive or a manifest"
    )
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the index to write")
    parser.add_argument(
        "-n", "--n", type=int, default=2, help="the side of a block, in tokens; default: 2"
    )
    add_source_options(parser, key=False)
    add_tokenizer_options(parser)
    runs(parser, "index:run_build")

    summary = "describe an index"
    parser = actions.add_parser("info", help=summary, description=summary)
    parser.add_argument("file", metavar="FILE", help="the index to describe")
    parser.add_argument("--json", action="store_true", help="print the facts as one JSON object")
    runs(parser, "index:run_info", local=True)

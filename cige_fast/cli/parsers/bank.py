"""The options of `cige bank`."""

from cige_fast.cli.parsers.options import (
    Commands,
    add_actions,
    add_source_options,
    add_tokenizer_options,
    runs,
)


def add_command(commands: Commands) -> None:
    """Declares `cige bank build`."""
    actions = add_actions(commands, "bank", "build a reference bank")
    summary = "tokenise references, and store them by name or by key"
    parser = actions.add_parser("build", help=summary, description=summary)
    parser.add_argument(
        "source", metavar="SOURCE", help="the references: a folder, an archive or a manifest"
    )
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the bank to write")
    keys = parser.add_mutually_exclusive_group()
    keys.add_argument(
        "--key",
        metavar="COLUMN",
        help="the column that images are stored under, or name, folder or caption; "
        "default: the first of key, id, prompt, text and caption, or else the name",
    )
    keys.add_argument("--by-folder", action="store_true", help="key each image by its subfolder")
    add_source_options(parser, key=False)
    add_tokenizer_options(parser)
    runs(parser, "bank:run")

"""The options of `cige bank`."""

from cige_fast.cli.parsers.options import Commands, add_actions, add_tokenizer_options, runs


def add_command(commands: Commands) -> None:
    parser = add_actions(commands, "bank", "build a reference bank").add_parser(
        "build", help="tokenise references, and store them by name or by a manifest's keys"
    )
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("-o", "--output", metavar="FILE", required=True)
    parser.add_argument("--by-folder", action="store_true", help="key each image by its subfolder")
    add_tokenizer_options(parser)
    runs(parser, "bank:run")

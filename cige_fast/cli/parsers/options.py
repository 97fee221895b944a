"""Options that the commands share."""

import argparse
import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_args, get_origin

from cige_fast.base.choices import INCEPTION, Backend, Precision, TableFormat, TermFrequency
from cige_fast.base.settings import Settings

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def runs(
    parser: argparse.ArgumentParser, work: str, *, alone: bool = False, local: bool = False
) -> None:
    """Names the function that does a command's work, as "module:function" under `cige_fast.cli`.

    It is imported only once the arguments are parsed. By default the processes of torchrun share
    the work. A command that is `alone` refuses torchrun, and one that is `local` ignores it.
    """
    parser.set_defaults(work=f"cige_fast.cli.{work}", alone=alone, local=local)


def add_actions(commands: Commands, name: str, summary: str) -> Commands:
    """A command that has commands of its own, such as `cige index`."""
    parser = commands.add_parser(name, help=summary, description=summary)
    return parser.add_subparsers(required=True, metavar="ACTION")


def add_device(parser: argparse.ArgumentParser) -> None:
    """`--device`, which the command's work receives as a `torch.device`."""
    parser.add_argument(
        "--device", help="where to compute: cpu, cuda or cuda:N; default: a GPU if there is one"
    )


def split_names(text: str) -> list[str]:
    """The names in an option's value, such as "fid,is"."""
    return text.lower().replace(",", " ").split()


def add_source_options(
    parser: argparse.ArgumentParser, *, key: bool = True, skip: bool = True
) -> None:
    """`--image-field`, and unless they are left out, `--key` and `--skip-unreadable`."""
    if key:
        parser.add_argument(
            "--key",
            metavar="COLUMN",
            help="what images are keyed and paired by: a manifest's column, or else name, folder "
            "or caption; default: a manifest's key, id or prompt, or else the name",
        )
    parser.add_argument(
        "--image-field",
        metavar="NAME",
        help="where a sample has several images, the one to read: a column, or a shard member's "
        "ending such as seg.png",
    )
    if skip:
        parser.add_argument(
            "--skip-unreadable",
            action="store_true",
            help="leave out the images that cannot be read, and list them",
        )


def add_output_formats(parser: argparse.ArgumentParser) -> None:
    """`--format`, which is what `report.tables.table` takes, or else `--json`."""
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument(
        "--format",
        choices=get_args(TableFormat),
        default="text",
        help="how the table is written; default: text",
    )
    forms.add_argument("--json", action="store_true", help="print the results as one JSON object")


def _side_or_native(text: str) -> int | str:
    if text == "native":
        return text
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a number of pixels or native, not {text!r}")
    return int(text)


def add_tokenizer_options(parser: argparse.ArgumentParser, *, native: bool = False) -> None:
    """The options that turn images into tokens. With `native`, `--size` takes that word too."""
    parser.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="perceptual or vqvae, which are shipped, or a folder or hub name; default: the one "
        "that a given index or bank was made with, or else perceptual",
    )
    alternative = ", or native to score them at their own resolution" if native else ""
    parser.add_argument(
        "--size",
        type=_side_or_native if native else int,
        help=f"the side in pixels that images are resized to{alternative}; "
        "default: the tokenizer's",
    )
    parser.add_argument(
        "--precision",
        choices=get_args(Precision),
        default="fp32",
        help="the number format of an encoder that computes in floats; default: fp32",
    )
    parser.add_argument(
        "--backend",
        choices=get_args(Backend),
        default="auto",
        help="which implementation of the ops runs; default: the fastest for the device",
    )
    add_device(parser)


def add_reward_options(parser: argparse.ArgumentParser, *, native: bool = False) -> None:
    """The options that `make_reward` reads."""
    parser.add_argument(
        "--index",
        metavar="FILE",
        help="the corpus's block counts, from `cige index build`; default: the tokenizer's own",
    )
    parser.add_argument(
        "--beta",
        type=float,
        default=0.25,
        help="blocks match if more than this share of their tokens are equal; default: 0.25",
    )
    parser.add_argument(
        "--tf",
        choices=get_args(TermFrequency),
        default="log",
        help="how a block's count in an image becomes its weight; default: log",
    )
    add_tokenizer_options(parser, native=native)


def add_backbone_options(
    parser: argparse.ArgumentParser, default: str = INCEPTION, size: int | None = None
) -> None:
    """The options that `make_backbone` reads."""
    parser.add_argument(
        "--backbone",
        default=default,
        help=f"the network whose features are compared: {INCEPTION}, a file of its weights, "
        f"or a transformers model; default: {default}",
    )
    parser.add_argument(
        "--backbone-size",
        type=int,
        help=f"the side of the images that a transformers backbone sees; default: {size or 224}",
    )
    parser.set_defaults(usual_size=size)


def add_settings(
    parser: argparse.ArgumentParser, *kinds: type[Settings], defaults: Mapping[str, Any] = {}
) -> None:
    """An option for each setting. Only those that are given appear in the arguments."""
    for field in (field for kind in kinds for field in dataclasses.fields(kind)):  # type: ignore[arg-type]
        choices = get_args(field.type) if get_origin(field.type) is Literal else None
        default = defaults.get(field.name, field.default)
        parser.add_argument(
            "--" + field.name.replace("_", "-"),
            type=str if choices else (get_args(field.type) or [field.type])[0],  # type: ignore[arg-type]
            choices=choices,
            default=argparse.SUPPRESS,
            help=field.metadata["about"] + ("" if default is None else f"; default: {default}"),
        )

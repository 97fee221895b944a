"""Options and steps that the commands share."""

import argparse
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar, get_args, get_origin

import torch
from torch import Tensor

from cige_fast.base import ranks
from cige_fast.base.numerics import Precision
from cige_fast.base.settings import Settings
from cige_fast.data.batches import in_batches
from cige_fast.data.sources import Item
from cige_fast.metrics.backbones import INCEPTION, Backbone, load_backbone
from cige_fast.ops.backend import Backend
from cige_fast.ops.score import FORMS
from cige_fast.reward import Reward
from cige_fast.tokenizers import Tokenizer

S = TypeVar("S", bound=Settings)
Commands = Any  # what `add_subparsers` returns has no public name


def add_actions(commands: Commands, name: str, summary: str) -> Commands:
    return commands.add_parser(name, help=summary).add_subparsers(required=True, metavar="ACTION")


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {name!r}: {error}") from error


def add_device(parser: argparse.ArgumentParser) -> None:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    default = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}" if gpus else "cpu"
    parser.add_argument("--device", type=_device, default=default, help=f"default: {default}")


def add_tokenizer_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokenizer", metavar="NAME", help="a folder or hub name; default: the bundled one"
    )
    parser.add_argument(
        "--size", type=int, help="resize images to this side; default: the tokenizer's"
    )
    parser.add_argument(
        "--precision",
        choices=get_args(Precision),
        default="fp32",
        help="of the encoder; default: fp32",
    )
    parser.add_argument("--backend", choices=get_args(Backend), default="auto")
    add_device(parser)


def add_reward_options(parser: argparse.ArgumentParser, tf: str | None = "count") -> None:
    parser.add_argument("--index", metavar="FILE", help="default: the tokenizer's own")
    parser.add_argument("--beta", type=float, default=0.25, help="default: 0.25")
    if tf:
        parser.add_argument("--tf", choices=FORMS, default=tf, help=f"default: {tf}")
    add_tokenizer_options(parser)


def add_backbone_options(
    parser: argparse.ArgumentParser, default: str = INCEPTION, size: int | None = None
) -> None:
    parser.add_argument(
        "--backbone", default=default,
        help=f"{INCEPTION}, a file of its weights, or a transformers model; default: {default}",
    )  # fmt: skip
    parser.add_argument(
        "--backbone-size", type=int, help=f"for a transformers model; default: {size or 224}"
    )
    parser.set_defaults(usual_size=size)


def make_backbone(args: argparse.Namespace) -> Backbone:
    inception = args.backbone == INCEPTION or os.path.isfile(args.backbone)
    size = args.usual_size if args.backbone_size is None and not inception else args.backbone_size
    return load_backbone(args.backbone, size, args.device)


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


def make_settings(kind: type[S], args: argparse.Namespace, defaults: Mapping[str, Any] = {}) -> S:
    given = {**defaults, **vars(args)}
    names = (field.name for field in dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind(**{name: given[name] for name in names if name in given})


def make_reward(args: argparse.Namespace) -> Reward:
    return Reward(
        args.tokenizer, args.index, args.beta, args.tf,
        backend=args.backend, size=args.size, precision=args.precision, device=args.device,
    )  # fmt: skip


def tokenized(
    tokenizer: Tokenizer, images: Sequence[Item], args: argparse.Namespace
) -> Iterator[Tensor]:
    options = {name: getattr(args, name) for name in ("size", "precision", "backend", "device")}
    return in_batches(functools.partial(tokenizer, **options), images, "image")


def score_pairs(reward: Reward, pairs: Sequence[tuple[Item, Sequence[Item]]]) -> list[float]:
    """Every pair's score on rank 0, and none on the other ranks."""
    batches = in_batches(
        lambda batch: reward(*zip(*batch, strict=True)), ranks.share(pairs), "pair"
    )
    return ranks.gather([score for batch in batches for score in batch.tolist()])

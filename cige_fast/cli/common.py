"""Steps that the commands share."""

import argparse
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from cige_fast.base import ranks
from cige_fast.base.choices import INCEPTION
from cige_fast.base.settings import Settings
from cige_fast.data.batches import in_batches
from cige_fast.data.sources import Item
from cige_fast.metrics.backbones import Backbone, load_backbone
from cige_fast.reward import Reward
from cige_fast.tokenizers import Tokenizer

S = TypeVar("S", bound=Settings)


def make_backbone(args: argparse.Namespace) -> Backbone:
    inception = args.backbone == INCEPTION or os.path.isfile(args.backbone)
    size = args.usual_size if args.backbone_size is None and not inception else args.backbone_size
    return load_backbone(args.backbone, size, args.device)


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

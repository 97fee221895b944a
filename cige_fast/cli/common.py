"""Steps that the commands share."""

import argparse
import dataclasses
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from cige_fast.bank import Bank
from cige_fast.base import storage
from cige_fast.base.choices import INCEPTION
from cige_fast.base.settings import Settings
from cige_fast.data.sources import Pairing, Source, pair_sources, pair_with_keys, read_source
from cige_fast.metrics.backbones import Backbone, load_backbone
from cige_fast.reward import Reward

S = TypeVar("S", bound=Settings)


def make_backbone(args: argparse.Namespace) -> Backbone:
    """The backbone that the options of `add_backbone_options` name."""
    is_inception = args.backbone == INCEPTION or os.path.isfile(args.backbone)
    size = args.backbone_size
    if size is None and not is_inception:
        size = args.usual_size
    return load_backbone(args.backbone, size, args.device)


def make_settings(kind: type[S], args: argparse.Namespace, defaults: Mapping[str, Any] = {}) -> S:
    """Settings from the options of `add_settings`, then `defaults`, then the class's own."""
    given = {**defaults, **vars(args)}
    names = (field.name for field in dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind(**{name: given[name] for name in names if name in given})


def make_reward(args: argparse.Namespace, bank: Bank | None = None) -> Reward:
    """The reward that the options name. A bank brings the tokenizer and size that they do not."""
    tokenizer = args.tokenizer
    size = args.size
    if bank is not None:
        tokenizer = tokenizer or bank.shipped_tokenizer
        size = bank.size if size is None else size
    reward = Reward(
        tokenizer,
        args.index,
        beta=args.beta,
        tf=args.tf,
        backend=args.backend,
        size=size,
        precision=args.precision,
        device=args.device,
    )
    if (
        bank is not None
        and reward.size != "native"
        and bank.encoding not in (None, reward.encoding)
    ):
        name = bank.shipped_tokenizer or "<the one that it was built with>"
        raise ValueError(
            "the bank was made with another tokenizer, size or precision; "
            f"give --tokenizer {name} --precision {bank.precision}, and no --size"
        )
    return reward


def read_references(path: str, args: argparse.Namespace) -> Source | Bank:
    """A bank's file, or else a source of images under the options of `add_source_options`."""
    if os.path.isfile(path) and storage.holds(path, "bank"):
        return Bank.load(path)
    return _source(path, args)


def pair_up(generated: str, references: Source | Bank, args: argparse.Namespace) -> Pairing:
    """Each image of a source with its references."""
    if isinstance(references, Bank):
        return pair_with_keys(_source(generated, args), references.keys)
    return pair_sources(_source(generated, args), references)


def _source(path: str, args: argparse.Namespace) -> Source:
    return read_source(path, key=args.key, image=args.image_field, missing_ok=args.skip_unreadable)

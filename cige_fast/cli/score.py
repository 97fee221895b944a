"""`cige score`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from cige_fast.cli.common import Commands, add_tokenizer_options, in_batches
from cige_fast.files import pair_images
from cige_fast.ops.score import FORMS
from cige_fast.reward import Reward


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "score",
        help="score generated images against references",
        description="Scores two files, or two folders paired by relative name without extension.",
    )
    parser.add_argument("generated", metavar="GENERATED")
    parser.add_argument("reference", metavar="REFERENCE")
    parser.add_argument("--json", action="store_true", help="print every score, as one object")
    parser.add_argument("--index", metavar="FILE", help="default: the tokenizer's own")
    parser.add_argument("--beta", type=float, default=0.25, help="default: 0.25")
    parser.add_argument("--tf", choices=FORMS, default="count", help="default: count")
    add_tokenizer_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    pairs = pair_images(args.generated, args.reference)
    reward = Reward(
        args.tokenizer, args.index, args.beta, args.tf,
        backend=args.backend, size=args.size, precision=args.precision, device=args.device,
    )  # fmt: skip

    def score(batch: Sequence[tuple[Path, Path]]) -> Tensor:
        return reward(*zip(*batch, strict=True))

    scores = torch.cat(list(in_batches(score, list(pairs.values()), "pair")))
    mean = float(scores.double().mean())
    if args.json:
        named = dict(zip(pairs, scores.tolist(), strict=True))
        print(
            json.dumps(
                {"mean": mean, "count": len(pairs), "signature": reward.signature, "scores": named}
            )
        )
    else:
        print(f"CIGE {mean:.4f} over {len(pairs)} pair{'s' * (len(pairs) > 1)}\n{reward.signature}")

"""`cige compare`."""

import argparse
import json
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cige_fast.base import ranks
from cige_fast.cli.common import make_reward
from cige_fast.data.batches import in_batches
from cige_fast.data.sources import Item, pair_images
from cige_fast.report.statistics import LEVEL, bootstrap

RESAMPLES = 10_000


def run(args: argparse.Namespace) -> None:
    left, right = pair_images(args.reference, args.a), pair_images(args.reference, args.b)
    samples = [(reference, a[0], right[name][1][0]) for name, (reference, a) in left.items()]
    reward = make_reward(args)

    def score(batch: Sequence[tuple[Item, Item, Item]]) -> Tensor:
        reference, *sides = zip(*batch, strict=True)
        tokens = reward.tokenize(reference)
        return torch.stack([reward(side, tokens) for side in sides], 1)

    batches = in_batches(score, ranks.share(samples), "sample")
    scores = np.array(ranks.gather([both for batch in batches for both in batch.tolist()]))
    if ranks.rank() > 0:
        return
    a, b = scores.T
    estimate = bootstrap(a - b, (-1, 1), RESAMPLES, args.seed)
    difference = estimate.mean
    low, high = estimate.interval or (-1, 1)
    p_value = estimate.p_value or 1.0
    if args.json:
        figures = {
            "mean_a": a.mean(),
            "mean_b": b.mean(),
            "difference": difference,
            "interval": [low, high],
            "p_value": p_value,
        }
        print(json.dumps({**figures, "count": len(a), "signature": reward.signature}))
    else:
        print(f"A {a.mean():.4f}, B {b.mean():.4f} over {len(a)} images")
        print(
            f"A - B = {difference:+.4f} "
            f"({LEVEL:.0%} interval {low:+.4f} to {high:+.4f}), p = {p_value:.2g}"
        )
        print(reward.signature)

"""`cige physical`."""

import argparse
import json
import sys
from collections.abc import Mapping
from typing import Any

import torch

from cige_fast.cli.common import make_settings
from cige_fast.data.batches import one_pass
from cige_fast.data.sources import list_source
from cige_fast.physical import Recipe, Scorer, train
from cige_fast.physical.labels import check_both_classes, read_labels
from cige_fast.physical.scorer import assess


def _table(figures: Mapping[str, Any]) -> str:
    both = figures, figures["majority_baseline"]
    rows = {name: [side[name] for side in both] for name in ("accuracy", "auc")}
    for label in figures["classes"]:
        for name in "precision", "recall", "f1":
            rows[f"{name}, {label}"] = [side["classes"][label][name] for side in both]
    lines = [f"{name:<24}{ours:>8.3f}{baseline:>10.3f}" for name, (ours, baseline) in rows.items()]
    return "\n".join([f"{figures['count']} images".ljust(24) + "  scorer  majority", *lines])


def run_train(args: argparse.Namespace) -> None:
    report = train(args.labels, args.output, make_settings(Recipe, args), args.device)
    print(f"wrote {args.output}; these figures are of the test part", file=sys.stderr)
    print(json.dumps(report) if args.json else _table(report["test"]))


def run_score(args: argparse.Namespace) -> None:
    names, images = zip(*list_source(args.images, distinct=True), strict=True)
    if len(set(names)) < len(names):  # a manifest's key may stand for several files
        names = tuple(map(str, images))
    scorer = Scorer(args.scorer, device=args.device)
    batches = one_pass(images, {"scorer": scorer.describe}, "scoring")["scorer"]
    scores = dict(zip(names, torch.cat([some for some, _ in batches]).tolist(), strict=True))
    mean = sum(scores.values()) / len(scores)
    if not args.json:
        print(*(f"{score:6.2f}  {name}" for name, score in scores.items()), sep="\n")
        print(f"mean {mean:.2f} over {len(scores)} images; {scorer.signature}")
        return
    attributes = {
        attribute: dict(
            zip(names, (v for _, some in batches for v in some[attribute]), strict=True)
        )
        for attribute in scorer.network.attributes
    }
    result = {"mean": mean, "count": len(scores), "signature": scorer.signature}
    print(json.dumps(result | {"scores": scores, "attributes": attributes}))


def run_eval(args: argparse.Namespace) -> None:
    examples, scorer = read_labels(args.labels), Scorer(args.scorer, device=args.device)
    seen = set(scorer.trained_on.tolist())
    if args.unseen:
        examples = [example for example in examples if example.digest not in seen]
        check_both_classes(examples, f"the unseen part of {args.labels}")
    if known := sum(example.digest in seen for example in examples):
        print(
            f"cige: the scorer was trained on {known} of these images; --unseen skips them",
            file=sys.stderr,
        )
    batches = one_pass([example.image for example in examples], {"scorer": scorer}, "scoring")
    figures = assess([example.label for example in examples], torch.cat(batches["scorer"]))
    figures |= {"trained_on": known, "signature": scorer.signature}
    print(json.dumps(figures) if args.json else _table(figures))

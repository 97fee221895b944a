"""`cige physical`."""

import argparse
import sys
import warnings
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch

from cige_fast.base.choices import TableFormat
from cige_fast.cli.common import make_settings
from cige_fast.cli.printing import as_json, remark
from cige_fast.data.batches import Unreadable, one_pass
from cige_fast.data.sources import read_source
from cige_fast.physical import ChanceWarning, Recipe, Scorer, train
from cige_fast.physical.assessment import assess, doubt
from cige_fast.physical.labels import check_both_classes, read_labels
from cige_fast.physical.splits import groups_of
from cige_fast.report.statistics import LEVEL
from cige_fast.report.tables import table


def _say_any_doubt(folder: object, report: Mapping[str, Any]) -> None:
    """What `ChanceWarning` says in Python, as one plain line."""
    if reason := doubt(report["test"]):
        remark(f"the scorer {folder} {reason}")


def _load(args: argparse.Namespace) -> Scorer:
    scorer = Scorer(args.scorer, device=args.device, allow_chance=True)
    _say_any_doubt(args.scorer, scorer.report)
    return scorer


def _table(figures: Mapping[str, Any], form: TableFormat) -> str:
    baseline = figures["majority_baseline"]
    rows = []
    for name in "accuracy", "auc":
        low, high = figures[f"{name}_interval"]
        rows.append([name, figures[name], f"{low:.3f} to {high:.3f}", baseline[name]])
    for label, ours in figures["classes"].items():
        for name in "precision", "recall", "f1":
            rows.append([f"{name}, {label}", ours[name], None, baseline["classes"][label][name]])
    title = f"{figures['count']} images in {figures['groups']} groups"
    return table([title, "scorer", f"{LEVEL:.0%} interval", "majority"], rows, form)


def run_train(args: argparse.Namespace) -> None:
    """Trains a scorer, and prints its figures on held-out groups."""
    with warnings.catch_warnings(action="ignore", category=ChanceWarning):
        report = train(args.labels, args.output, make_settings(Recipe, args), args.device)
    origin = "cross-validated" if report["cross_validated"] else "of the test part"
    print(f"wrote {args.output}; these figures are {origin}", file=sys.stderr)
    _say_any_doubt(args.output, report)
    print(as_json(report) if args.json else _table(report["test"], args.format))


def run_score(args: argparse.Namespace) -> None:
    """Prints each image's score."""
    source = read_source(args.images, image=args.image_field, missing_ok=args.skip_unreadable)
    entries = source.by_name()
    scorer = _load(args)
    with Unreadable(skip=args.skip_unreadable) as unreadable:
        items = [entry.item for entry in entries.values()]
        batches = one_pass(items, {"scorer": scorer.describe}, "scoring", unreadable)["scorer"]
    kept = set(unreadable.kept(items))
    names = [name for name, entry in entries.items() if entry.item in kept]
    values = torch.cat([batch.scores for batch in batches]).tolist()
    scores = dict(zip(names, values, strict=True))
    mean = fmean(values)
    if not args.json:
        print(table(["name", "score"], scores.items(), args.format))
        summary = f"mean {mean:.2f} over {len(scores)} images; {scorer.signature}"
        print(summary, file=sys.stdout if args.format == "text" else sys.stderr)
        return
    attributes = {}
    for attribute in scorer.network.attributes:
        likeliest = [value for batch in batches for value in batch.attributes[attribute]]
        attributes[attribute] = dict(zip(names, likeliest, strict=True))
    result = {
        "mean": mean,
        "count": len(scores),
        "signature": scorer.signature,
        "scores": scores,
        "attributes": attributes,
        "skipped": unreadable.names,
    }
    print(as_json(result))


def run_eval(args: argparse.Namespace) -> None:
    """Prints how well a scorer agrees with a file of labels."""
    examples = read_labels(args.labels)
    scorer = _load(args)
    seen = set(scorer.trained_on.tolist())
    if args.unseen:
        examples = [example for example in examples if example.digest not in seen]
        check_both_classes(examples, f"the unseen part of {args.labels}")
    known = sum(example.digest in seen for example in examples)
    if known:
        remark(f"the scorer was trained on {known} of these images; --unseen skips them")
    batches = one_pass([example.image for example in examples], {"scorer": scorer}, "scoring")
    labels = [example.label for example in examples]
    figures = assess(labels, torch.cat(batches["scorer"]).cpu(), groups_of(examples))
    figures |= {"trained_on": known, "signature": scorer.signature}
    print(as_json(figures) if args.json else _table(figures, args.format))

"""`cige eval` and `cige stats`."""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cige_fast.base import ranks
from cige_fast.base.choices import TableFormat
from cige_fast.base.scalars import as_integer
from cige_fast.cli.common import make_backbone, make_reward
from cige_fast.cli.printing import INTERVAL, as_json, counted, interval_text, print_table, remark
from cige_fast.data.sources import read_source
from cige_fast.metrics import Statistics
from cige_fast.metrics.evaluation import evaluate
from cige_fast.metrics.features import check_count
from cige_fast.metrics.frechet import arrays_in
from cige_fast.metrics.inputs import Inputs
from cige_fast.metrics.readings import Readings, read_all
from cige_fast.physical import Scorer
from cige_fast.report import outputs


def _holds_statistics(path: Path) -> bool:
    return {"mu", "backbone", "format_version"} <= arrays_in(path)


STATISTICS = outputs.Kind("a file from `cige stats`", {".npz": _holds_statistics})


def run_eval(args: argparse.Namespace) -> None:
    """Measures a set of images, and prints the figures."""
    inputs = Inputs(
        generated=args.generated,
        reference=args.reference,
        captions=args.captions,
        key=args.key,
        image_field=args.image_field,
        skip_unreadable=args.skip_unreadable,
        backbone=args.backbone,
        backbone_size=args.backbone_size,
        clip=args.clip,
        detector=args.detector,
        detector_threshold=args.detector_threshold,
        reward=lambda: make_reward(args),
        scorer=Scorer(args.physical, device=args.device) if args.physical else None,
        seed=as_integer(args.seed, "--seed", 0, 2**62),
        device=args.device,
    )
    result = evaluate(inputs, args.metrics)
    if result is None:
        return
    figures = result["metrics"]
    for rule in {figure["paired"] for figure in figures.values() if "paired" in figure}:
        remark(f"paired {rule}")
    if args.json:
        for figure in figures.values():
            remark(figure.get("note"))
        print(as_json(result))
    else:
        _print_figures(figures, result["count"], args.format)


def _print_figures(figures: Mapping[str, Mapping[str, Any]], count: int, form: TableFormat) -> None:
    rows = []
    for name, figure in figures.items():
        interval = figure.get("interval")
        if form == "csv":
            numbers = [figure["value"], *(interval or (None, None))]
        else:
            numbers = [f"{figure['value']:.4f}", interval_text(interval)]
        # A caveat stays in its figure's row, so that it is not lost when the table is copied.
        about = [figure[part] for part in ("by", "note") if part in figure]
        rows.append([name, *numbers, "; ".join(about)])
    spread = ["low", "high"] if form == "csv" else [INTERVAL]
    print_table(["metric", "value", *spread, "by"], rows, form, [counted(count, "image")])


def run_stats(args: argparse.Namespace) -> None:
    """Stores the features of a set of images, with their mean and covariance."""
    with outputs.claim(args.output, STATISTICS):
        images = read_source(
            args.source, image=args.image_field, missing_ok=args.skip_unreadable
        ).items
        check_count(len(images), args.source)
        backbone = make_backbone(args)
        readings = Readings(lambda batch: [backbone(batch).features], images)
        unreadable = read_all([readings], "reference", args.skip_unreadable)
        if ranks.rank() > 0:
            return
        features = readings.of(unreadable.kept(images))
        Statistics.of(features, backbone.name, args.source).save(args.output)
    print(f"wrote {args.output}: {len(features)} images, {backbone.name}", file=sys.stderr)

"""`cige eval` and `cige stats`."""

import argparse
import json
import sys
from pathlib import Path

from cige_fast.base import ranks
from cige_fast.cli.common import (
    make_backbone,
    make_reward,
)
from cige_fast.metrics import Statistics
from cige_fast.metrics.backbones import Outputs
from cige_fast.metrics.evaluation import Inputs, distinct_images, evaluate, read
from cige_fast.metrics.features import check_count
from cige_fast.metrics.frechet import arrays_in
from cige_fast.physical import Scorer
from cige_fast.report.outputs import check_output


def run_eval(args: argparse.Namespace) -> None:
    inputs = Inputs(
        args.generated,
        args.reference,
        args.captions,
        args.backbone,
        args.backbone_size,
        args.clip,
        args.detector,
        args.detector_threshold,
        lambda: make_reward(args),
        Scorer(args.physical, device=args.device) if args.physical else None,
        args.seed,
        args.device,
    )
    if (result := evaluate(inputs, args.metrics)) is None:
        return
    if args.json:
        print(json.dumps(result))
        return
    print(f"{result['count']} images")
    for name, figure in result["metrics"].items():
        print(f"{name:<22}{figure['value']:>10.4f}  {figure['by']}")


def _holds_statistics(path: Path) -> bool:
    return {"mu", "backbone", "format_version"} <= arrays_in(path)


def run_stats(args: argparse.Namespace) -> None:
    check_output(args.output, _holds_statistics, "is not from `cige stats`", [".npz"])
    images = [item for _, item in distinct_images(args.source)]
    check_count(len(images), args.source)
    backbone = make_backbone(args)
    batches = read(images, {"backbone": backbone}, "reference")["backbone"]
    if ranks.rank() == 0:
        Statistics.of(Outputs.join(batches).features, backbone.name).save(args.output)
        print(f"wrote {args.output}: {len(images)} images, {backbone.name}", file=sys.stderr)

"""`cige eval` and `cige stats`."""

import argparse
import json
import sys
from pathlib import Path

from cige_fast.base import ranks
from cige_fast.cli.common import (
    Commands,
    add_backbone_options,
    add_device,
    add_reward_options,
    make_backbone,
    make_reward,
)
from cige_fast.metrics import Statistics, alignment, objects
from cige_fast.metrics.backbones import Outputs
from cige_fast.metrics.evaluation import METRICS, Inputs, distinct_images, evaluate, read
from cige_fast.metrics.features import check_count
from cige_fast.metrics.frechet import arrays_in
from cige_fast.physical import Scorer
from cige_fast.report.outputs import check_output


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("eval", help="FID and other standard metrics, in one pass")
    parser.add_argument("generated", metavar="GENERATED")
    parser.add_argument(
        "reference", metavar="REFERENCE", nargs="?", help="real images, or their statistics (.npz)"
    )
    parser.add_argument(
        "--metrics", metavar="NAMES", type=lambda text: text.lower().replace(",", " ").split(),
        help=f"any of {','.join(METRICS)}; default: the usual ones for the inputs that are given",
    )  # fmt: skip
    parser.add_argument(
        "--captions", metavar="FILE", type=Path, help="COCO captions or instances, or a manifest"
    )
    add_backbone_options(parser)
    parser.add_argument("--clip", default=alignment.CLIP, help="default: %(default)s")
    parser.add_argument("--detector", default=objects.DETECTOR, help="default: %(default)s")
    parser.add_argument(
        "--detector-threshold", type=float, default=objects.THRESHOLD, help="default: %(default)s"
    )
    parser.add_argument("--physical", metavar="FOLDER", help="from `cige physical train`")
    parser.add_argument("--seed", type=int, default=0, help="of R-precision; default: 0")
    parser.add_argument("--json", action="store_true")
    add_reward_options(parser)
    parser.set_defaults(run=run_eval)

    parser = commands.add_parser("stats", help="store a reference set's statistics for `cige eval`")
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("-o", "--output", metavar="FILE.npz", type=Path, required=True)
    add_backbone_options(parser)
    add_device(parser)
    parser.set_defaults(run=run_stats)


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

"""The options of `cige eval` and `cige stats`."""

from pathlib import Path

from cige_fast.base.choices import CLIP, DETECTOR, DETECTOR_THRESHOLD, METRICS
from cige_fast.cli.parsers.options import (
    Commands,
    add_backbone_options,
    add_device,
    add_reward_options,
    runs,
)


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
    parser.add_argument("--clip", default=CLIP, help="default: %(default)s")
    parser.add_argument("--detector", default=DETECTOR, help="default: %(default)s")
    parser.add_argument(
        "--detector-threshold", type=float, default=DETECTOR_THRESHOLD, help="default: %(default)s"
    )
    parser.add_argument("--physical", metavar="FOLDER", help="from `cige physical train`")
    parser.add_argument("--seed", type=int, default=0, help="of R-precision; default: 0")
    parser.add_argument("--json", action="store_true")
    add_reward_options(parser, native=True)
    runs(parser, "evaluate:run_eval")

    parser = commands.add_parser("stats", help="store a reference set's statistics for `cige eval`")
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("-o", "--output", metavar="FILE.npz", type=Path, required=True)
    add_backbone_options(parser)
    add_device(parser)
    runs(parser, "evaluate:run_stats")

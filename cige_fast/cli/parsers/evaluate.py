"""The options of `cige eval` and `cige stats`."""

from pathlib import Path

from cige_fast.base.choices import CLIP, DETECTOR, DETECTOR_THRESHOLD, METRICS
from cige_fast.cli.parsers.options import (
    Commands,
    add_backbone_options,
    add_device,
    add_output_formats,
    add_reward_options,
    add_source_options,
    runs,
    split_names,
)


def add_command(commands: Commands) -> None:
    """Adds `cige eval` and `cige stats`."""
    _add_eval(commands)
    _add_stats(commands)


def _add_eval(commands: Commands) -> None:
    parser = commands.add_parser("eval", help="FID and other standard metrics, in one pass")
    parser.add_argument("generated", metavar="GENERATED", help="a source of generated images")
    parser.add_argument(
        "reference",
        metavar="REFERENCE",
        nargs="?",
        help="a source of real images, or their statistics (.npz)",
    )
    parser.add_argument(
        "--metrics",
        metavar="NAMES",
        type=split_names,
        help=f"any of {', '.join(METRICS)}, joined by commas; "
        "default: the usual ones for the inputs that are given",
    )
    parser.add_argument(
        "--captions",
        metavar="FILE",
        type=Path,
        help="COCO captions or instances, or a manifest; default: those that GENERATED holds",
    )
    add_backbone_options(parser)
    parser.add_argument(
        "--clip",
        default=CLIP,
        help="the transformers model that embeds images and captions; default: %(default)s",
    )
    parser.add_argument(
        "--detector",
        default=DETECTOR,
        help="the transformers model that finds objects; default: %(default)s",
    )
    parser.add_argument(
        "--detector-threshold",
        type=float,
        default=DETECTOR_THRESHOLD,
        help="the confidence above which an object counts as found; default: %(default)s",
    )
    parser.add_argument(
        "--physical", metavar="FOLDER", help="a scorer that `cige physical train` wrote"
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=0,
        help="the seed by which R-precision draws other captions; default: 0",
    )
    add_output_formats(parser)
    add_source_options(parser)
    add_reward_options(parser, native=True)
    runs(parser, "evaluate:run_eval")


def _add_stats(commands: Commands) -> None:
    parser = commands.add_parser("stats", help="store a reference set's statistics for `cige eval`")
    parser.add_argument("source", metavar="SOURCE", help="a source of real images")
    parser.add_argument(
        "-o", "--output", metavar="FILE.npz", type=Path, required=True, help="the file to write"
    )
    add_backbone_options(parser)
    add_source_options(parser, key=False)
    add_device(parser)
    runs(parser, "evaluate:run_stats")

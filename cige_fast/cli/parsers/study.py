"""The options of `cige study`."""

import argparse
from pathlib import Path

from cige_fast.base.choices import CLIP
from cige_fast.cli.parsers.options import (
    Commands,
    add_actions,
    add_backbone_options,
    add_output_formats,
    add_reward_options,
    add_source_options,
    runs,
)


def add_command(commands: Commands) -> None:
    """Adds `cige study` and its studies."""
    actions = add_actions(commands, "study", "find how far CIGE can be trusted with a tokenizer")
    _add_people(actions)
    _add_sanity(actions)
    _add_disturbance(actions)
    _add_sample_size(actions)
    _add_correlation(actions)
    _add_settings(actions)


def _add_study(
    actions: Commands, name: str, summary: str, *, native: bool = False
) -> argparse.ArgumentParser:
    parser = actions.add_parser(name, help=summary, description=summary)
    add_output_formats(parser)
    add_reward_options(parser, native=native)
    parser.set_defaults(key=None, skip_unreadable=False)  # for a study that lacks these options
    runs(parser, f"study:run_{name.replace('-', '_')}", alone=True)
    return parser


def _add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seed", type=int, default=0, help="the seed of the study's random draws; default: 0"
    )


def _add_figure(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE.png",
        type=Path,
        default=Path(default),
        help="where the study's figure is written; default: %(default)s",
    )


def _add_photos(parser: argparse.ArgumentParser, about: str, *, key: bool = False) -> None:
    parser.add_argument("photos", metavar="PHOTOS", help=f"{about}: a folder or any other source")
    add_source_options(parser, key=key)
    _add_seed(parser)


def _add_optional_backbone(parser: argparse.ArgumentParser) -> None:
    add_backbone_options(parser)
    parser.add_argument(
        "--cige-only", action="store_true", help="leave out the metrics that need a backbone"
    )


def _add_people(actions: Commands) -> None:
    summary = "how well the scores agree with people's judgements"
    parser = _add_study(actions, "people", summary, native=True)
    parser.add_argument(
        "folders",
        metavar="FOLDER",
        nargs="+",
        help="a folder with pairs.csv, triplets.csv or labels.csv, or a folder of such folders",
    )
    parser.add_argument(
        "--skip-unreadable",
        action="store_true",
        help="leave out the images that cannot be read, with their judgements, and name them",
    )


def _add_sanity(actions: Commands) -> None:
    summary = "whether unrelated images score low, and nearly equal ones high"
    parser = _add_study(actions, "sanity", summary)
    _add_photos(parser, "varied photos, no two alike")


def _add_disturbance(actions: Commands) -> None:
    summary = "whether each metric gets worse at every level of six disturbances"
    parser = _add_study(actions, "disturbance", summary)
    _add_photos(parser, "the photos to disturb")
    parser.add_argument(
        "--other",
        metavar="SOURCE",
        required=True,
        help="different images, which replace some of the photos as contamination",
    )
    parser.add_argument(
        "--captions",
        metavar="FILE",
        type=Path,
        help="the photos' captions, as a manifest or in COCO's format; adds CLIPScore",
    )
    parser.add_argument(
        "--clip", metavar="NAME", default=CLIP, help="the model of CLIPScore; default: %(default)s"
    )
    _add_optional_backbone(parser)
    _add_figure(parser, "disturbance.png")


def _add_sample_size(actions: Commands) -> None:
    summary = "how far each metric, taken on a few images, strays from its value on all"
    parser = _add_study(actions, "sample-size", summary)
    _add_photos(parser, "the reference images", key=True)
    parser.add_argument(
        "--generated",
        metavar="SOURCE",
        help="generated images, paired with the references as in `cige score`; "
        "default: blurred copies of the references",
    )
    parser.add_argument(
        "--repeats",
        type=int,
        default=100,
        help="how many random subsets of each size are drawn; default: 100",
    )
    _add_optional_backbone(parser)
    _add_figure(parser, "sample-size.png")


def _add_correlation(actions: Commands) -> None:
    summary = "how CIGE and the Fréchet distance move together over checkpoints"
    parser = _add_study(actions, "correlation", summary)
    parser.add_argument(
        "folders", metavar="FOLDER", nargs="+", help="for each checkpoint, its samples or its model"
    )
    parser.add_argument(
        "--reference",
        metavar="SOURCE",
        required=True,
        help="the samples' references, or held-out photos to judge the models on",
    )
    parser.add_argument(
        "--real",
        metavar="SOURCE",
        help="the photos that the models' samples should resemble; default: those of --reference",
    )
    parser.add_argument(
        "--count",
        type=int,
        default=1000,
        help="how many samples each model draws for its distance; default: 1000",
    )
    add_source_options(parser, key=True, skip=False)
    _add_seed(parser)
    add_backbone_options(parser)
    _add_figure(parser, "correlation.png")


def _add_settings(actions: Commands) -> None:
    summary = "what n, beta and the term frequency do to a tokenizer's scores"
    parser = _add_study(actions, "settings", summary)
    _add_photos(parser, "the photos to damage and score")
    parser.add_argument(
        "--corpus",
        metavar="SOURCE",
        help="other photos, from which indexes of n = 1 to 3 are built; default: only --index",
    )
    _add_figure(parser, "settings.png")

"""The options of `cige rl`."""

import argparse
from pathlib import Path

from cige_fast.cli.parsers.options import (
    Commands,
    add_actions,
    add_backbone_options,
    add_device,
    add_reward_options,
    add_settings,
    add_source_options,
    runs,
)
from cige_fast.rl.recipes import (
    BACKBONE,
    BACKBONE_SIZE,
    DDIM_STEPS,
    FINETUNING,
    NETWORKS,
    PRESETS,
    TEACHER_STEPS,
    GeneratorRecipe,
    Plan,
    RewardRecipe,
)

_TEACHER = (
    "a teacher from `cige rl pretrain`, or an unconditional DDPMPipeline's folder or hub name"
)


def add_command(commands: Commands) -> None:
    """Adds `cige rl` and its actions."""
    actions = add_actions(commands, "rl", "train consistency models, and fine-tune them on CIGE")
    _add_pretrain(actions)
    _add_distil(actions)
    _add_finetune(actions)
    _add_sample(actions)
    _add_experiment(actions)


def _action(actions: Commands, name: str, summary: str) -> argparse.ArgumentParser:
    return actions.add_parser(name, help=summary, description=summary)


def _add_output(parser: argparse.ArgumentParser, about: str) -> None:
    parser.add_argument("-o", "--output", metavar="FOLDER", type=Path, required=True, help=about)


def _add_photos_and_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="the training photos")
    _add_output(parser, "where the results go; a run that was stopped there is resumed")
    add_source_options(parser, key=False, skip=False)


def _add_classes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--classes", action="store_true", help="take each photo's subfolder as its class"
    )


def _add_pretrain(actions: Commands) -> None:
    summary = "train an EDM teacher, or a consistency model, from scratch"
    parser = _action(actions, "pretrain", summary)
    _add_photos_and_output(parser)
    parser.add_argument(
        "--kind",
        choices=("teacher", "consistency"),
        default="teacher",
        help="which model is trained; default: teacher",
    )
    parser.add_argument(
        "--network",
        default="small",
        help=f"the network: {', '.join(NETWORKS)}, or a UNet2DModel's config.json; default: small",
    )
    parser.add_argument(
        "--size", type=int, help="the side of the images in pixels; default: the network's"
    )
    _add_classes(parser)
    add_settings(parser, GeneratorRecipe)
    add_device(parser)
    runs(parser, "rl:run_pretrain")


def _add_distil(actions: Commands) -> None:
    parser = _action(actions, "distil", "distil a consistency model from a teacher")
    parser.add_argument("teacher", metavar="TEACHER", help=_TEACHER)
    _add_photos_and_output(parser)
    add_settings(parser, GeneratorRecipe)
    add_device(parser)
    runs(parser, "rl:run_distil")


def _add_finetune(actions: Commands) -> None:
    parser = _action(actions, "finetune", "fine-tune a consistency model on CIGE")
    parser.add_argument(
        "model", metavar="MODEL", help="a ConsistencyModelPipeline's folder or hub name"
    )
    _add_photos_and_output(parser)
    parser.add_argument("--teacher", help=f"{_TEACHER}, to distil from beside the reward")
    parser.add_argument(
        "--preset",
        choices=PRESETS,
        help="the paper's settings, with --tokenizer vqvae and --tf count; other options override",
    )
    add_settings(parser, GeneratorRecipe, RewardRecipe, defaults=FINETUNING)
    add_reward_options(parser)
    parser.set_defaults(tf=None)  # so that a preset can choose it
    runs(parser, "rl:run_finetune")


def _levels(text: str) -> list[int]:
    try:
        return [int(level) for level in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"must be whole numbers with commas between them, such as 0,22, not {text!r}"
        ) from None


def _add_sample(actions: Commands) -> None:
    parser = _action(actions, "sample", "write a model's samples as PNG files")
    parser.add_argument("model", metavar="MODEL", help=f"a consistency model, {_TEACHER}")
    _add_output(parser, "a new folder for the images")
    parser.add_argument("--count", type=int, default=64, help="how many images; default: 64")
    parser.add_argument(
        "--seed", type=int, default=0, help="image i is drawn from this seed plus i; default: 0"
    )
    steps = parser.add_mutually_exclusive_group()
    steps.add_argument(
        "--steps",
        type=int,
        help=f"the steps that an image takes; default: 1, or {TEACHER_STEPS} for an EDM teacher "
        f"and {DDIM_STEPS} for a DDPM",
    )
    steps.add_argument(
        "--levels",
        type=_levels,
        dest="steps",
        metavar="0,N,...",
        help="the noise level of each step of a consistency model, by its number from 0, the "
        "highest; default: evenly spaced",
    )
    parser.add_argument(
        "--label", help="the class of every image, by name or number; default: each in turn"
    )
    add_device(parser)
    runs(parser, "rl:run_sample", alone=True)


def _add_experiment(actions: Commands) -> None:
    summary = "train a teacher and its student, and fine-tune that on CIGE and on its rivals"
    parser = _action(actions, "experiment", summary)
    _add_photos_and_output(parser)
    parser.add_argument(
        "--heldout", metavar="SOURCE", required=True, help="other photos, to judge the models on"
    )
    parser.add_argument("--quick", action="store_true", help="make it a short trial of every stage")
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")
    _add_classes(parser)
    add_settings(parser, Plan)
    add_backbone_options(parser, BACKBONE, BACKBONE_SIZE)
    add_reward_options(parser)
    runs(parser, "rl:run_experiment", alone=True)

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
    runs,
)
from cige_fast.rl.recipes import (
    BACKBONE,
    BACKBONE_SIZE,
    FINETUNING,
    NETWORKS,
    PRESETS,
    TEACHER_STEPS,
    GeneratorRecipe,
    Plan,
    RewardRecipe,
)


def add_command(commands: Commands) -> None:
    actions = add_actions(commands, "rl", "train consistency models, and fine-tune them on CIGE")

    def action(name: str, summary: str, *positional: tuple[str, str]) -> argparse.ArgumentParser:
        parser = actions.add_parser(name, help=summary, description=summary)
        for argument, about in positional:
            parser.add_argument(argument, metavar=argument.upper(), help=about)
        parser.add_argument("-o", "--output", metavar="FOLDER", type=Path, required=True)
        return parser

    source = "source", "the training photos"
    model = "model", "a ConsistencyModelPipeline's folder or hub name"
    parser = action(
        "pretrain", "train an EDM teacher, or a consistency model, from scratch", source
    )
    parser.add_argument("--kind", choices=("teacher", "consistency"), default="teacher")
    parser.add_argument(
        "--network", default="small", help=f"{', '.join(NETWORKS)}, or a UNet2DModel's config.json"
    )
    parser.add_argument("--size", type=int, help="of the images; default: the network's")
    parser.add_argument(
        "--classes", action="store_true", help="condition on each photo's subfolder"
    )
    add_settings(parser, GeneratorRecipe)
    add_device(parser)
    runs(parser, "rl:run_pretrain")

    teacher = "teacher", "from `cige rl pretrain`"
    parser = action("distil", "distil a consistency model from a teacher", teacher, source)
    add_settings(parser, GeneratorRecipe)
    add_device(parser)
    runs(parser, "rl:run_distil")

    parser = action("finetune", "fine-tune a consistency model on CIGE", model, source)
    parser.add_argument("--teacher", metavar="FOLDER", help="distil from it beside the reward")
    parser.add_argument("--preset", choices=PRESETS, help="the paper's settings; options override")
    add_settings(parser, GeneratorRecipe, RewardRecipe, defaults=FINETUNING)
    add_reward_options(parser)
    parser.set_defaults(tf=None)  # so that a preset can choose it
    runs(parser, "rl:run_finetune")

    parser = action("sample", "write samples as PNG files", model)
    for option, default, about in (
        ("--count", 64, "images"), ("--seed", 0, "of the first image"),
    ):  # fmt: skip
        parser.add_argument(option, type=int, default=default, help=f"{about}; default: {default}")
    parser.add_argument("--steps", type=int, help=f"default: 1, or {TEACHER_STEPS} for a teacher")
    parser.add_argument("--label", help="a class's name or number; default: each in turn")
    add_device(parser)
    runs(parser, "rl:run_sample", alone=True)

    parser = action("experiment", "teacher, student, and fine-tuning beside a control", source)
    parser.add_argument("--heldout", metavar="SOURCE", required=True, help="photos to evaluate on")
    parser.add_argument("--quick", action="store_true", help="a two-minute trial of every stage")
    parser.add_argument("--json", action="store_true")
    add_settings(parser, Plan)
    add_backbone_options(parser, BACKBONE, BACKBONE_SIZE)
    add_reward_options(parser, tf=False)
    runs(parser, "rl:run_experiment", alone=True)

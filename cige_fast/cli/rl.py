"""`cige rl`."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from cige_fast.base import ranks, storage
from cige_fast.base.checks import as_integer
from cige_fast.cli.common import (
    Commands,
    add_actions,
    add_backbone_options,
    add_device,
    add_reward_options,
    add_settings,
    make_backbone,
    make_reward,
    make_settings,
)
from cige_fast.data.batches import prefetched
from cige_fast.rl import experiment, report
from cige_fast.rl.data import Photos
from cige_fast.rl.evaluation import BACKBONE, BACKBONE_SIZE, samples
from cige_fast.rl.model import Denoiser
from cige_fast.rl.objectives import (
    Consistency,
    ConsistencyFromScratch,
    Denoising,
    Finetuning,
    Objective,
)
from cige_fast.rl.recipes import (
    FINETUNING,
    NETWORKS,
    PRESETS,
    GeneratorRecipe,
    RewardRecipe,
    network,
)
from cige_fast.rl.trainer import train

TEACHER_STEPS = 18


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
    parser.set_defaults(run=run_pretrain)

    teacher = "teacher", "from `cige rl pretrain`"
    parser = action("distil", "distil a consistency model from a teacher", teacher, source)
    add_settings(parser, GeneratorRecipe)
    add_device(parser)
    parser.set_defaults(run=run_distil)

    parser = action("finetune", "fine-tune a consistency model on CIGE", model, source)
    parser.add_argument("--teacher", metavar="FOLDER", help="distil from it beside the reward")
    parser.add_argument("--preset", choices=PRESETS, help="the paper's settings; options override")
    add_settings(parser, GeneratorRecipe, RewardRecipe, defaults=FINETUNING)
    add_reward_options(parser, tf=FINETUNING["tf"])
    parser.set_defaults(run=run_finetune, tf=None)

    parser = action("sample", "write samples as PNG files", model)
    for option, default, about in (
        ("--count", 64, "images"), ("--seed", 0, "of the first image"),
    ):  # fmt: skip
        parser.add_argument(option, type=int, default=default, help=f"{about}; default: {default}")
    parser.add_argument("--steps", type=int, help=f"default: 1, or {TEACHER_STEPS} for a teacher")
    parser.add_argument("--label", help="a class's name or number; default: each in turn")
    add_device(parser)
    parser.set_defaults(run=run_sample, alone=True)

    parser = action("experiment", "teacher, student, and fine-tuning beside a control", source)
    parser.add_argument("--heldout", metavar="SOURCE", required=True, help="photos to evaluate on")
    parser.add_argument("--quick", action="store_true", help="a two-minute trial of every stage")
    parser.add_argument("--json", action="store_true")
    add_settings(parser, experiment.Plan)
    add_backbone_options(parser, BACKBONE, BACKBONE_SIZE)
    add_reward_options(parser, tf=None)
    parser.set_defaults(run=run_experiment, alone=True)


def _train(
    objective: Objective, photos: Photos, recipe: GeneratorRecipe, args: argparse.Namespace
) -> None:
    train(objective, photos, recipe, args.output, args.device)
    if ranks.rank() == 0:
        print(f"wrote {args.output}: {recipe.steps} steps", file=sys.stderr)


def run_pretrain(args: argparse.Namespace) -> None:
    recipe, photos = make_settings(GeneratorRecipe, args), Photos(args.source)
    config = network(args.network) | ({} if args.size is None else {"sample_size": args.size})
    classes = photos.classes() if args.classes else None
    model = Denoiser.new(config, args.kind == "teacher", recipe.seed, classes)
    objective = (
        Denoising(model) if model.is_teacher else ConsistencyFromScratch(model, None, recipe)
    )
    _train(objective, photos, recipe, args)


def run_distil(args: argparse.Namespace) -> None:
    recipe, photos = make_settings(GeneratorRecipe, args), Photos(args.source)
    teacher = Denoiser.load(args.teacher)
    _train(Consistency(teacher.student(), teacher, recipe), photos, recipe, args)


def run_finetune(args: argparse.Namespace) -> None:
    defaults = FINETUNING | PRESETS.get(args.preset, {})
    recipe, rewarding = (
        make_settings(GeneratorRecipe, args, defaults),
        make_settings(RewardRecipe, args, defaults),
    )
    args.tf = args.tf or defaults["tf"]
    photos, reward, model = Photos(args.source), make_reward(args), Denoiser.load(args.model)
    teacher = Denoiser.load(args.teacher) if args.teacher else None
    _train(Finetuning(model, teacher, recipe, reward, rewarding), photos, recipe, args)


def run_sample(args: argparse.Namespace) -> None:
    count = as_integer(args.count, "--count", 1, 10**7)
    seed = as_integer(args.seed, "--seed", 0, 2**62)
    model = Denoiser.load(args.model).to(args.device)
    steps = (TEACHER_STEPS if model.is_teacher else 1) if args.steps is None else args.steps
    label = None if args.label is None else model.label(args.label)
    with (
        storage.new_folder(args.output) as folder,
        tqdm(total=count, unit="image", disable=None) as bar,
    ):

        def write(numbered: tuple[int, np.ndarray]) -> None:
            Image.fromarray(numbered[1]).save(folder / f"{numbered[0]:07}.png")

        numbers = iter(range(count))
        batches = samples(model, range(count), seed, steps, label)
        for done in prefetched(write, ([(next(numbers), one) for one in some] for some in batches)):
            bar.update(len(done))
    print(f"wrote {args.output}: {count} images", file=sys.stderr)


def run_experiment(args: argparse.Namespace) -> None:
    plan = make_settings(experiment.Plan, args, experiment.QUICK if args.quick else {})
    rewards = {tf: make_reward(argparse.Namespace(**vars(args), tf=tf)) for tf in ("count", "log")}
    results = experiment.run(
        args.source, args.heldout, args.output, plan, rewards, make_backbone(args), args.device
    )
    print(json.dumps(results) if args.json else report.table(results))

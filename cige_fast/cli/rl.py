"""`cige rl`."""

import argparse
import json
import sys

import numpy as np
from PIL import Image
from tqdm import tqdm

from cige_fast.base import ranks, storage
from cige_fast.base.checks import as_integer
from cige_fast.cli.common import (
    make_backbone,
    make_reward,
    make_settings,
)
from cige_fast.data.batches import prefetched
from cige_fast.rl import experiment, report
from cige_fast.rl.data import Photos
from cige_fast.rl.evaluation import samples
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
    PRESETS,
    QUICK,
    TEACHER_STEPS,
    GeneratorRecipe,
    Plan,
    RewardRecipe,
    network,
)
from cige_fast.rl.trainer import train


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
    plan = make_settings(Plan, args, QUICK if args.quick else {})
    rewards = {tf: make_reward(argparse.Namespace(**vars(args), tf=tf)) for tf in ("count", "log")}
    results = experiment.run(
        args.source, args.heldout, args.output, plan, rewards, make_backbone(args), args.device
    )
    print(json.dumps(results) if args.json else report.table(results))

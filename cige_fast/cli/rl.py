"""`cige rl`."""

import argparse
import itertools
import sys

import numpy as np
from PIL import Image
from tqdm import tqdm

from cige_fast.base import ranks, storage
from cige_fast.base.scalars import as_integer
from cige_fast.cli.common import make_backbone, make_reward, make_settings
from cige_fast.cli.printing import as_json
from cige_fast.data.batches import prefetched
from cige_fast.rl import checkpoint, experiment, report
from cige_fast.rl.data import Photos
from cige_fast.rl.ddpm import load_model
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
    PAPER,
    PRESETS,
    QUICK,
    GeneratorRecipe,
    Plan,
    RewardRecipe,
    network,
)
from cige_fast.rl.trainer import train

MOST_IMAGES = 10**7  # their names have seven digits


def _train(
    objective: Objective, photos: Photos, recipe: GeneratorRecipe, args: argparse.Namespace
) -> None:
    train(objective, photos, recipe, args.output, args.device)
    if ranks.rank() == 0:
        print(f"wrote {args.output}: {recipe.steps} steps", file=sys.stderr)


def run_pretrain(args: argparse.Namespace) -> None:
    """Trains an EDM teacher, or a consistency model, from scratch."""
    recipe = make_settings(GeneratorRecipe, args)
    photos = Photos(args.source, args.image_field)
    config = network(args.network)
    if args.size is not None:
        config = {**config, "sample_size": args.size}
    classes = photos.classes() if args.classes else None
    is_teacher = args.kind == "teacher"
    model = Denoiser.new(config, is_teacher, recipe.seed, classes)
    objective = Denoising(model) if is_teacher else ConsistencyFromScratch(model, recipe)
    _train(objective, photos, recipe, args)


def run_distil(args: argparse.Namespace) -> None:
    """Distils a consistency model from a teacher."""
    recipe = make_settings(GeneratorRecipe, args)
    photos = Photos(args.source, args.image_field)
    _train(Consistency.distilling(load_model(args.teacher), recipe), photos, recipe, args)


def run_finetune(args: argparse.Namespace) -> None:
    """Fine-tunes a consistency model on CIGE."""
    defaults = FINETUNING | PRESETS.get(args.preset, {})
    recipe = make_settings(GeneratorRecipe, args, defaults)
    rewarding = make_settings(RewardRecipe, args, defaults)
    photos = Photos(args.source, args.image_field)
    args.tf = args.tf or defaults["tf"]
    args.tokenizer = (
        args.tokenizer or checkpoint.shipped_tokenizer(args.output) or defaults.get("tokenizer")
    )
    reward = make_reward(args)
    model = load_model(args.model)
    teacher = load_model(args.teacher) if args.teacher else None
    _train(Finetuning(model, teacher, recipe, reward, rewarding), photos, recipe, args)


def run_sample(args: argparse.Namespace) -> None:
    """Writes a model's samples to a new folder."""
    count = as_integer(args.count, "--count", 1, MOST_IMAGES)
    seed = as_integer(args.seed, "--seed", 0, 2**62)
    model = load_model(args.model).to(args.device)
    steps = model.usual_steps if args.steps is None else args.steps
    label = None if args.label is None else model.label(args.label)
    with (
        storage.new_folder(args.output) as folder,
        tqdm(total=count, unit="image", disable=None) as bar,
    ):

        def write(numbered: tuple[np.ndarray, int]) -> None:
            pixels, number = numbered
            Image.fromarray(pixels).save(folder / f"{number:07}.png")

        numbers = itertools.count()
        batches = samples(model, range(count), seed, steps, label)
        jobs = (zip(batch, numbers, strict=False) for batch in batches)
        for done in prefetched(write, jobs):
            bar.update(len(done))
    print(f"wrote {args.output}: {count} images", file=sys.stderr)


def run_experiment(args: argparse.Namespace) -> None:
    """Runs every stage, and prints how the rewarded models differ from the control."""
    plan = make_settings(Plan, args, QUICK if args.quick else {})
    photos = Photos(args.source, args.image_field)
    heldout = Photos(args.heldout, args.image_field)
    args.tokenizer = args.tokenizer or experiment.shipped_tokenizer(args.output)
    paper = {"tokenizer": PAPER["tokenizer"], "tf": PAPER["tf"], "index": None}
    results = experiment.run(
        photos,
        heldout,
        args.output,
        plan,
        classes=args.classes,
        reward=make_reward(args),
        paper_reward=make_reward(argparse.Namespace(**vars(args) | paper)),
        backbone=make_backbone(args),
        device=args.device,
    )
    print(as_json(results) if args.json else report.table(results))

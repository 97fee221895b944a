"""The whole method from scratch: a teacher, its student, and fine-tuning beside a control."""

import dataclasses
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cige_fast.base import storage
from cige_fast.metrics.backbones import Backbone
from cige_fast.reward import Reward
from cige_fast.rl import report
from cige_fast.rl.data import Photos
from cige_fast.rl.evaluation import CROP, Evaluation, samples
from cige_fast.rl.model import Denoiser
from cige_fast.rl.objectives import Consistency, Denoising, Finetuning, Objective
from cige_fast.rl.recipes import GeneratorRecipe, Plan, RewardRecipe, network
from cige_fast.rl.trainer import train

KEPT_STUDENTS = 15  # for `cige study correlation`
SHOWN = 8


def run(
    source: str,
    heldout: str,
    folder: Path,
    plan: Plan,
    rewards: dict[str, Reward],
    backbone: Backbone,
    device: torch.device,
) -> dict[str, Any]:
    """`rewards` holds one for each arm beside the control. Every stage resumes."""
    start, photos, unseen = time.perf_counter(), Photos(source), Photos(heldout)
    if shared := {str(item) for item in photos.items} & {str(item) for item in unseen.items}:
        raise ValueError(f"{min(shared)} is among both the training and the held-out photos")
    if folder.exists() and any(folder.iterdir()) and not (folder / "teacher").is_dir():
        raise FileExistsError(f"{folder} is not empty and holds no experiment; choose another name")
    shared_recipe = GeneratorRecipe(
        batch_size=plan.batch_size,
        mixed_precision=plan.mixed_precision or _fast_precision(device),
        crop=CROP,
    )

    def stage(
        name: str, make: Callable[[GeneratorRecipe], Objective], steps: int, **changes: Any
    ) -> Denoiser:
        print(f"{time.perf_counter() - start:5.0f} s  {name}", file=sys.stderr)
        recipe = dataclasses.replace(
            shared_recipe, steps=steps, warmup=min(50, steps // 10), **changes
        )
        return train(make(recipe), photos, recipe, folder / name, device)

    untrained = Denoiser.new(network(plan.network), is_teacher=True, seed=0)
    evaluation = Evaluation(
        untrained, unseen, photos, list(rewards.values()), backbone, plan.sample_count,
        most_heldout=plan.heldout_count,
    )  # fmt: skip
    teacher = stage("teacher", lambda _: Denoising(untrained), plan.teacher_steps)
    student = stage(
        "student",
        lambda recipe: Consistency(teacher.student(), teacher, recipe),
        plan.distil_steps,
        keep_every=max(1, plan.distil_steps // KEPT_STUDENTS),
    )
    runs: dict[str, list[dict[str, Any]]] = {report.START: [evaluation(student)]}
    pictures = {}
    arms = {arm: (reward, RewardRecipe()) for arm, reward in rewards.items()}
    control = next(iter(rewards.values())), RewardRecipe(reward_weight=0)
    for seed in range(1, plan.seeds + 1):
        for arm, rewarding in {report.CONTROL: control, **arms}.items():

            def make(recipe: GeneratorRecipe, rewarding: Any = rewarding) -> Objective:
                return Finetuning(student.student(), teacher, recipe, *rewarding)

            model = stage(f"{arm}-{seed}", make, plan.finetune_steps, seed=seed)
            runs.setdefault(arm, []).append(evaluation(model))
            if seed == 1:
                denoised = evaluation.denoised(model, report.SHOWN_SIGMA, 0)[:SHOWN]
                pictures[arm] = np.concatenate([*samples(model, range(SHOWN), 0), denoised])
    results = {
        "plan": dataclasses.asdict(plan) | {"mixed_precision": shared_recipe.mixed_precision},
        "backbone": backbone.name,
        "distance_name": backbone.distance_name,
        "signatures": [reward.signature for reward in rewards.values()],
        "real_entropy": evaluation.real_entropy,
        **report.summary(runs),
        "runs": runs,
        "seconds": time.perf_counter() - start,
    }
    with storage.replacing(folder / "results.json") as temporary:
        temporary.write_text(json.dumps(results, indent=1))
    report.draw(pictures, evaluation.photos[:SHOWN], folder / "samples.png")
    return results


def _fast_precision(device: torch.device) -> Any:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "no"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "no"

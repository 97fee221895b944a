"""The whole method from scratch: a teacher, its student, and fine-tuning beside a control."""

import dataclasses
import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cige_fast.base import storage
from cige_fast.metrics.backbones import Backbone
from cige_fast.report import figures, outputs
from cige_fast.reward import Reward
from cige_fast.rl import checkpoint, report
from cige_fast.rl.data import Photos
from cige_fast.rl.evaluation import CROP, Evaluation, samples
from cige_fast.rl.model import Denoiser
from cige_fast.rl.objectives import Consistency, Denoising, Finetuning, Objective
from cige_fast.rl.recipes import GeneratorRecipe, MixedPrecision, Plan, RewardRecipe, network
from cige_fast.rl.trainer import train

TEACHER = "teacher"
RESULTS_FILE = "results.json"
SAMPLES_FILE = "samples.png"
KEPT_STUDENTS = 15  # for `cige study correlation`
SHOWN = 8  # samples, and denoised photos, in each row of the picture
_RESULTS = outputs.Kind(
    "an experiment's results", {".json": outputs.json_with("plan", "signatures", "runs")}
)


def shipped_tokenizer(folder: Path) -> str | None:
    """The name of the shipped tokenizer that the experiment in a folder began with, if any."""
    return checkpoint.shipped_tokenizer(folder / f"{report.CONTROL}-1")


def run(
    photos: Photos,
    heldout: Photos,
    folder: Path,
    plan: Plan,
    *,
    rewards: Mapping[str, Reward],
    backbone: Backbone,
    device: torch.device,
) -> dict[str, Any]:
    """Trains and judges every model, and writes and returns the results. Every stage resumes.

    `rewards` names the arms beside the control.
    """
    if shared := set(map(str, photos.items)) & set(map(str, heldout.items)):
        raise ValueError(f"{min(shared)} is among both the training and the held-out photos")
    plan = dataclasses.replace(plan, mixed_precision=plan.mixed_precision or _fastest(device))
    with (
        outputs.claim_folder(folder, "an experiment", lambda old: (old / TEACHER).is_dir()),
        outputs.claim(folder / RESULTS_FILE, _RESULTS),
        outputs.claim(folder / SAMPLES_FILE, figures.PICTURE),
    ):
        stages = _Stages(photos, folder, plan, device)
        untrained = Denoiser.new(network(plan.network), is_teacher=True, seed=0)
        evaluation = Evaluation(
            like=untrained,
            heldout=heldout,
            real=photos,
            rewards=list(rewards.values()),
            backbone=backbone,
            count=plan.sample_count,
            most_heldout=plan.heldout_count,
        )
        teacher = stages.teacher(untrained)
        student = stages.student(teacher)
        runs = {report.START: [evaluation(student)]}
        pictures = {}
        # The control has a reward only for its log.
        arms = {report.CONTROL: next(iter(rewards.values())), **rewards}
        for seed in range(1, plan.seeds + 1):
            for arm, reward in arms.items():
                model = stages.finetuned(arm, seed, student, teacher, reward)
                runs.setdefault(arm, []).append(evaluation(model))
                if seed == 1:
                    denoised = evaluation.denoised(model, report.SHOWN_SIGMA, 0)[:SHOWN]
                    pictures[arm] = np.concatenate([*samples(model, range(SHOWN), 0), denoised])
        results = {
            "plan": dataclasses.asdict(plan),
            "backbone": backbone.name,
            "distance_name": backbone.distance_name,
            "signatures": [reward.signature for reward in rewards.values()],
            "real_entropy": evaluation.real_entropy,
            **report.summary(runs),
            "runs": runs,
            "seconds": stages.seconds(),
        }
        with storage.replacing(folder / RESULTS_FILE) as temporary:
            temporary.write_text(json.dumps(results, indent=1))
        report.draw(pictures, evaluation.photos[:SHOWN], folder / SAMPLES_FILE)
    return results


class _Stages:
    """Trains each of the experiment's models, in a subfolder of its own."""

    def __init__(self, photos: Photos, folder: Path, plan: Plan, device: torch.device) -> None:
        self.photos = photos
        self.folder = folder
        self.plan = plan
        self.device = device
        self.start = time.perf_counter()

    def seconds(self) -> float:
        return time.perf_counter() - self.start

    def teacher(self, untrained: Denoiser) -> Denoiser:
        recipe = self._recipe(self.plan.teacher_steps)
        return self._train(TEACHER, Denoising(untrained), recipe, "--teacher-steps")

    def student(self, teacher: Denoiser) -> Denoiser:
        steps = self.plan.distil_steps
        recipe = self._recipe(steps, keep_every=max(1, steps // KEPT_STUDENTS))
        objective = Consistency.distilling(teacher, recipe)
        return self._train(report.START, objective, recipe, "--distil-steps")

    def finetuned(
        self, arm: str, seed: int, student: Denoiser, teacher: Denoiser, reward: Reward
    ) -> Denoiser:
        recipe = self._recipe(self.plan.finetune_steps, seed=seed)
        rewarding = RewardRecipe(reward_weight=0) if arm == report.CONTROL else RewardRecipe()
        objective = Finetuning(student.student(), teacher, recipe, reward, rewarding)
        return self._train(f"{arm}-{seed}", objective, recipe, "--finetune-steps")

    def _recipe(self, steps: int, seed: int = 0, keep_every: int = 0) -> GeneratorRecipe:
        return GeneratorRecipe(
            steps=steps,
            batch_size=self.plan.batch_size,
            warmup=min(50, steps // 10),
            mixed_precision=self.plan.mixed_precision,
            crop=CROP,
            seed=seed,
            keep_every=keep_every,
        )

    def _train(
        self, name: str, objective: Objective, recipe: GeneratorRecipe, steps_option: str
    ) -> Denoiser:
        print(f"{self.seconds():5.0f} s  {name}", file=sys.stderr)
        remedies = {
            "steps": f"pass the {steps_option} that it began with",
            "warmup": f"pass the {steps_option} that it began with",
            "initial model": "pass the --network and the steps that the experiment began with",
        }
        return train(objective, self.photos, recipe, self.folder / name, self.device, remedies)


def _fastest(device: torch.device) -> MixedPrecision:
    """bf16 where the device computes in it natively."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if is_native else "no"

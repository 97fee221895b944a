"""The whole method from scratch: a teacher, its student, and fine-tuning beside its rivals."""

import dataclasses
import json
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from cige_fast.base import storage
from cige_fast.metrics.backbones import Backbone
from cige_fast.report import figures, outputs
from cige_fast.reward import Reward
from cige_fast.rl import checkpoint, report
from cige_fast.rl.data import Photos
from cige_fast.rl.evaluation import Evaluation, samples, usual_crop
from cige_fast.rl.model import Denoiser
from cige_fast.rl.objectives import Consistency, Denoising, Finetuning, Objective, PixelFinetuning
from cige_fast.rl.recipes import (
    PAPER,
    PIXEL_SHARES,
    GeneratorRecipe,
    MixedPrecision,
    Plan,
    RewardRecipe,
    network,
)
from cige_fast.rl.trainer import train

TEACHER = "teacher"
RESULTS_FILE = "results.json"
SAMPLES_FILE = "samples.png"
KEPT_STUDENTS = 15  # for `cige study correlation`
SHOWN = 10  # samples in each row of the picture
ZOOM = 96  # the least side of a sample in that picture, in pixels
_RESULTS = outputs.Kind(
    "an experiment's results", {".json": outputs.json_with("plan", "signatures", "runs")}
)


def shipped_tokenizer(folder: Path) -> str | None:
    """The name of the shipped tokenizer that the experiment in a folder began with, if any."""
    return checkpoint.shipped_tokenizer(folder / f"{report.CONTROL}-1")


class _Arm(NamedTuple):
    """One way to fine-tune the student."""

    objective: type[Finetuning]
    reward: Reward  # an arm that is not trained on it has it for its log
    rewarding: RewardRecipe


def run(
    photos: Photos,
    heldout: Photos,
    folder: Path,
    plan: Plan,
    *,
    classes: bool,
    reward: Reward,
    paper_reward: Reward,
    backbone: Backbone,
    device: torch.device,
) -> dict[str, Any]:
    """Trains and judges every model, and writes and returns the results. Every stage resumes.

    With `classes`, the models are told each photo's class, which is its subfolder.
    """
    if shared := set(map(str, photos.items)) & set(map(str, heldout.items)):
        raise ValueError(f"{min(shared)} is among both the training and the held-out photos")
    plan = dataclasses.replace(
        plan,
        mixed_precision=plan.mixed_precision or _fastest(device),
        crop=plan.crop or usual_crop(photos, plan.sample_count),
    )
    with (
        outputs.claim_folder(folder, "an experiment", lambda old: (old / TEACHER).is_dir()),
        outputs.claim(folder / RESULTS_FILE, _RESULTS),
        outputs.claim(folder / SAMPLES_FILE, figures.PICTURE),
    ):
        stages = _Stages(photos, folder, plan, device)
        names = photos.classes() if classes else None
        untrained = Denoiser.new(network(plan.network), is_teacher=True, seed=0, classes=names)
        evaluation = Evaluation(
            like=untrained,
            heldout=heldout,
            real=photos,
            rewards={"cige": reward, "paper_cige": paper_reward},
            backbone=backbone,
            count=plan.sample_count,
            most_heldout=plan.heldout_count,
        )
        teacher = stages.teacher(untrained)
        comparison = _Comparison(stages, teacher, stages.student(teacher), evaluation)
        pixel_distances = comparison.run(reward, paper_reward)
        results = {
            "plan": dataclasses.asdict(plan),
            "backbone": backbone.name,
            "distance_name": backbone.distance_name,
            "signatures": [reward.signature, paper_reward.signature],
            "real_entropy": evaluation.real.entropy,
            "real_free_cige": evaluation.real.free_cige,
            "pixel_distances": pixel_distances,
            **report.summary(comparison.runs),
            "runs": comparison.runs,
            "seconds": stages.seconds(),
        }
        with storage.replacing(folder / RESULTS_FILE) as temporary:
            temporary.write_text(json.dumps(results, indent=1))
        sheet = figures.sheet(comparison.pictures(), max(1, ZOOM // untrained.size))
        figures.save_picture(sheet, folder / SAMPLES_FILE, "samples")
    return results


class _Comparison:
    """Fine-tunes the student in each arm and with each seed, and keeps what the report needs."""

    def __init__(
        self, stages: "_Stages", teacher: Denoiser, student: Denoiser, evaluation: Evaluation
    ) -> None:
        self.stages = stages
        self.teacher = teacher
        self.student = student
        self.evaluation = evaluation
        self.runs: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._samples: dict[str, np.ndarray] = {}
        self._judge(report.START, student)

    def run(self, reward: Reward, paper_reward: Reward) -> dict[str, float]:
        """Runs every arm. Returns the pixel loss's distance at each share, with the first seed.

        Only the best of those shares goes on to the other seeds, and into the report.
        """
        paper = RewardRecipe(baseline=PAPER["baseline"], reward_sigma=PAPER["reward_sigma"])
        pixels = {
            f"pixels-{share:g}": _Arm(PixelFinetuning, reward, RewardRecipe(reward_share=share))
            for share in PIXEL_SHARES
        }
        arms = {
            report.CONTROL: _Arm(Finetuning, reward, RewardRecipe(reward_weight=0)),
            **pixels,
            "paper": _Arm(Finetuning, paper_reward, paper),
            "cige": _Arm(Finetuning, reward, RewardRecipe()),
        }
        self._run_seed(arms, 1)
        distances = {name: self.runs[name][0]["distance"] for name in pixels}
        for name in sorted(distances, key=distances.__getitem__)[1:]:
            del arms[name], self.runs[name], self._samples[name]
        for seed in range(2, self.stages.plan.seeds + 1):
            self._run_seed(arms, seed)
        return distances

    def pictures(self) -> dict[str, np.ndarray]:
        """The first seed's samples by arm, all from the same noise, and then real photos."""
        photos = self.evaluation.photos
        labels = self.evaluation.labels
        numbers = np.arange(len(photos))
        if labels is not None:  # one of each class, as the samples have
            numbers = np.unique(labels.numpy(), return_index=True)[1]
        return self._samples | {"real": photos[numbers[:SHOWN]]}

    def _run_seed(self, arms: dict[str, _Arm], seed: int) -> None:
        for name, arm in arms.items():
            self._judge(name, self.stages.finetuned(name, arm, seed, self.student, self.teacher))

    def _judge(self, name: str, model: Denoiser) -> None:
        self.runs[name].append(self.evaluation(model))
        if name not in self._samples:
            self._samples[name] = np.concatenate(list(samples(model, range(SHOWN), 0)))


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
        self, name: str, arm: _Arm, seed: int, student: Denoiser, teacher: Denoiser
    ) -> Denoiser:
        recipe = self._recipe(self.plan.finetune_steps, seed=seed)
        objective = arm.objective(student.student(), teacher, recipe, arm.reward, arm.rewarding)
        objective.rate = Consistency.rate  # fine-tuning's usual rate is for far longer runs
        return self._train(f"{name}-{seed}", objective, recipe, "--finetune-steps")

    def _recipe(self, steps: int, seed: int = 0, keep_every: int = 0) -> GeneratorRecipe:
        return GeneratorRecipe(
            steps=steps,
            batch_size=self.plan.batch_size,
            optimizer=self.plan.optimizer,
            warmup=min(50, steps // 10),
            mixed_precision=self.plan.mixed_precision,
            crop=self.plan.crop or 1.0,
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
            "initial model": "pass the --network, --classes and steps that it began with",
        }
        return train(objective, self.photos, recipe, self.folder / name, self.device, remedies)


def _fastest(device: torch.device) -> MixedPrecision:
    """bf16 where the device computes in it natively."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if is_native else "no"

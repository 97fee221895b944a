"""The training loop of every stage, in one process or in a torch.distributed group."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from tqdm import tqdm

from cige_fast.base import ranks
from cige_fast.base.extras import require
from cige_fast.data.batches import prefetched
from cige_fast.rl.checkpoint import LOGS, Checkpoint, claimed, state_tensors
from cige_fast.rl.data import Photos, View, Views, as_batch, names_digest
from cige_fast.rl.model import Denoiser
from cige_fast.rl.objectives import Batch, Objective, follow
from cige_fast.rl.recipes import GeneratorRecipe, Optimizer
from cige_fast.training.descent import Descent
from cige_fast.training.muon import ConvolutionMuon

LOG_EVERY = 20
KEPT = "steps"  # the subfolder of the models that are kept on the way
# These settings change how the work is done, and not what is learnt.
_INCIDENTAL = "accumulation", "checkpoint_every", "keep_every"
_MUON_RATE = 2  # Muon's usual learning rate, over Adam's
_NOISE_STREAM = 2  # `Views` draws from the streams 0 and 1 of the same seed


def train(
    objective: Objective,
    photos: Photos,
    recipe: GeneratorRecipe,
    folder: Path,
    device: torch.device,
    remedies: Mapping[str, str] = {},
) -> Denoiser:
    """Trains to `recipe.steps`, from the folder's checkpoint if it has one, and saves the model.

    `remedies` says what to do about a setting that differs from the checkpoint's, for a caller
    whose options are not named after the settings.
    """
    with claimed(folder):
        run = _Run(objective, photos, recipe, folder, device)
        run.start(remedies)
        return run.finish()


def _optimizer(model: Denoiser, kind: Optimizer) -> torch.optim.Optimizer:
    """Muon takes the convolutions between hidden layers, and leaves the rest to Adam."""
    if kind == "adam":
        return torch.optim.Adam(model.parameters(), betas=(0.9, 0.99), fused=True)
    convolutions: list[Tensor] = []
    others: list[Tensor] = []
    for name, weight in model.unet.named_parameters():
        if weight.dim() == 4 and not name.startswith(("conv_in.", "conv_out.")):
            convolutions.append(weight)
        else:
            others.append(weight)
    return ConvolutionMuon(convolutions, others)


class _Run:
    def __init__(
        self,
        objective: Objective,
        photos: Photos,
        recipe: GeneratorRecipe,
        folder: Path,
        device: torch.device,
    ) -> None:
        self.objective = objective
        self.photos = photos
        self.recipe = recipe
        self.folder = folder
        self.device = device
        self.parts = ranks.count() * recipe.accumulation
        if recipe.batch_size % self.parts:
            raise ValueError(
                f"batch_size {recipe.batch_size} does not divide among {ranks.count()} processes "
                f"with accumulation {recipe.accumulation}"
            )
        model = objective.model
        self.views = Views(photos, model.size, recipe.crop, recipe.seed)
        self.labels = photos.labels(model.class_count, model.classes) if model.class_count else None
        self.average = model.frozen()
        objective.state["average"] = self.average
        for modules in objective.state, objective.fixed:
            modules.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        usual_rate = objective.rate / model.unet.config.block_out_channels[0]
        if recipe.optimizer == "muon":
            usual_rate *= _MUON_RATE
        self.rate = usual_rate if recipe.learning_rate is None else recipe.learning_rate
        scaler = torch.amp.GradScaler(device.type, enabled=recipe.mixed_precision == "fp16")
        self.descent = Descent(_optimizer(model, recipe.optimizer), scaler)
        self.saved_step = 0
        # Weights are saved only once they have given a finite loss, so the last ones are tried on
        # one more batch.
        self.shown = self.views.shown((recipe.steps + 1) * recipe.batch_size)
        self.photo_digest = ""
        self.group: Any = None  # the default one, which serves CPUs
        if ranks.count() > 1 and device.type == "cuda":
            torch.cuda.set_device(device)
            self.group = distributed.new_group(backend="nccl")

    def start(self, remedies: Mapping[str, str]) -> None:
        """Reads each photo that the run will use, and takes up the folder's checkpoint."""
        saved = Checkpoint.read(self.folder)
        if saved is not None:
            self.objective.resume(saved.settings)
            settings = self._settings()
            if saved.settings["list of images"] == names_digest(self.photos.keys):
                del settings["list of images"]  # release 0.2.0 listed a manifest by its keys
            saved.check_settings(settings, remedies)
            saved.restore(self.objective.state, self.descent)
            self.saved_step = saved.step
        if len(set(ranks.gather([self.saved_step]))) > 1:
            raise ValueError(
                f"the processes find different checkpoints; all must share {self.folder}"
            )
        self.photo_digest = self.photos.digest(self.shown)
        if saved is None or saved.photo_digest is None:
            return
        if self.photos.digest(self.views.shown(saved.photo_count)) != saved.photo_digest:
            raise ValueError(
                f"{self.folder} holds {saved.step} steps of a run on other photos than those of "
                f"{self.photos.source}, though their names are the same; pass the photos that it "
                "began with, or choose another folder"
            )

    def _settings(self) -> dict[str, Any]:
        settings = {**self.objective.identity, **dataclasses.asdict(self.recipe)}
        settings["list of images"] = names_digest(self.photos.names)
        return {name: value for name, value in settings.items() if name not in _INCIDENTAL}

    def finish(self) -> Denoiser:
        """Takes the remaining steps, and returns the average of the weights."""
        first = self.saved_step
        last = self.recipe.steps
        leads = ranks.rank() == 0
        hidden = None if leads else True  # None shows the bar on a terminal only
        with (
            tqdm(
                desc=self.folder.name, total=last, initial=first, unit="step", disable=hidden
            ) as bar,
            self._log(first) if leads else contextlib.nullcontext() as log,
            contextlib.closing(prefetched(self.views.__getitem__, self._places(first))) as batches,
        ):
            for step, views in enumerate(batches, first):
                figures = self._differentiate(step, views)
                if log is not None:
                    self._save(step)
                    for name, value in figures.items():
                        log.add_scalar(name, value, step)
                if figures:
                    bar.set_postfix(figures, refresh=False)
                if step < last:
                    self._update(step)
                    bar.update()
        if ranks.count() > 1:
            distributed.barrier()
        return self.average

    def _log(self, first: int) -> Any:
        """TensorBoard's writer, which drops what a stopped run logged from step `first` on."""
        tensorboard = require("torch.utils.tensorboard", "rl")
        return tensorboard.SummaryWriter(str(self.folder / LOGS), purge_step=first)

    def _places(self, first: int) -> Iterator[Sequence[int]]:
        """For each step, the positions of this process's views."""
        size = self.recipe.batch_size
        for step in range(first, self.recipe.steps + 1):
            yield ranks.share(range(step * size, (step + 1) * size))

    def _batch(self, step: int, part: int, views: Sequence[View], logged: bool) -> Batch:
        """One of this process's parts of a step. Its noise depends only on which part that is."""
        place = ranks.rank() * self.recipe.accumulation + part
        seeds = np.random.SeedSequence((self.recipe.seed, _NOISE_STREAM, step, place))
        seed = int(seeds.generate_state(1, np.uint64)[0] >> 1)
        labels = None
        if self.labels is not None:
            labels = self.labels[[view.number for view in views]].to(self.device)
        return Batch(
            images=as_batch([view.pixels for view in views]).to(self.device),
            labels=labels,
            generator=torch.Generator(self.device).manual_seed(seed),
            progress=step / self.recipe.steps,
            report={} if logged else None,
        )

    def _differentiate(self, step: int, views: Sequence[View]) -> dict[str, float]:
        """Leaves the step's gradient in the weights, and returns any figures to log."""
        recipe = self.recipe
        size = recipe.batch_size // self.parts
        logged = step % LOG_EVERY == 0 or step == recipe.steps
        precision = torch.float16 if recipe.mixed_precision == "fp16" else torch.bfloat16
        total = torch.zeros(1, device=self.device)
        means: dict[str, float] = {}
        self.descent.clear()
        for part in range(recipe.accumulation):
            batch = self._batch(step, part, views[part * size : (part + 1) * size], logged)
            with torch.autocast(self.device.type, precision, recipe.mixed_precision != "no"):
                loss = self.objective.loss(batch) / self.parts
            self.descent.backward(loss)
            total += loss.detach()
            for name, value in (batch.report or {}).items():
                means[name] = means.get(name, 0) + float(value) / recipe.accumulation
        if ranks.count() > 1:
            gradients = [weight.grad for weight in self.descent.weights if weight.grad is not None]
            self._add_across_processes([total, *gradients])
        norm = self.descent.clip()
        if not math.isfinite(total) or self.descent.diverged(norm):
            kept = "nothing is saved"
            if self.saved_step:
                kept = f"the checkpoint of step {self.saved_step} is kept"
            raise ValueError(
                f"the loss or its gradient is not finite at step {step}, and {kept}; "
                "run again with a lower learning rate"
            )
        return {"loss": float(total), **means, "gradient_norm": norm} if logged else {}

    def _add_across_processes(self, tensors: list[Tensor]) -> None:
        """Sums in one fixed order. DistributedDataParallel's changes after a run's first step."""
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat, group=self.group)
        totals = flat.split([tensor.numel() for tensor in tensors])
        for tensor, total in zip(tensors, totals, strict=True):
            tensor.copy_(total.view(tensor.shape))

    def _update(self, step: int) -> None:
        recipe = self.recipe
        rising = (step + 1) / max(1, recipe.warmup)
        falling = (recipe.steps - step) / max(1, recipe.cooldown * recipe.steps)
        rate = self.rate * min(1, rising, falling)
        self.descent.set_rates(rate for _ in self.descent.optimizer.param_groups)
        self.descent.update()
        self.objective.after_step(step / recipe.steps)
        # Early on the average follows faster, so that it forgets the first weights.
        decay = min(recipe.average, (1 + step) / (10 + step))
        follow(self.average, self.objective.model, decay)

    def _save(self, step: int) -> None:
        recipe = self.recipe
        keep = step > 0 and recipe.keep_every > 0 and step % recipe.keep_every == 0
        due = keep or step == recipe.steps or step % recipe.checkpoint_every == 0
        if due and step > self.saved_step:
            Checkpoint(
                folder=self.folder,
                step=step,
                settings=self._settings(),
                photo_count=len(self.shown),
                photo_digest=self.photo_digest,
                tensors=state_tensors(self.objective.state, self.descent),
                scaler=self.descent.scaler.state_dict(),
            ).write()
            self.saved_step = step
        if keep:
            self.average.save(self.folder / KEPT / f"{step:07}")
        if step == recipe.steps:
            self.average.save(self.folder)

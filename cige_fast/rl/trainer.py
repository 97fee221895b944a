"""The training loop of every stage, in one process or in a torch.distributed group."""

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from tqdm import tqdm

from cige_fast.base import ranks
from cige_fast.base.extras import require
from cige_fast.data.batches import prefetched
from cige_fast.rl.checkpoint import LOGS, Checkpoint, claimed
from cige_fast.rl.data import Photos, Views, as_batch
from cige_fast.rl.model import Denoiser
from cige_fast.rl.objectives import Batch, Objective, follow
from cige_fast.rl.recipes import GeneratorRecipe
from cige_fast.training.descent import Descent

LOG_EVERY = 20
KEPT = "steps"  # the subfolder of the models that are kept on the way
# These change how the work is done, and not what is learnt.
_INCIDENTAL = "accumulation", "checkpoint_every", "keep_every"


def train(
    objective: Objective,
    photos: Photos,
    recipe: GeneratorRecipe,
    folder: Path,
    device: torch.device,
) -> Denoiser:
    """Trains to `recipe.steps`, from the folder's checkpoint if it has one, and saves the model."""
    with claimed(folder) if ranks.rank() == 0 else contextlib.nullcontext():
        return _Run(objective, photos, recipe, folder, device).finish()


class _Run:
    def __init__(
        self,
        objective: Objective,
        photos: Photos,
        recipe: GeneratorRecipe,
        folder: Path,
        device: torch.device,
    ) -> None:
        self.objective, self.recipe, self.folder, self.device = objective, recipe, folder, device
        self.model = model = objective.model
        self.parts = ranks.count() * recipe.accumulation
        if recipe.batch_size % self.parts:
            raise ValueError(
                f"batch_size {recipe.batch_size} does not divide among {ranks.count()} processes "
                f"with accumulation {recipe.accumulation}"
            )
        self.views = Views(photos, model.size, recipe.crop, recipe.seed)
        self.labels = photos.labels(model.class_count, model.classes) if model.class_count else None
        self.average = objective.state["average"] = model.frozen()
        for modules in objective.state, objective.fixed:
            modules.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        usual_rate = objective.rate / model.unet.config.block_out_channels[0]
        self.rate = usual_rate if recipe.learning_rate is None else recipe.learning_rate
        self.weights = list(model.parameters())
        optimizer = torch.optim.Adam(self.weights, betas=(0.9, 0.99), fused=True)
        scaler = torch.amp.GradScaler(device.type, enabled=recipe.mixed_precision == "fp16")
        self.descent = Descent(optimizer, scaler)
        settings = {**objective.identity, **dataclasses.asdict(recipe)}
        settings = {name: value for name, value in settings.items() if name not in _INCIDENTAL}
        settings["list of images"] = photos.digest()[:12]
        self.checkpoint = Checkpoint(folder, settings, objective.state, optimizer, scaler)
        self.saved = self.checkpoint.restore()
        if len(set(ranks.gather([self.saved]))) > 1:
            raise ValueError(f"the processes find different checkpoints; all must share {folder}")
        on_gpus = ranks.count() > 1 and device.type == "cuda"
        if on_gpus:
            torch.cuda.set_device(device)
        self.group: Any = distributed.new_group(backend="nccl") if on_gpus else None

    def finish(self) -> Denoiser:
        steps, size, first = self.recipe.steps, self.recipe.batch_size, self.saved
        with contextlib.ExitStack() as stack:
            bar = stack.enter_context(
                tqdm(total=steps, initial=first, desc=self.folder.name, unit="step",
                     disable=ranks.rank() > 0 or None)
            )  # fmt: skip
            if ranks.rank() == 0:
                writer = require("torch.utils.tensorboard", "rl").SummaryWriter
                log = stack.enter_context(writer(str(self.folder / LOGS), purge_step=first))
            # Weights are saved only once they have given a finite loss, so the last ones are
            # tried on one more batch.
            places = (ranks.share(range(i * size, (i + 1) * size)) for i in range(first, steps + 1))
            batches = stack.enter_context(
                contextlib.closing(prefetched(self.views.__getitem__, places))
            )
            for step, views in enumerate(batches, first):
                figures = self._differentiate(step, views)
                if ranks.rank() == 0:
                    self._save(step)
                    if figures:
                        bar.set_postfix(figures, refresh=False)
                    for name, value in figures.items():
                        log.add_scalar(name, value, step)
                if step < steps:
                    self._update(step)
                    bar.update()
        if ranks.count() > 1:
            distributed.barrier()
        return self.average

    def _differentiate(self, step: int, views: list[tuple[np.ndarray, int]]) -> dict[str, float]:
        """Leaves the step's gradient in the weights, and returns any figures to log."""
        recipe, device, size = self.recipe, self.device, self.recipe.batch_size // self.parts
        logged = step % LOG_EVERY == 0 or step == recipe.steps
        precision = torch.float16 if recipe.mixed_precision == "fp16" else torch.bfloat16
        self.descent.clear()
        total, reports = torch.zeros(1, device=device), []
        for part in range(recipe.accumulation):
            images, numbers = zip(*views[part * size : (part + 1) * size], strict=True)
            key = recipe.seed, 2, step, ranks.rank() * recipe.accumulation + part
            seed = int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0] >> 1)
            reports.append(report := dict[str, Tensor]())
            batch = Batch(
                as_batch(images).to(device),
                None if self.labels is None else self.labels[list(numbers)].to(device),
                torch.Generator(device).manual_seed(seed),
                step / recipe.steps,
                report if logged else None,
            )
            with torch.autocast(device.type, precision, recipe.mixed_precision != "no"):
                loss = self.objective.loss(batch) / self.parts
            self.descent.backward(loss)
            total += loss.detach()
        if ranks.count() > 1:
            gradients = [weight.grad for weight in self.weights if weight.grad is not None]
            self._add_across_processes([total, *gradients])
        norm = self.descent.clip()
        if not math.isfinite(total) or self.descent.diverged(norm):
            kept = (
                f"the checkpoint of step {self.saved} is kept" if self.saved else "nothing is saved"
            )
            raise ValueError(
                f"the loss or its gradient is not finite at step {step}, and {kept}; "
                "run again with a lower learning rate"
            )
        if not logged:
            return {}
        means = {name: float(sum(r[name] for r in reports)) / len(reports) for name in reports[0]}
        return {"loss": float(total), **means, "gradient_norm": norm}

    def _add_across_processes(self, tensors: list[Tensor]) -> None:
        """In one fixed order. DistributedDataParallel's changes after a run's first step."""
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat, group=self.group)
        for tensor, total in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))

    def _update(self, step: int) -> None:
        recipe = self.recipe
        rising = (step + 1) / max(1, recipe.warmup)
        falling = (recipe.steps - step) / max(1, recipe.cooldown * recipe.steps)
        self.descent.set_rates([self.rate * min(1, rising, falling)])
        self.descent.update()
        self.objective.after_step(step / recipe.steps)
        follow(self.average, self.model, min(recipe.average, (1 + step) / (10 + step)))

    def _save(self, step: int) -> None:
        recipe = self.recipe
        keep = step > 0 and recipe.keep_every > 0 and step % recipe.keep_every == 0
        due = keep or step == recipe.steps or step % recipe.checkpoint_every == 0
        if due and step > self.saved:
            self.checkpoint.save(step)
            self.saved = step
        if keep:
            self.average.save(self.folder / KEPT / f"{step:07}")
        if step == recipe.steps:
            self.average.save(self.folder)

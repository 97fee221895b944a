"""Consistency models and their EDM teachers, in diffusers' folders."""

import copy
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from cige_fast.base import storage
from cige_fast.base.extras import require
from cige_fast.training.seeding import seeded

# The file that completes a folder. A teacher has its own, so that no pipeline takes it for a
# consistency model.
PIPELINE_FILE, TEACHER_FILE = "model_index.json", "teacher.json"
CLASSES_FILE = "classes.json"
MAX_SIDE = 2048


class Denoiser(nn.Module):
    """A `UNet2DModel` that maps images with noise of deviation σ to clean ones in [-1, 1].

    `classes` names each class label, if the names are known.
    """

    def __init__(
        self, unet: Any, scheduler: Any, is_teacher: bool, classes: Sequence[str] | None = None
    ) -> None:
        super().__init__()
        config = unet.config
        if (config.in_channels, config.out_channels) != (3, 3) or not isinstance(
            config.sample_size, int
        ):
            raise ValueError("the network must take and give square RGB images")
        stride = 2 ** (len(config.block_out_channels) - 1)
        if config.sample_size % stride or not 0 < config.sample_size <= MAX_SIDE:
            raise ValueError(
                f"this network's image size must be a multiple of {stride} up to {MAX_SIDE}, "
                f"not {config.sample_size}"
            )
        self.unet, self.scheduler = unet, scheduler
        self.is_teacher, self.classes = is_teacher, classes
        self.size: int = config.sample_size
        self.class_count: int = config.num_class_embeds or 0
        self.schedule = scheduler.config
        self.eval()  # dropout would set a model apart from its own target

    @classmethod
    def new(
        cls,
        network: Mapping[str, Any],
        is_teacher: bool,
        seed: int,
        classes: Sequence[str] | None = None,
    ) -> Self:
        """An untrained model, from the arguments of `UNet2DModel`."""
        diffusers = require("diffusers", "rl")
        with seeded(seed):
            unet = diffusers.UNet2DModel.from_config(
                {**network, "num_class_embeds": len(classes) if classes else None}
            )
        nn.init.zeros_(unet.conv_out.weight)  # so it starts near the best linear denoiser
        return cls(unet, diffusers.CMStochasticIterativeScheduler(), is_teacher, classes)

    @classmethod
    def load(cls, source: storage.PathLike) -> Self:
        """From a teacher's folder, or a `ConsistencyModelPipeline`'s folder or hub name."""
        diffusers, folder = require("diffusers", "rl"), Path(source)
        is_teacher = (folder / TEACHER_FILE).is_file()
        if not is_teacher:
            if folder.exists() and not (folder / PIPELINE_FILE).is_file():
                raise ValueError(
                    f"{source} holds no finished model: it has neither {PIPELINE_FILE} nor "
                    f"{TEACHER_FILE}"
                )
            kind = diffusers.ConsistencyModelPipeline.load_config(source).get("_class_name")
            if kind != "ConsistencyModelPipeline":
                raise ValueError(f"{source} holds a {kind}, not a ConsistencyModelPipeline")
        # From a .bin file diffusers takes only tensors, and runs no code.
        unet = diffusers.UNet2DModel.from_pretrained(source, subfolder="unet")
        scheduler = diffusers.CMStochasticIterativeScheduler.from_pretrained(
            source, subfolder="scheduler"
        )
        names = folder / CLASSES_FILE
        classes = json.loads(names.read_bytes()) if names.is_file() else None
        return cls(unet.float(), scheduler, is_teacher, classes)

    def save(self, folder: Path) -> None:
        """Replaces each file atomically, and last the one that completes the folder."""
        last = TEACHER_FILE if self.is_teacher else PIPELINE_FILE
        new = storage.temporary_name(folder)
        try:
            unet = self.frozen().unet.to("cpu", memory_format=torch.contiguous_format)
            pipeline = require("diffusers", "rl").ConsistencyModelPipeline(unet, self.scheduler)
            pipeline.save_pretrained(new)
            (new / PIPELINE_FILE).rename(new / last)
            if self.classes:
                (new / CLASSES_FILE).write_text(json.dumps(list(self.classes)))
            files = [file for file in new.rglob("*") if file.is_file()]
            for file in sorted(files, key=lambda file: file.name == last):
                with storage.replacing(folder / file.relative_to(new)) as temporary:
                    file.replace(temporary)
        finally:
            shutil.rmtree(new, ignore_errors=True)

    def frozen(self) -> Self:
        return copy.deepcopy(self).requires_grad_(False)

    def student(self) -> Self:
        """A consistency model that starts from these weights."""
        student = copy.deepcopy(self).requires_grad_()
        student.is_teacher = False
        return student

    def label(self, name: str) -> int:
        """A class's label, from its name or its number."""
        if self.classes and name in self.classes:
            return self.classes.index(name)
        if not (name.isdecimal() and int(name) < self.class_count):
            raise ValueError(f"the model has {self.class_count} classes, and none is {name!r}")
        return int(name)

    def digest(self) -> str:
        return storage.digest({name: part.cpu() for name, part in self.state_dict().items()}, {})

    def sigmas(self, levels: int | None = None) -> Tensor:
        """The float64 noise levels of Karras et al., from the highest down."""
        rho, levels = self.schedule.rho, levels or self.schedule.num_train_timesteps
        ends = self.schedule.sigma_max ** (1 / rho), self.schedule.sigma_min ** (1 / rho)
        return torch.linspace(*ends, levels, dtype=torch.float64) ** rho

    def forward(self, noisy: Tensor, sigma: Tensor, labels: Tensor | None = None) -> Tensor:
        """[B, 3, H, W] images and their [B] noise levels -> float32 images, not clamped."""
        time = 250 * sigma.float().log()
        sigma, data = sigma.float()[:, None, None, None], self.schedule.sigma_data
        # The boundary condition: at the lowest level a consistency model is the identity.
        excess = sigma if self.is_teacher else sigma - self.schedule.sigma_min
        deviation = (sigma**2 + data**2).sqrt()
        output = self.unet(noisy / deviation, time, class_labels=labels).sample.float()
        return data**2 / (excess**2 + data**2) * noisy + excess * data / deviation * output

    def heun_step(
        self, noisy: Tensor, sigma: Tensor, lower: Tensor, labels: Tensor | None
    ) -> Tensor:
        """A teacher's step along the probability-flow ODE, from `sigma` down to `lower`."""
        start, end = (level.float()[:, None, None, None] for level in (sigma, lower))
        slope = (noisy - self(noisy, sigma, labels)) / start
        guess = noisy + (end - start) * slope
        return noisy + (end - start) * (slope + (guess - self(guess, lower, labels)) / end) / 2

    @torch.no_grad()
    def sample(
        self,
        count: int,
        generator: torch.Generator | Sequence[torch.Generator],
        steps: int = 1,
        labels: Tensor | None = None,
    ) -> Tensor:
        """[count, 3, H, W] images in [0, 1], as `ConsistencyModelPipeline` draws them.

        A teacher takes `steps` Heun steps instead. With a generator for each image, an image
        does not depend on the others.
        """
        device, levels = self.unet.device, self.schedule.num_train_timesteps
        if not 1 <= steps <= levels:
            raise ValueError(f"steps must be from 1 to {levels}, not {steps}")
        if (labels is None) == bool(self.class_count):
            raise ValueError(f"this model takes {'a' if self.class_count else 'no'} class label")
        draw = require("diffusers.utils.torch_utils", "rl").randn_tensor

        def noise() -> Tensor:
            return draw((count, 3, self.size, self.size), generator, device)

        def each(sigma: Tensor) -> Tensor:
            return sigma.expand(count).to(device)

        labels = None if labels is None else labels.to(device)
        images = noise() * self.schedule.sigma_max
        if self.is_teacher:
            sigmas = self.sigmas(steps + 1)
            for sigma, lower in zip(sigmas, sigmas[1:], strict=False):
                images = self.heun_step(images, each(sigma), each(lower), labels)
        else:
            for step, sigma in enumerate(self.sigmas()[:: levels // steps][:steps]):
                if step:
                    added = float(sigma**2 - self.schedule.sigma_min**2)
                    images = images + noise() * self.schedule.s_noise * max(added, 0) ** 0.5
                images = self(images, each(sigma), labels)
                images = images.clamp(-1, 1) if self.schedule.clip_denoised else images
        return (images / 2 + 0.5).clamp(0, 1)

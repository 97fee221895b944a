"""Consistency models and their EDM teachers, in diffusers' folders."""

import abc
import copy
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from cige_fast.base import storage
from cige_fast.base.extras import require
from cige_fast.base.scalars import as_integer
from cige_fast.models import pretrained
from cige_fast.rl.recipes import TEACHER_STEPS
from cige_fast.training.seeding import seeded

if TYPE_CHECKING:
    from diffusers import CMStochasticIterativeScheduler, UNet2DModel

# The file that completes a folder. A teacher has its own, so that no pipeline takes it for a
# consistency model.
PIPELINE_FILE = "model_index.json"
TEACHER_FILE = "teacher.json"
CLASSES_FILE = "classes.json"
MAX_SIDE = 2048

# One generator for a whole batch, or one for each image.
Generators = torch.Generator | Sequence[torch.Generator]
# How many steps sampling takes, or the number of each step's noise level, with 0 the highest.
Steps = int | Sequence[int]


def per_image(values: Tensor) -> Tensor:
    """[B] values as float32 [B, 1, 1, 1], to scale a batch of images."""
    return values.float()[:, None, None, None]


def network_time(sigma: Tensor) -> Tensor:
    """The time by which a `Denoiser` tells its network the noise level."""
    return 250 * sigma.float().log()


def pipeline_kind(source: storage.PathLike) -> str | None:
    """The name of the diffusers pipeline in a folder or on the hub; None for an EDM teacher."""
    folder = Path(source)
    if (folder / TEACHER_FILE).is_file():
        return None
    if folder.exists() and not (folder / PIPELINE_FILE).is_file():
        raise ValueError(
            f"{source} holds no finished model: it has neither {PIPELINE_FILE} nor {TEACHER_FILE}"
        )
    config = require("diffusers", "rl").DiffusionPipeline.load_config(source)
    return config.get("_class_name", "pipeline of no known kind")


class BaseDenoiser(nn.Module, abc.ABC):
    """A `UNet2DModel` that maps images with noise of deviation σ to clean ones in [-1, 1]."""

    is_teacher: bool  # a diffusion model, rather than a consistency model
    sigma_max: float  # the highest noise level that it knows
    usual_steps: int  # what sampling takes by default

    def __init__(self, unet: "UNet2DModel", classes: Sequence[str] | None) -> None:
        super().__init__()
        config = unet.config
        is_rgb = config.in_channels == config.out_channels == 3
        if not is_rgb or not isinstance(config.sample_size, int):
            raise ValueError(
                "the network must take and give square RGB images, and has "
                f"in_channels {config.in_channels}, out_channels {config.out_channels} "
                f"and sample_size {config.sample_size}"
            )
        stride = 2 ** (len(config.block_out_channels) - 1)
        if config.sample_size % stride or not 0 < config.sample_size <= MAX_SIDE:
            raise ValueError(
                f"this network's image size must be a multiple of {stride} up to {MAX_SIDE}, "
                f"not {config.sample_size}"
            )
        self.unet = unet
        self.classes = classes
        self.size: int = config.sample_size
        self.class_count: int = config.num_class_embeds or 0
        self.eval()  # dropout would set a model apart from its own target

    @abc.abstractmethod
    def forward(self, noisy: Tensor, sigma: Tensor, labels: Tensor | None = None) -> Tensor:
        """[B, 3, H, W] images and their [B] noise levels -> float32 images, not clamped."""

    @abc.abstractmethod
    def student(self) -> "Denoiser":
        """A consistency model that starts from these weights."""

    @abc.abstractmethod
    def _sample(
        self, count: int, generator: Generators, steps: Steps, labels: Tensor | None
    ) -> Tensor:
        """Images in about [-1, 1]."""

    @torch.no_grad()
    def sample(
        self, count: int, generator: Generators, steps: Steps = 1, labels: Tensor | None = None
    ) -> Tensor:
        """[count, 3, H, W] images in [0, 1].

        With a generator for each image, an image does not depend on the others.
        """
        if self.is_teacher and not isinstance(steps, int):
            raise ValueError(
                "levels are for a consistency model; a teacher takes a number of steps"
            )
        if self.class_count and labels is None:
            raise ValueError("this model takes a class label")
        if labels is not None:
            if not self.class_count:
                raise ValueError("this model takes no class label")
            labels = labels.to(self.unet.device)
        images = self._sample(count, generator, steps, labels)
        return (images / 2 + 0.5).clamp(0, 1)

    def _noise(self, count: int, generator: Generators) -> Tensor:
        draw = require("diffusers.utils.torch_utils", "rl").randn_tensor
        return draw((count, 3, self.size, self.size), generator, self.unet.device)

    def heun_step(
        self, noisy: Tensor, sigma: Tensor, lower: Tensor, labels: Tensor | None
    ) -> Tensor:
        """A teacher's step along the probability-flow ODE, from `sigma` down to `lower`."""
        start = per_image(sigma)
        end = per_image(lower)
        first_slope = (noisy - self(noisy, sigma, labels)) / start
        guess = noisy + (end - start) * first_slope
        second_slope = (guess - self(guess, lower, labels)) / end
        return noisy + (end - start) * (first_slope + second_slope) / 2

    def label(self, name: str) -> int:
        """A class's label, from its name or its number."""
        if self.classes and name in self.classes:
            return self.classes.index(name)
        if not (name.isdecimal() and int(name) < self.class_count):
            raise ValueError(f"the model has {self.class_count} classes, and none is {name!r}")
        return int(name)

    def digest(self) -> str:
        """A short hash of the weights."""
        weights = {name: part.cpu() for name, part in self.state_dict().items()}
        return storage.digest(weights, {})[:12]


class Denoiser(BaseDenoiser):
    """A consistency model, or an EDM teacher, with the scalings of Karras et al. (2022).

    A consistency model samples as `ConsistencyModelPipeline` does, and a teacher by Heun steps.
    `classes` names each class label, if the names are known.
    """

    def __init__(
        self,
        unet: "UNet2DModel",
        scheduler: "CMStochasticIterativeScheduler",
        is_teacher: bool,
        classes: Sequence[str] | None = None,
    ) -> None:
        super().__init__(unet, classes)
        self.scheduler = scheduler
        self.schedule = scheduler.config
        self.is_teacher = is_teacher
        self.sigma_max = self.schedule.sigma_max
        self.usual_steps = TEACHER_STEPS if is_teacher else 1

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
        config = {**network, "num_class_embeds": len(classes) if classes else None}
        with seeded(seed):
            unet = diffusers.UNet2DModel.from_config(config)
        nn.init.zeros_(unet.conv_out.weight)  # so it starts near the best linear denoiser
        return cls(unet, diffusers.CMStochasticIterativeScheduler(), is_teacher, classes)

    @classmethod
    def load(cls, source: storage.PathLike) -> Self:
        """From a teacher's folder, or a `ConsistencyModelPipeline`'s folder or hub name."""
        kind = pipeline_kind(source)
        if kind not in (None, "ConsistencyModelPipeline"):
            raise ValueError(f"{source} holds a {kind}, not a ConsistencyModelPipeline")
        unet = pretrained.load("UNet2DModel", source, "rl", library="diffusers", subfolder="unet")
        scheduler = require("diffusers", "rl").CMStochasticIterativeScheduler.from_pretrained(
            source, subfolder="scheduler"
        )
        names = Path(source, CLASSES_FILE)
        classes = json.loads(names.read_bytes()) if names.is_file() else None
        return cls(unet.requires_grad_(), scheduler, is_teacher=kind is None, classes=classes)

    def save(self, folder: Path) -> None:
        """Replaces each file atomically, and last the one that completes the folder."""
        last = TEACHER_FILE if self.is_teacher else PIPELINE_FILE
        unet = self.frozen().unet.to("cpu", memory_format=torch.contiguous_format)
        pipeline = require("diffusers", "rl").ConsistencyModelPipeline(unet, self.scheduler)
        with storage.workspace(folder / "unet") as scratch:
            new = scratch / "model"
            pipeline.save_pretrained(new)
            (new / PIPELINE_FILE).rename(new / last)
            if self.classes:
                (new / CLASSES_FILE).write_text(json.dumps(list(self.classes)))
            files = [file for file in new.rglob("*") if file.is_file()]
            for file in sorted(files, key=lambda file: file.name == last):
                with storage.replacing(folder / file.relative_to(new)) as temporary:
                    file.replace(temporary)

    def frozen(self) -> Self:
        """A copy that takes no gradient."""
        return copy.deepcopy(self).requires_grad_(False)

    def student(self) -> "Denoiser":
        """A consistency model that starts from these weights."""
        unet = copy.deepcopy(self.unet).requires_grad_()
        return Denoiser(unet, self.scheduler, is_teacher=False, classes=self.classes)

    def sigmas(self, levels: int | None = None) -> Tensor:
        """The float64 noise levels of Karras et al., from the highest down."""
        rho = self.schedule.rho
        roots = torch.linspace(
            self.schedule.sigma_max ** (1 / rho),
            self.schedule.sigma_min ** (1 / rho),
            levels or self.schedule.num_train_timesteps,
            dtype=torch.float64,
        )
        return roots**rho

    def forward(self, noisy: Tensor, sigma: Tensor, labels: Tensor | None = None) -> Tensor:
        """[B, 3, H, W] images and their [B] noise levels -> float32 images, not clamped."""
        level = per_image(sigma)
        data = self.schedule.sigma_data
        # The boundary condition: at the lowest level a consistency model is the identity.
        excess = level if self.is_teacher else level - self.schedule.sigma_min
        deviation = (level**2 + data**2).sqrt()
        output = self.unet(noisy / deviation, network_time(sigma), class_labels=labels).sample
        skip_scale = data**2 / (excess**2 + data**2)
        output_scale = excess * data / deviation
        return skip_scale * noisy + output_scale * output.float()

    def _sample(
        self, count: int, generator: Generators, steps: Steps, labels: Tensor | None
    ) -> Tensor:
        def each(sigma: Tensor) -> Tensor:
            return sigma.expand(count).to(self.unet.device)

        schedule = self.schedule
        levels = self._levels(steps)
        images = self._noise(count, generator) * schedule.sigma_max
        if self.is_teacher:
            for sigma, lower in itertools.pairwise(self.sigmas(len(levels) + 1)):
                images = self.heun_step(images, each(sigma), each(lower), labels)
            return images
        for step, sigma in enumerate(self.sigmas()[levels]):
            if step > 0:
                variance = max(0, float(sigma**2 - schedule.sigma_min**2))
                images = images + self._noise(count, generator) * schedule.s_noise * variance**0.5
            images = self(images, each(sigma), labels)
            if schedule.clip_denoised:
                images = images.clamp(-1, 1)
        return images

    def _levels(self, steps: Steps) -> list[int]:
        """The number of each step's noise level, in the order in which they are taken."""
        total = self.schedule.num_train_timesteps
        if isinstance(steps, int):
            as_integer(steps, "steps", 1, total)
            return [step * (total // steps) for step in range(steps)]
        levels = sorted(as_integer(level, "each level", 0, total - 1) for level in steps)
        if 0 not in levels:
            raise ValueError("the levels must include 0, the highest, at which sampling starts")
        return levels

"""diffusers' unconditional DDPMs, as teachers and as models to sample from."""

import copy
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from cige_fast.base import storage
from cige_fast.base.extras import require
from cige_fast.base.scalars import as_integer, check_choice
from cige_fast.models import pretrained
from cige_fast.rl.model import (
    BaseDenoiser,
    Denoiser,
    Generators,
    Steps,
    network_time,
    per_image,
    pipeline_kind,
)
from cige_fast.rl.recipes import DDIM_STEPS

if TYPE_CHECKING:
    from diffusers import DDIMScheduler, UNet2DModel

PIPELINES = "DDPMPipeline", "DDIMPipeline"
PREDICTIONS = "epsilon", "v_prediction", "sample"
STUDENT_SIGMA_MAX = 80.0  # that of Song et al., where the teacher's levels reach it
FITTED_LEVELS = 4096
RIDGE = 1e-3  # keeps the fitted weights about as large as the trained ones


def load_model(source: storage.PathLike) -> BaseDenoiser:
    """A consistency model, an EDM teacher or a DDPM, from its folder or hub name."""
    kind = DDPM if pipeline_kind(source) in PIPELINES else Denoiser
    return kind.load(source)


class DDPM(BaseDenoiser):
    """A DDPM as a denoiser of any noise level. It samples as `DDIMPipeline` does.

    At time t its network sees √ᾱ·x + √(1 − ᾱ)·ε, which is x + σ·ε with σ² = (1 − ᾱ) / ᾱ,
    divided by √(1 + σ²).
    """

    is_teacher = True
    log_sigmas: Tensor  # by time, and so rising

    def __init__(self, unet: "UNet2DModel", scheduler: "DDIMScheduler") -> None:
        if unet.class_embedding is not None:
            raise ValueError("the DDPM is conditioned on classes, and must be unconditional")
        check_choice(unet.config.time_embedding_type, "a DDPM's time embedding", ("positional",))
        check_choice(scheduler.config.prediction_type, "a DDPM's prediction", PREDICTIONS)
        super().__init__(unet, classes=None)
        self.scheduler = scheduler
        signal = scheduler.alphas_cumprod.double().clamp_min(1e-12)  # some schedules end at 0
        sigmas = ((1 - signal) / signal).sqrt()
        self.register_buffer("log_sigmas", sigmas.log().float(), persistent=False)
        self.sigma_min = float(sigmas[0])
        self.sigma_max = float(sigmas[-1])
        self.usual_steps = min(DDIM_STEPS, len(sigmas))

    @classmethod
    def load(cls, source: storage.PathLike) -> Self:
        """From a `DDPMPipeline`'s folder or hub name."""
        diffusers = require("diffusers", "rl")
        try:
            scheduler = diffusers.DDIMScheduler.from_pretrained(source, subfolder="scheduler")
            subfolder = "unet"
        except OSError:  # the first repositories, such as google/ddpm-cifar10-32, have no folders
            scheduler = diffusers.DDIMScheduler.from_pretrained(source)
            subfolder = ""
        unet = pretrained.load(
            "UNet2DModel", source, "rl", library="diffusers", subfolder=subfolder
        )
        return cls(unet, scheduler)

    def time(self, sigma: Tensor) -> Tensor:
        """The network's time for each noise level. Between two of its own it is interpolated."""
        known = self.log_sigmas
        wanted = sigma.float().log()
        above = torch.searchsorted(known, wanted).clamp(1, len(known) - 1)
        below = above - 1
        share = (wanted - known[below]) / (known[above] - known[below])
        return below + share.clamp(0, 1)

    def forward(self, noisy: Tensor, sigma: Tensor, labels: Tensor | None = None) -> Tensor:
        """[B, 3, H, W] images and their [B] noise levels -> float32 images, not clamped."""
        level = per_image(sigma)
        deviation = (1 + level**2).sqrt()
        scaled = noisy / deviation
        output = self.unet(scaled, self.time(sigma)).sample.float()
        match self.scheduler.config.prediction_type:
            case "epsilon":
                return noisy - level * output
            case "v_prediction":
                return (scaled - level * output) / deviation
            case _:
                return output

    def _sample(
        self, count: int, generator: Generators, steps: Steps, labels: Tensor | None
    ) -> Tensor:
        self.scheduler.set_timesteps(as_integer(steps, "steps", 1, len(self.log_sigmas)))
        images = self._noise(count, generator)
        for time in self.scheduler.timesteps:
            output = self.unet(images, time).sample
            images = self.scheduler.step(output, time, images).prev_sample
        return images

    @torch.no_grad()
    def student(self) -> Denoiser:
        """A consistency model that starts as near this model as its other scalings allow.

        With σ_data = 1 its network gets the same images as this one, and must give −v. That is
        −ε at low noise, from where consistency spreads upwards, and the clean image at high noise.
        """
        scheduler = require("diffusers", "rl").CMStochasticIterativeScheduler(
            sigma_min=self.sigma_min,
            sigma_max=min(self.sigma_max, STUDENT_SIGMA_MAX),
            sigma_data=1.0,
        )
        unet = copy.deepcopy(self.unet).requires_grad_()
        student = Denoiser(unet, scheduler, is_teacher=False)
        if self.scheduler.config.prediction_type != "sample":
            unet.conv_out.weight.neg_()
            unet.conv_out.bias.neg_()
        self._carry_over_time(student)
        return student

    def _carry_over_time(self, student: Denoiser) -> None:
        """Fits the student's embedding of its own time to give ours at the same noise level."""
        sigmas = student.sigmas(FITTED_LEVELS).to(self.unet.device)
        our_waves = self.unet.time_proj(self.time(sigmas))
        its_waves = student.unet.time_proj(network_time(sigmas))
        ours = self.unet.time_embedding
        its = student.unet.time_embedding
        _fit_linear(its.linear_1, its_waves, ours.linear_1(our_waves))
        _fit_linear(its.linear_2, its.act(its.linear_1(its_waves)), ours(our_waves))


def _fit_linear(layer: nn.Linear, inputs: Tensor, wanted: Tensor) -> None:
    """Sets the layer's weights by ridge regression."""
    centred = (inputs - inputs.mean(0)).double()
    gram = centred.T @ centred
    gram.diagonal().add_(RIDGE * gram.diagonal().mean())
    layer.weight.copy_(torch.linalg.solve(gram, centred.T @ wanted.double()).T)
    layer.bias.copy_(wanted.mean(0) - layer.weight @ inputs.mean(0))

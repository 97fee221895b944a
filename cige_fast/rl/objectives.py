"""What each stage of training minimises."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cige_fast.models.perceptual import PerceptualLoss
from cige_fast.reward import Reward
from cige_fast.rl.combine import combine_losses
from cige_fast.rl.loss import reward_loss
from cige_fast.rl.model import BaseDenoiser, Denoiser, per_image
from cige_fast.rl.policy import token_entropy
from cige_fast.rl.recipes import GeneratorRecipe, RewardRecipe


@dataclass(frozen=True)
class Batch:
    """What an objective gets for one evaluation of its loss."""

    images: Tensor  # in [-1, 1]
    labels: Tensor | None
    generator: torch.Generator
    progress: float  # through the run, from 0 to 1
    report: dict[str, Tensor] | None  # takes figures for the log, on the steps that have one

    def normal(self, *shape: int) -> Tensor:
        """Standard normal noise from the batch's own generator."""
        return torch.randn(shape, generator=self.generator, device=self.images.device)


class Objective(abc.ABC):
    """A model with its loss."""

    rate: float  # the default learning rate, times the width of the network's first layer

    def __init__(self, model: Denoiser) -> None:
        self.model = model
        self.state = nn.ModuleDict({"model": model})  # what a checkpoint holds
        self.fixed = nn.ModuleList()  # the other networks that the loss runs
        # A run resumes only if these are the same.
        self.identity: dict[str, Any] = {
            "stage": type(self).__name__,
            "initial model": model.digest(),
        }

    @abc.abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """The scalar to minimise, as a mean over the batch."""

    def after_step(self, progress: float) -> None:  # noqa: B027
        """Follows each change of the model's weights."""

    def resume(self, began: Mapping[str, Any]) -> None:  # noqa: B027
        """Takes over whatever a resumed run keeps from the settings that it `began` with."""


def follow(follower: nn.Module, leader: nn.Module, decay: float) -> None:
    """One step of an exponential moving average."""
    with torch.no_grad():
        torch._foreach_lerp_(list(follower.parameters()), list(leader.parameters()), 1 - decay)


class Denoising(Objective):
    """The EDM loss (Karras et al., 2022), which trains a teacher."""

    rate = 0.032
    # The normal distribution of ln σ. EDM's, with -1.2 and 1.2, leaves the top levels untrained,
    # and one-step samples start there.
    MEAN = -0.4
    DEVIATION = 1.6

    def loss(self, batch: Batch) -> Tensor:
        """The squared error of the denoised images, weighted so that every level counts alike."""
        images = batch.images
        sigma = (self.MEAN + self.DEVIATION * batch.normal(len(images))).exp()
        noisy = images + per_image(sigma) * batch.normal(*images.shape)
        denoised = self.model(noisy, sigma, batch.labels)
        weight = per_image(sigma) ** -2 + self.model.schedule.sigma_data**-2
        return ((denoised - images).square() * weight).mean()


class OneStep(NamedTuple):
    """A batch that a consistency model has denoised in one step."""

    loss: Tensor
    images: Tensor
    sigma: Tensor  # the noise level that each image had


class Consistency(Objective):
    """Consistency distillation, or with no teacher consistency training (Song et al., 2023)."""

    rate = 0.008

    def __init__(
        self, model: BaseDenoiser, teacher: BaseDenoiser | None, recipe: GeneratorRecipe
    ) -> None:
        if model.is_teacher or not isinstance(model, Denoiser):
            raise ValueError("the model is a teacher; distil a consistency model from it first")
        super().__init__(model)
        self.teacher = teacher
        self.decay = recipe.target_decay
        self.target = model.frozen()
        self.state["target"] = self.target
        self.perceptual = None
        if recipe.distance == "perceptual":
            self.perceptual = PerceptualLoss(recipe.perceptual_model)
            self.fixed.append(self.perceptual)
        if teacher is not None:
            _check_teacher(teacher, model)
            self.fixed.append(teacher)
        self.identity["teacher"] = None if teacher is None else teacher.digest()

    @classmethod
    def distilling(cls, teacher: BaseDenoiser, recipe: GeneratorRecipe) -> Self:
        """The distillation of a student that starts from the teacher's weights."""
        objective = cls(teacher.student(), teacher, recipe)
        # A DDPM's student is fitted to it, and may round otherwise on another machine.
        objective.identity["initial model"] = objective.identity["teacher"]
        return objective

    def levels(self, progress: float) -> int:
        """Into how many noise levels the range is divided at this point of the run."""
        return self.model.schedule.num_train_timesteps

    def loss(self, batch: Batch) -> Tensor:
        """The distance between the model's images and the target's from one level lower."""
        return self.denoise(batch).loss

    def denoise(self, batch: Batch) -> OneStep:
        """Noises each image to a random level, and denoises it."""
        images = batch.images
        sigmas = self.model.sigmas(self.levels(batch.progress)).float().to(images.device)
        level = torch.randint(
            len(sigmas) - 1, (len(images),), generator=batch.generator, device=images.device
        )
        sigma = sigmas[level]
        lower = sigmas[level + 1]
        noise = batch.normal(*images.shape)
        noisy = images + per_image(sigma) * noise
        with torch.no_grad():
            if self.teacher is None:
                nearer = images + per_image(lower) * noise
            else:
                nearer = self.teacher.heun_step(noisy, sigma, lower, batch.labels)
            target = self.target(nearer, lower, batch.labels)
        denoised = self.model(noisy, sigma, batch.labels)
        return OneStep(loss=self._distance(denoised, target), images=denoised, sigma=sigma)

    def _distance(self, ours: Tensor, theirs: Tensor) -> Tensor:
        if self.perceptual is None:
            return F.mse_loss(ours, theirs)
        return self.perceptual(ours / 2 + 0.5, theirs / 2 + 0.5)

    def after_step(self, progress: float) -> None:
        """Moves the target towards the model."""
        follow(self.target, self.model, self.decay)


def _check_teacher(teacher: BaseDenoiser, model: Denoiser) -> None:
    if not teacher.is_teacher:
        raise ValueError("the teacher is a consistency model, and must be an EDM teacher or a DDPM")
    if teacher.size != model.size:
        raise ValueError(f"the teacher's images have {teacher.size} px, the model's {model.size}")
    if teacher.class_count != model.class_count:
        raise ValueError(
            f"the teacher has {teacher.class_count} classes, and the model {model.class_count}"
        )
    if teacher.sigma_max < model.sigma_max:
        raise ValueError(
            f"the teacher knows noise levels up to {teacher.sigma_max:.3g}, and the model needs "
            f"{model.sigma_max:.3g}; distil the model from this teacher, or leave the teacher out"
        )


class ConsistencyFromScratch(Consistency):
    """Consistency training with the schedules of Song et al.

    The number of levels N grows from 2 to the model's own, and the target slows with it: its
    decay is `target_decay` to the power 2 / N.
    """

    rate = 0.016
    FIRST_LEVELS = 2
    _ANCHOR = "levels at target_decay"

    def __init__(self, model: Denoiser, recipe: GeneratorRecipe) -> None:
        super().__init__(model, None, recipe)
        self.last_levels: int = model.schedule.num_train_timesteps
        self.identity[self._ANCHOR] = self.FIRST_LEVELS

    def resume(self, began: Mapping[str, Any]) -> None:
        """Keeps the run's schedule. In release 0.2.0 `target_decay` was the last decay."""
        self.identity[self._ANCHOR] = began.get(self._ANCHOR, self.last_levels)

    def levels(self, progress: float) -> int:
        """Grows as the square root of the progress."""
        first = self.FIRST_LEVELS
        square = first**2 + progress * (self.last_levels**2 - first**2)
        return min(self.last_levels, math.ceil(math.sqrt(square)))

    def after_step(self, progress: float) -> None:
        """Moves the target towards the model, by less as the levels grow."""
        power = self.identity[self._ANCHOR] / self.levels(progress)
        follow(self.target, self.model, self.decay**power)


class Finetuning(Consistency):
    """The consistency loss, plus the reward's loss on the same denoised images."""

    rate = 0.0016

    def __init__(
        self,
        model: BaseDenoiser,
        teacher: BaseDenoiser | None,
        recipe: GeneratorRecipe,
        reward: Reward,
        rewarding: RewardRecipe,
    ) -> None:
        super().__init__(model, teacher, recipe)
        self.reward = reward
        self.rewarding = rewarding
        self.identity |= dataclasses.asdict(rewarding)
        # Without its first field, the release, so that a run goes on after an upgrade.
        self.identity["reward"] = reward.signature.partition("|")[2]

    def resume(self, began: Mapping[str, Any]) -> None:
        """A run of release 0.2.0, which knew no share, keeps its weight and its highest level."""
        if "reward_share" in began:
            return
        unset = [name for name in ("reward_weight", "reward_sigma") if self.identity[name] is None]
        kept = {name: began[name] for name in unset if name in began}
        self.rewarding = dataclasses.replace(self.rewarding, **kept)
        self.identity |= kept

    def loss(self, batch: Batch) -> Tensor:
        """Has the consistency loss's value; with a fixed weight, less that weight times CIGE."""
        step = self.denoise(batch)
        if not step.loss.isfinite():
            return step.loss
        generated = self._in_range(step.images)
        real = self._in_range(batch.images)
        if batch.report is not None:
            batch.report["consistency"] = step.loss.detach()
            batch.report.update(self._figures(generated, real))

        settings = self.rewarding
        # The margin admits a level that float32 has rounded up.
        highest = math.inf if settings.reward_sigma is None else settings.reward_sigma * (1 + 1e-6)
        chosen = (step.sigma <= highest).nonzero()[:, 0]
        lacks_baseline = settings.baseline == "batch" and settings.samples * len(chosen) < 2
        if settings.reward_weight == 0 or not len(chosen) or lacks_baseline:
            return step.loss
        extra = self.extra_loss(generated[chosen], real[chosen], batch.generator)
        if settings.reward_weight is None:
            return combine_losses(step.loss, extra, step.images, settings.reward_share)
        return step.loss + settings.reward_weight * len(chosen) / len(real) * extra

    def extra_loss(self, generated: Tensor, real: Tensor, generator: torch.Generator) -> Tensor:
        """What is added to the consistency loss, for the images that are rewarded."""
        settings = self.rewarding
        return reward_loss(
            self.reward,
            generated,
            real,
            estimator=settings.estimator,
            baseline=settings.baseline,
            samples=settings.samples,
            temperature=settings.temperature,
            generator=generator,
        )

    def _in_range(self, images: Tensor) -> Tensor:
        """From [-1, 1] to the reward's range."""
        low, high = self.reward.value_range
        return (images.clamp(-1, 1) + 1) * ((high - low) / 2) + low

    def _figures(self, generated: Tensor, real: Tensor) -> dict[str, Tensor]:
        ours = self.reward.tokenize(generated)
        theirs = self.reward.tokenize(real)
        return {
            "cige": self.reward.score_tokens(ours, theirs).mean(),
            "entropy": token_entropy(ours).mean(),
            "real_entropy": token_entropy(theirs).mean(),
        }


class PixelFinetuning(Finetuning):
    """The reward's plain rival: the squared error takes its place, and it is only logged."""

    def extra_loss(self, generated: Tensor, real: Tensor, generator: torch.Generator) -> Tensor:
        """The mean squared error of the pixels."""
        return F.mse_loss(generated, real)

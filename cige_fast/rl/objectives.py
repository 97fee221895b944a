"""What each stage of training minimises."""

import abc
import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cige_fast.models.perceptual import PerceptualLoss
from cige_fast.reward import Reward
from cige_fast.rl.loss import reward_loss
from cige_fast.rl.model import Denoiser
from cige_fast.rl.policy import token_entropy
from cige_fast.rl.recipes import GeneratorRecipe, RewardRecipe


@dataclass(frozen=True)
class Batch:
    images: Tensor  # in [-1, 1]
    labels: Tensor | None
    generator: torch.Generator
    progress: float  # through the run, from 0 to 1
    report: dict[str, Tensor] | None  # takes figures for the log, on the steps that have one


class Objective(abc.ABC):
    """A model with its loss."""

    rate: float  # the default learning rate, times the width of the network's first layer

    def __init__(self, model: Denoiser) -> None:
        self.model = model
        self.state = nn.ModuleDict({"model": model})  # what a checkpoint holds
        self.fixed = nn.ModuleList()
        # A run resumes only if these are the same.
        self.identity: dict[str, Any] = {
            "stage": type(self).__name__,
            "initial model": model.digest()[:12],
        }

    @abc.abstractmethod
    def loss(self, batch: Batch) -> Tensor: ...

    def after_step(self, progress: float) -> None:  # noqa: B027
        """Follows each change of the model's weights."""


def follow(follower: nn.Module, leader: nn.Module, decay: float) -> None:
    """One step of an exponential moving average."""
    with torch.no_grad():
        torch._foreach_lerp_(list(follower.parameters()), list(leader.parameters()), 1 - decay)


def _noise(batch: Batch) -> Tensor:
    return torch.randn(batch.images.shape, generator=batch.generator, device=batch.images.device)


class Denoising(Objective):
    """The EDM loss (Karras et al., 2022), which trains a teacher."""

    rate = 0.032
    # Of ln σ. EDM's (-1.2, 1.2) leaves the top levels, where one-step samples start, untrained.
    MEAN, DEVIATION = -0.4, 1.6

    def loss(self, batch: Batch) -> Tensor:
        images, data = batch.images, self.model.schedule.sigma_data
        normal = torch.randn(len(images), 1, 1, 1, generator=batch.generator, device=images.device)
        sigma = (self.MEAN + self.DEVIATION * normal).exp()
        denoised = self.model(images + sigma * _noise(batch), sigma.flatten(), batch.labels)
        return ((denoised - images).square() * (sigma**-2 + data**-2)).mean()


class Consistency(Objective):
    """Consistency distillation, or with no teacher consistency training (Song et al., 2023)."""

    rate = 0.008

    def __init__(self, model: Denoiser, teacher: Denoiser | None, recipe: GeneratorRecipe) -> None:
        if model.is_teacher:
            raise ValueError(
                "the model is an EDM teacher; distil a consistency model from it first"
            )
        super().__init__(model)
        self.teacher, self.decay = teacher, recipe.target_decay
        self.target = self.state["target"] = model.frozen()
        self.distance: Any = F.mse_loss
        if recipe.distance == "perceptual":
            self.fixed.append(perceptual := PerceptualLoss(recipe.perceptual_model))
            self.distance = lambda ours, theirs: perceptual(ours / 2 + 0.5, theirs / 2 + 0.5)
        if teacher:
            if not teacher.is_teacher:
                raise ValueError("the teacher is a consistency model, and must be an EDM teacher")
            if (teacher.size, teacher.class_count) != (model.size, model.class_count):
                raise ValueError("the teacher and the model differ in image size or in classes")
            self.fixed.append(teacher)
        self.identity["teacher"] = teacher.digest()[:12] if teacher else None

    def levels(self, progress: float) -> int:
        return self.model.schedule.num_train_timesteps

    def loss(self, batch: Batch) -> Tensor:
        return self.denoise(batch)[0]

    def denoise(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the images denoised in one step, and their noise levels."""
        images, labels, device = batch.images, batch.labels, batch.images.device
        sigmas = self.model.sigmas(self.levels(batch.progress)).float().to(device)
        level = torch.randint(
            len(sigmas) - 1, (len(images),), generator=batch.generator, device=device
        )
        sigma, lower, noise = sigmas[level], sigmas[level + 1], _noise(batch)
        noisy = images + sigma[:, None, None, None] * noise
        with torch.no_grad():
            if self.teacher:
                nearer = self.teacher.heun_step(noisy, sigma, lower, labels)
            else:
                nearer = images + lower[:, None, None, None] * noise
            target = self.target(nearer, lower, labels)
        denoised = self.model(noisy, sigma, labels)
        return self.distance(denoised, target), denoised, sigma

    def after_step(self, progress: float) -> None:
        follow(self.target, self.model, self.decay)


class ConsistencyFromScratch(Consistency):
    """With Song et al.'s schedules: the levels grow from 2, and the target slows with them."""

    rate = 0.016

    def levels(self, progress: float) -> int:
        last = super().levels(progress)
        return min(last, math.ceil(math.sqrt(progress * (last**2 - 4) + 4)))

    def after_step(self, progress: float) -> None:
        follow(self.target, self.model, self.decay ** (super().levels(1) / self.levels(progress)))


class Finetuning(Consistency):
    """The consistency loss, plus the reward's loss on the same denoised images."""

    rate = 0.0016

    def __init__(
        self,
        model: Denoiser,
        teacher: Denoiser | None,
        recipe: GeneratorRecipe,
        reward: Reward,
        rewarding: RewardRecipe,
    ) -> None:
        super().__init__(model, teacher, recipe)
        self.reward, self.rewarding = reward, rewarding
        self.identity |= dataclasses.asdict(rewarding)
        self.identity["reward"] = reward.signature.partition("|")[2]  # in any release

    def loss(self, batch: Batch) -> Tensor:
        loss, denoised, sigma = self.denoise(batch)
        if not loss.isfinite():
            return loss
        reward, settings = self.reward, self.rewarding
        low, high = reward.value_range
        generated, real = (
            (images.clamp(-1, 1) + 1) * ((high - low) / 2) + low
            for images in (denoised, batch.images)
        )
        if batch.report is not None:
            ours, theirs = reward.tokenize(generated), reward.tokenize(real)
            batch.report["consistency"] = loss.detach()
            batch.report["cige"] = reward(generated, theirs).mean()
            batch.report["entropy"] = token_entropy(ours).mean()
            batch.report["real_entropy"] = token_entropy(theirs).mean()
        chosen = (sigma <= settings.reward_sigma * (1 + 1e-6)).nonzero()[:, 0]
        alone = settings.samples * len(chosen) < 2 and settings.baseline == "batch"
        if not settings.reward_weight or not len(chosen) or alone:
            return loss
        extra = reward_loss(
            reward, generated[chosen], real[chosen], estimator=settings.estimator,
            baseline=settings.baseline, samples=settings.samples,
            temperature=settings.temperature, generator=batch.generator,
        )  # fmt: skip
        return loss + settings.reward_weight * len(chosen) / len(sigma) * extra

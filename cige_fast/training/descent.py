"""The optimiser step of every training loop."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

MAX_NORM = 1.0


class Descent:
    """Steps an optimiser along clipped gradients, scaled by `scaler` if training is in fp16.

    `step` does it all. A loop that accumulates or shares its gradients calls the parts in turn:
    `clear`, `backward` for each loss, `clip` and `update`.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        self.optimizer = optimizer
        self.scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        self.weights = [weight for group in optimizer.param_groups for weight in group["params"]]

    def set_rates(self, rates: Iterable[float]) -> None:
        """Gives each of the optimiser's groups its learning rate."""
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def step(self, loss: Tensor, when: str) -> None:
        """One whole step. `when`, such as "at step 7", goes into the error if training diverges."""
        self.clear()
        self.backward(loss)
        if self.diverged(self.clip()):
            raise ValueError(f"training diverged {when}; lower the learning rate")
        self.update()

    def clear(self) -> None:
        """Drops the gradients of the step before."""
        self.optimizer.zero_grad()

    def backward(self, loss: Tensor) -> None:
        """Adds the gradient of `loss` to those that the weights hold."""
        self.scaler.scale(loss).backward()

    def clip(self) -> float:
        """Limits the gradient's norm to `MAX_NORM`, and returns the norm that it had."""
        self.scaler.unscale_(self.optimizer)
        return float(torch.nn.utils.clip_grad_norm_(self.weights, MAX_NORM))

    def diverged(self, norm: float) -> bool:
        """Whether that norm must end training. In fp16 an overflow only skips the step."""
        return not (math.isfinite(norm) or self.scaler.is_enabled())

    def update(self) -> None:
        """Moves the weights along the clipped gradient."""
        self.scaler.step(self.optimizer)
        self.scaler.update()

"""Muon (Jordan et al., 2024) for convolutions: momentum, with each update made orthogonal."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
WEIGHT_DECAY = 0.05


class ConvolutionMuon(torch.optim.Optimizer):
    """Muon for a first group of weights, and AdamW for a second. Both learning rates start at 0.

    PyTorch's own Muon takes only matrices, and works in bfloat16, which is slow on most CPUs.
    """

    def __init__(self, convolutions: Iterable[Tensor], others: Iterable[Tensor]) -> None:
        self._adamw = torch.optim.AdamW(others, lr=0, betas=(0.9, 0.99), weight_decay=0, fused=True)
        super().__init__([{"params": convolutions}, *self._adamw.param_groups], {"lr": 0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Moves each convolution by an update whose mean square is about that of AdamW's."""
        group = self.param_groups[0]
        for weight in group["params"]:
            average = self.state[weight].setdefault("average", torch.zeros_like(weight))
            average.lerp_(weight.grad, 1 - MOMENTUM)
            ahead = weight.grad.lerp(average, MOMENTUM).permute(0, 2, 3, 1)
            update = _orthogonal(ahead.flatten(1)).view(ahead.shape).permute(0, 3, 1, 2)
            weight.mul_(1 - group["lr"] * WEIGHT_DECAY)
            weight.add_(update, alpha=-0.2 * group["lr"] * weight[0].numel() ** 0.5)
        # Both share one state, which loading a checkpoint replaces.
        self._adamw.state = self.state
        self._adamw.param_groups = self.param_groups[1:]
        self._adamw.step()


def _orthogonal(matrix: Tensor) -> Tensor:
    """A wide matrix with its singular values set to 1, but for those that are nearly 0."""
    matrix = matrix / (matrix.norm() + 1e-20)
    squares, axes = torch.linalg.eigh(matrix @ matrix.T)
    return (axes * (squares.clamp(min=0) + 1e-5).rsqrt()) @ axes.T @ matrix

"""Trying other people's models on a fixed picture."""

from collections.abc import Callable

import torch
from torch import Tensor

_ROUNDING = 1e-4  # how far two runs may differ, as a share of the largest value
_MORE_RUNS = 8  # of a model that draws random numbers, as weak noise changes few ids


def probe_picture(size: tuple[int, int]) -> Tensor:
    """float32 [1, 3, H, W] colour ramps in [0, 1], from integers, so equal on every machine."""
    y = torch.arange(size[0])[:, None]
    x = torch.arange(size[1])
    ramps = torch.stack([x * x // 7 + y, x * y // 11, y * y // 5 + 3 * x])
    return (ramps % 251).float()[None] / 251


def check_repeatable(run: Callable[[Tensor], Tensor], size: tuple[int, int], name: str) -> Tensor:
    """What `run` gives for the probe picture of that size. A result that varies is an error."""
    with torch.no_grad(), torch.random.fork_rng([]):
        state = torch.get_rng_state()
        first = run(probe_picture(size)).clone()  # a function may reuse its output's memory
        draws = not torch.equal(state, torch.get_rng_state())
        for _ in range(_MORE_RUNS if draws else 1):
            if not _alike(first, run(probe_picture(size))):
                raise ValueError(
                    f"{name} is random: it gave different outputs for the same picture, so its "
                    "scores could not be repeated. Turn off its sampling, dropout or masking, or "
                    "choose another model"
                )
    return first


def _alike(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or not first.is_floating_point():
        return torch.equal(first, second)
    slack = _ROUNDING * float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, rtol=0, atol=slack, equal_nan=True)

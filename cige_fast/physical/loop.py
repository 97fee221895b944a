"""The loop that trains an encoder, or a head with a hidden layer."""

import copy
import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from cige_fast.training.descent import Descent

# The mean loss of some examples, by their numbers. The module's mode says whether to augment.
Loss = Callable[[np.ndarray], Tensor]
WARMUP = 0.1  # the share of the steps over which the learning rate rises


def fit(
    module: nn.Module,
    rates: Mapping[nn.Module, float],
    loss: Loss,
    *,
    order: Callable[[], np.ndarray],
    validation: np.ndarray,
    epochs: int,
    batch_size: int,
    about: str,
) -> dict[str, float]:
    """Leaves the module as it was after its best epoch, and returns that `epoch` and its loss.

    Args:
        module: holds everything that is trained.
        rates: the peak learning rate of each of its parts.
        loss: what is minimised.
        order: draws the numbers of an epoch's examples.
        validation: the numbers of the examples whose loss decides which epoch is best.
        epochs: how many are run.
        batch_size: the examples in each step.
        about: the title of the progress bar.
    """
    optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in rates], fused=True)
    descent = Descent(optimizer)
    best = {"validation_loss": math.inf}
    best_state = {}
    step = 0
    for epoch in range(1, epochs + 1):
        examples = order()
        starts = range(0, len(examples), batch_size)
        steps = epochs * len(starts)
        module.train()
        # An epoch of a head alone is over before its bar would show.
        for start in tqdm(starts, f"{about}, epoch {epoch} of {epochs}", disable=None, delay=1):
            step += 1
            rising = step / (WARMUP * steps)
            falling = (steps + 1 - step) / ((1 - WARMUP) * steps)
            descent.set_rates(rate * min(1, rising, falling) for rate in rates.values())
            descent.step(loss(examples[start : start + batch_size]), f"in epoch {epoch}")
        module.eval()
        mean = _mean_loss(loss, validation, batch_size)
        if not math.isfinite(mean):
            raise ValueError(f"training diverged in epoch {epoch}; lower the learning rate")
        if mean < best["validation_loss"]:
            best = {"epoch": epoch, "validation_loss": mean}
            best_state = copy.deepcopy(module.state_dict())
    module.load_state_dict(best_state)
    return best


@torch.no_grad()
def _mean_loss(loss: Loss, examples: np.ndarray, batch_size: int) -> float:
    batches = np.array_split(examples, math.ceil(len(examples) / batch_size))
    return sum(float(loss(batch)) * len(batch) for batch in batches) / len(examples)

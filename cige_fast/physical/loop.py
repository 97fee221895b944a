"""The one training loop of the physical scorers."""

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
WARMUP = 0.1


def fit(
    module: nn.Module,
    rates: Mapping[nn.Module, float],
    loss: Loss,
    epoch: Callable[[], np.ndarray],
    validation: np.ndarray,
    epochs: int,
    batch_size: int,
    about: str,
) -> dict[str, float]:
    """Leaves the module as it was after the epoch with the lowest validation loss.

    `rates` has the peak learning rate of each part that is trained. `epoch` draws the order of
    an epoch's examples.
    """
    optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in rates], fused=True)
    descent = Descent(optimizer)
    best, kept, step = {"validation_loss": math.inf}, {}, 0
    for number in range(1, epochs + 1):
        order = epoch()
        starts = range(0, len(order), batch_size)
        module.train()
        # An epoch of a head alone is over before its bar would show.
        for start in tqdm(starts, f"{about}, epoch {number} of {epochs}", disable=None, delay=1):
            steps, step = epochs * len(starts), step + 1
            rising, falling = step / (WARMUP * steps), (steps + 1 - step) / ((1 - WARMUP) * steps)
            descent.set_rates(rate * min(1, rising, falling) for rate in rates.values())
            descent.step(loss(order[start : start + batch_size]), f"in epoch {number}")
        module.eval()
        with torch.no_grad():
            parts = np.array_split(validation, -(-len(validation) // batch_size))
            mean = sum(float(loss(part)) * len(part) for part in parts) / len(validation)
        if not math.isfinite(mean):
            raise ValueError(f"training diverged in epoch {number}; lower the learning rate")
        if mean < best["validation_loss"]:
            best, kept = (
                {"epoch": number, "validation_loss": mean},
                copy.deepcopy(module.state_dict()),
            )
    module.load_state_dict(kept)
    return best

"""exp of the mean KL divergence of each image's classes from those of the set."""

import numpy as np
import torch

from cige_fast.base.checks import Array
from cige_fast.base.scalars import as_integer
from cige_fast.metrics.features import as_features

SPLITS = 10
SEED = 2020  # with torch-fidelity's seed the splits are the same as its


def inception_score(logits: Array, splits: int = SPLITS, seed: int = SEED) -> tuple[float, float]:
    """The mean and deviation over `splits` shuffled parts of [N, classes] logits.

    A part of n images scores at most n, so each needs at least 2.
    """
    splits = as_integer(splits, "splits", 1, 10**6)
    logits = as_features(logits, "logits", 2 * splits).cpu()
    order = np.random.RandomState(seed).permutation(len(logits))
    scores = []
    for part in range(splits):
        chosen = order[part * len(order) // splits : (part + 1) * len(order) // splits]
        classes = logits[chosen].double().softmax(1)
        entropy_of_set = torch.special.entr(classes.mean(0)).sum()
        entropy_of_image = torch.special.entr(classes).sum(1).mean()
        scores.append(float((entropy_of_set - entropy_of_image).exp()))
    return float(np.mean(scores)), float(np.std(scores))

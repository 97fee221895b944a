"""The linear head of a frozen encoder, with its penalty chosen by cross-validation."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from cige_fast.base.extras import require

# The weights' L2 penalties that are tried, for each feature, from the strongest down.
PENALTIES = 1e2, 1e1, 1.0, 1e-1, 1e-2, 1e-3, 1e-4
MOST_ITERATIONS = 1000


class Layer(NamedTuple):
    """A linear map from features to one logit for each class."""

    weight: np.ndarray  # [classes, features]
    bias: np.ndarray  # [classes]


class CrossValidation(NamedTuple):
    """What `cross_validate` finds."""

    penalty: float  # the best one, by all the folds
    loss: float  # its mean cross-entropy on them
    # Each image's score from 0 to 100, by a head whose weights and penalty never saw its fold.
    scores: np.ndarray


def fit(features: np.ndarray, targets: np.ndarray, penalty: float) -> Layer:
    """Logistic regression on [views, images, features]. A target of -1 leaves its image out."""
    given = targets >= 0
    [layer] = _path(features[:, given], targets[given], [penalty])
    return layer


def cross_validate(
    features: np.ndarray, labels: np.ndarray, folds: Sequence[np.ndarray]
) -> CrossValidation:
    """Chooses the penalty, and judges that way of choosing on folds that it has not seen.

    `features` is [views, images, features]; only the first view of an image is scored.
    """
    numbers = range(len(folds))
    # By the one or two folds that a head was fitted without: its log-odds, [penalties, images].
    odds: dict[frozenset[int], np.ndarray] = {}
    omissions = [frozenset(pair) for pair in itertools.combinations_with_replacement(numbers, 2)]
    for omitted in tqdm(omissions, "cross-validating", unit="fit", disable=None, delay=1):
        kept = np.concatenate([folds[number] for number in numbers if number not in omitted])
        layers = _path(features[:, kept], labels[kept], PENALTIES)
        odds[omitted] = np.stack([features[0] @ one.weight[1] + one.bias[1] for one in layers])

    def losses(*unseen: int) -> np.ndarray:
        """Each penalty's cross-entropy over the other folds, each of them left out in turn."""
        total = np.zeros(len(PENALTIES))
        for number in numbers:
            if number not in unseen:
                fold = folds[number]
                margins = odds[frozenset({number, *unseen})][:, fold] * (2 * labels[fold] - 1)
                total += np.logaddexp(0, -margins).sum(1)
        return total

    held_out = np.empty(len(labels))
    for number, fold in enumerate(folds):
        held_out[fold] = odds[frozenset({number})][losses(number).argmin(), fold]
    overall = losses()
    return CrossValidation(
        penalty=PENALTIES[overall.argmin()],
        loss=float(overall.min() / len(labels)),
        scores=100 * require("scipy.special", "physical").expit(held_out),
    )


def _path(features: np.ndarray, targets: np.ndarray, penalties: Sequence[float]) -> Iterator[Layer]:
    """The fit at each penalty. Each starts from the one before."""
    views, _, width = features.shape
    model = require("sklearn.linear_model", "physical").LogisticRegression(
        max_iter=MOST_ITERATIONS, warm_start=True
    )
    for penalty in penalties:
        model.set_params(C=1 / (penalty * width * views))  # an image's views count as one
        model.fit(features.reshape(-1, width), np.tile(targets, views))
        if len(model.classes_) > 2:
            yield Layer(model.coef_, model.intercept_)
        else:  # scikit-learn gives only the second class's logit; the first's is 0
            weight = np.concatenate([np.zeros_like(model.coef_), model.coef_])
            yield Layer(weight, np.append(0, model.intercept_))

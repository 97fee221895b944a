"""The linear map from the student's predictions to the space in which tokens are chosen."""

from typing import NamedTuple

from torch import Tensor


class Projection(NamedTuple):
    """A cell's latent is `(features - mean) @ matrix`, with the levels' features side by side."""

    mean: Tensor
    matrix: Tensor

"""Checks on the [N, D] features that the metrics of distributions take."""

from typing import Any

from torch import Tensor

from cige_fast.base.checks import as_tensor


def check_count(count: int, name: str, least: int = 2) -> None:
    if count < least:
        raise ValueError(
            f"{name} has {count} image{'s' * (count != 1)}, and this metric needs at least {least}"
        )


def as_features(value: Any, name: str, least: int = 2) -> Tensor:
    features = as_tensor(value, name)
    if features.dim() != 2 or not features.shape[1] or features.is_complex():
        raise ValueError(f"{name} must be real, of shape [N, D], not {list(features.shape)}")
    check_count(len(features), name, least)
    if not all(end.isfinite() for end in features.aminmax()):
        raise ValueError(f"{name} holds NaN or infinity")
    return features


def check_widths(ours: int, theirs: int) -> None:
    if ours != theirs:
        raise ValueError(f"the two sets have features of different lengths: {ours} and {theirs}")

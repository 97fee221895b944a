"""Checks on the [N, D] features that the metrics of distributions take."""

from torch import Tensor

from cige_fast.base.checks import Array, as_tensor


def check_count(count: int, name: str, least: int = 2) -> None:
    """Fails unless the set of images called `name` has enough of them for a metric."""
    if count < least:
        images = "image" if count == 1 else "images"
        raise ValueError(f"{name} has {count} {images}, and this metric needs at least {least}")


def as_features(value: Array, name: str, least: int = 2) -> Tensor:
    """Finite [N, D] features of at least `least` images, as a tensor."""
    features = as_tensor(value, name)
    if features.dim() != 2 or not features.shape[1] or features.is_complex():
        raise ValueError(f"{name} must be real, of shape [N, D], not {list(features.shape)}")
    check_count(len(features), name, least)
    if not all(end.isfinite() for end in features.aminmax()):
        raise ValueError(f"{name} holds NaN or infinity")
    return features


def check_widths(ours: int, theirs: int) -> None:
    """Fails unless two sets have features of one length."""
    if ours != theirs:
        raise ValueError(f"the two sets have features of different lengths: {ours} and {theirs}")

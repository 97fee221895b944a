"""Checks of numbers and choices. They need neither PyTorch nor NumPy."""

import numbers
from typing import Any


def as_integer(value: Any, name: str, low: int, high: int) -> int:
    """An integer from `low` to `high`. `name` is what an error calls it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return int(value)


def as_number(value: Any, name: str, low: float, high: float) -> float:
    """A real number from `low` to `high`, which excludes NaN."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, not {value}")
    return float(value)


def check_choice(value: Any, name: str, choices: tuple[str, ...]) -> None:
    """Fails unless the value is one of the choices."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")

"""Checks of arguments: tensors, numbers and choices."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Tensor | np.ndarray
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def as_tensor(value: Any, name: str) -> Tensor:
    """A tensor or array as a tensor outside autograd."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_meta or value.is_nested:
            raise TypeError(f"{name} must be a dense tensor that holds data")
        return value.detach()
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{name} must be a tensor or a NumPy array, not {type(value).__name__}")
    if value.dtype.kind not in "biuf" or value.itemsize > 8:
        raise TypeError(f"{name} must hold plain numbers, not {value.dtype}")
    plain = value.dtype.isnative and value.flags.writeable and value.flags.aligned
    if not plain or min(value.strides, default=0) < 0:
        value = value.astype(value.dtype.newbyteorder("="))
    return torch.from_numpy(value)


def as_floats(value: Any, name: str) -> Tensor:
    tensor = as_tensor(value, name)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {tensor.dtype}")
    return tensor


def as_integer(value: Any, name: str, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return int(value)


def as_number(value: Any, name: str, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, not {value}")
    return float(value)


def check_choice(value: Any, name: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")

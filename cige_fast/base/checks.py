"""Checks of arguments: tensors, numbers and choices."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cige_fast.base.scalars import as_integer as as_integer
from cige_fast.base.scalars import as_number as as_number
from cige_fast.base.scalars import check_choice as check_choice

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

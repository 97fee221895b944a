"""Checks of arguments: tensors and devices."""

import os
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
    """A tensor or array of floating-point values as a tensor outside autograd."""
    tensor = as_tensor(value, name)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {tensor.dtype}")
    return tensor


def as_device(device: torch.device | str) -> torch.device:
    """A `device` argument, with a bare "cuda" fixed to this process's own GPU where that is known.

    PyTorch's current GPU belongs to a thread, so in a trainer's worker thread it would be GPU 0.
    """
    try:
        parsed = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device {device!r} is not one that PyTorch knows: {error}") from error
    if parsed.type != "cuda" or parsed.index is not None:
        return parsed
    # Asking for the current GPU would start CUDA, which a process cannot do before it forks.
    if torch.cuda.is_initialized() and torch.cuda.current_device():
        return torch.device("cuda", torch.cuda.current_device())
    if "LOCAL_RANK" in os.environ and torch.cuda.device_count():
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return parsed

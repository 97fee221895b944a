"""Argument checks that several ops share."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

ID_LIMIT = 2**31
MAX_N = 4
MAX_TOKENS = 1024 * 1024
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


def as_tokens(value: Any, name: str, n: int, dims: tuple[int, ...] = (3,)) -> Tensor:
    """Token grids as int64. Their values are left to `check_ids`, which waits for the device."""
    tokens = as_tensor(value, name)
    if tokens.is_floating_point() or tokens.is_complex() or tokens.dtype == torch.bool:
        raise TypeError(f"{name} must hold integer token ids, not {tokens.dtype}")
    if tokens.dim() not in dims:
        shapes = " or ".join({3: "[B, H, W]", 4: "[B, m, H, W]"}[count] for count in dims)
        raise ValueError(f"{name} must have shape {shapes}, not {list(tokens.shape)}")
    height, width = tokens.shape[-2:]
    if min(height, width) < n:
        raise ValueError(f"{name} has a {height}x{width} grid, smaller than a block (n = {n})")
    if height * width > MAX_TOKENS:
        raise ValueError(f"{name} has a {height}x{width} grid; the limit is {MAX_TOKENS:,} tokens")
    return tokens.long()


def check_ids(tokens: Tensor, name: str, limit: int) -> None:
    if tokens.numel():
        # NumPy on a CPU, as PyTorch's threads would go on spinning against ours.
        values = tokens.numpy() if tokens.is_cpu else tokens
        for extreme in int(values.min()), int(values.max()):
            if not 0 <= extreme < limit:
                raise ValueError(f"{name} holds the token id {extreme}, out of range [0, {limit})")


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

"""What every launcher shares."""

from typing import Any

import torch
import triton
from torch import Tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)


def launch(kernel: Any, programs: int, first: Tensor, *args: Any, **constants: Any) -> None:
    """Runs `kernel(first, *args)` on the current stream of `first`'s device."""
    with torch.cuda.device(first.get_device()):
        kernel[(programs,)](first, *args, **constants)


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous and 16-byte aligned, so that every call takes the same compiled kernel."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def shared_memory(device: torch.device) -> int:
    """The bytes of shared memory that one program may have."""
    if device.type != "cuda":
        return 0
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin

"""What every launcher shares."""

import threading
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)


class _Compiled(NamedTuple):
    kernel: Any
    constants: list[Any]  # in the order of the kernel's arguments


_compiled: dict[tuple[Any, ...], _Compiled] = {}
# Triton marks a kernel as loaded before it is, so a second thread must not meet it half-way.
_first_launch = threading.Lock()


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Runs a kernel on the current stream of its first argument's device.

    Triton's own search for the compiled kernel takes longer than most of ours run, so it is done
    once. That is sound because pointers are `aligned` and no kernel specialises on an integer.
    """
    if INTERPRETED:
        return kernel[(programs,)](*args, **constants)
    device = args[0].get_device()
    types = [arg.dtype for arg in args if isinstance(arg, Tensor)]
    key = kernel.fn, device, *types, *constants.values()
    with torch.cuda.device(device):
        if known := _compiled.get(key):
            known.kernel[programs, 1, 1](*args, *known.constants)
            return
        with _first_launch:
            compiled = kernel[(programs,)](*args, **constants, enable_fp_fusion=True)
            ordered = [constants[name] for name in kernel.arg_names[len(args) :]]
            _compiled[key] = _Compiled(compiled, ordered)


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous and 16-byte aligned, so that every call takes the same compiled kernel."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def ceil_div(total: int, size: int) -> int:
    """How many parts of that size cover `total`."""
    return -(-total // size)


def power_of_two(least: int) -> int:
    """The smallest power of two that is `least` or more."""
    return 1 << (least - 1).bit_length()


def shared_memory(device: torch.device) -> int:
    """The bytes of shared memory that one program may have."""
    if device.type != "cuda":
        return 0
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin

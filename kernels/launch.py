"""What every launcher shares."""

from typing import Any

import torch
import triton
from torch import Tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)
_compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}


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
            known[0][programs, 1, 1](*args, *known[1])
        else:
            rest = [constants[name] for name in kernel.arg_names[len(args) :]]
            _compiled[key] = kernel[(programs,)](*args, **constants, enable_fp_fusion=True), rest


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
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin

"""The choice of back end, and the state that an op prepares for it."""

import functools
import importlib
import importlib.util
import os
import uuid
import warnings
import weakref
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any, Self, TypeVar, get_args

import numpy as np
import torch
from torch import Tensor

from cige_fast.base.choices import Backend
from cige_fast.base.scalars import check_choice

T = TypeVar("T")


class BackendError(ValueError):
    """A back end was asked for by name and cannot run."""


def check_backend(backend: str) -> None:
    """Refuses a name that is not a back end's."""
    check_choice(backend, "backend", get_args(Backend))


@functools.cache
def cpp() -> ModuleType:
    """The C++ extension."""
    try:
        return importlib.import_module("cige_fast._C")
    except ImportError as error:
        raise BackendError(
            f"backend 'cpp' is not built ({error}); install the package with `pip install .`"
        ) from error


@functools.cache
def kernels(op: str) -> ModuleType:
    """An op's Triton kernels."""
    try:
        return importlib.import_module(f"cige_fast.kernels.{op}")
    except ImportError as error:
        raise BackendError(f"backend 'triton' needs Triton 3.6 or newer ({error})") from error


@functools.cache
def choose(backend: str, device: torch.device) -> str:
    """The back end that serves tensors on `device`."""
    check_backend(backend)
    # The lookup's error bound is that of NVIDIA's tensor cores from Ampere on.
    capable = (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )
    if backend == "auto":
        if capable and importlib.util.find_spec("triton"):
            return "triton"
        try:
            cpp()
        except BackendError as error:
            warnings.warn(f"using the slow reference back end: {error}", stacklevel=2)
            return "reference"
        return "cpp"
    if backend == "cpp":
        cpp()
    if backend == "triton" and not (kernels("launch").INTERPRETED or capable):
        raise BackendError(
            "backend 'triton' needs tensors on an NVIDIA GPU of compute capability 8.0 or more, "
            f"or TRITON_INTERPRET=1 set before Python starts; these are on {device}"
        )
    return backend


def in_float64(tensor: Tensor) -> Tensor:
    """For the references: on the tensor's GPU, or on the CPU for devices without float64."""
    return (tensor if tensor.is_cuda else tensor.cpu()).double()


def buffer(tensor: Tensor) -> np.ndarray:
    """For C++: a contiguous array, which shares the tensor's memory if it can."""
    return tensor.contiguous().numpy(force=True)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies to a GPU without waiting for it, unless the caller could reuse the memory too soon."""
    if tensor.device == device:
        return tensor
    staged = device.type == "cuda" and tensor.is_cpu and not torch.compiler.is_compiling()
    return tensor.to(device, non_blocking=staged and not tensor.is_pinned())


def can_wait_on(device: torch.device) -> bool:
    """Whether the host may wait for a device now: not while a graph is compiled or captured."""
    if torch.compiler.is_compiling():
        return False
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def can_wait(tensor: Tensor) -> bool:
    """Whether the host may read that tensor now."""
    return can_wait_on(tensor.device)


def has_negative(ids: Tensor) -> bool:
    """Whether any id is negative; False where the host may not wait."""
    if not can_wait(ids) or not ids.numel():
        return False
    # NumPy on a CPU, as PyTorch's threads would go on spinning against ours.
    values = ids.numpy() if ids.is_cpu else ids
    return int(values.min()) < 0


def register(name: str, op: Callable[..., T], fake: Callable[..., T]) -> Callable[..., T]:
    """Makes `op` one node of `torch.compile` graphs. Eager calls skip the dispatcher's cost."""
    node = torch.library.custom_op(f"cige_fast::{name}", op, mutates_args=())
    node.register_fake(fake)

    def call(*args: Any) -> T:
        return node(*args) if torch.compiler.is_compiling() else op(*args)

    return call


@functools.cache
def survive_forks() -> None:
    """Once PyTorch has used its threads, a forked child hangs on its first parallel op.

    Preparing a codebook uses them, so from then on children get one thread, as DataLoader's do.
    """
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class Prepared:
    """An op's fixed operand, with its layouts for each back end and device.

    Registered ops take only tensors and scalars, so they find the operand by its `handle`.
    """

    _live: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.handle = uuid.uuid4().hex
        self._layouts: dict[Hashable, Any] = {}
        Prepared._live[self.handle] = self

    @classmethod
    def find(cls, handle: str) -> Self:
        """The live operand with that handle."""
        return Prepared._live[handle]

    def layout(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave when `key` was first asked for. Layouts are never pickled."""
        if key not in self._layouts:
            # The first layout stays, as another thread may have kernels in flight that read it.
            self._layouts.setdefault(key, make())
        return self._layouts[key]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_layouts"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Prepared.__init__(self)

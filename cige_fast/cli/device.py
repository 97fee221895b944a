"""The device that `--device` names."""

import os

import torch


def resolve_device(name: str | None) -> torch.device:
    """By default a GPU if there is one. Under torchrun, a bare "cuda" is this process's own."""
    has_gpu = torch.cuda.is_available()
    if name is None:
        name = "cuda" if has_gpu else "cpu"
    if name == "cuda" and has_gpu:
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        name = f"cuda:{local_rank % torch.cuda.device_count()}"
    try:
        device = torch.empty(0, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"--device: cannot use {name!r}: {error}") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device

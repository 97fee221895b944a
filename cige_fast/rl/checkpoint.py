"""A run's folder, and the one file in it from which the run resumes."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import nn

from cige_fast.base import storage

FILE, KIND, FORMAT_VERSION = "checkpoint.safetensors", "checkpoint", 1
LOGS = "logs"
# An unfinished run may go on with other values of these.
ADJUSTABLE = "steps", "learning_rate"


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps other runs out of a folder that is new, or that holds a run."""
    folder.mkdir(parents=True, exist_ok=True)
    visible = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")}
    if FILE not in visible and visible - {LOGS}:
        raise FileExistsError(f"{folder} is not empty and holds no run; choose another name")
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise OSError(f"another run is writing to {folder}") from None
    with lock:
        storage.remove_temporaries(folder)
        yield


class Checkpoint:
    """The weights, the optimiser and the step of a run with these `settings`."""

    def __init__(
        self,
        folder: Path,
        settings: Mapping[str, Any],
        modules: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
    ) -> None:
        self.path, self.settings = folder / FILE, json.loads(json.dumps(settings))
        self.modules, self.optimizer, self.scaler = modules, optimizer, scaler

    def save(self, step: int) -> None:
        tensors = self.modules.state_dict()
        for number, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{number}.{name}": part for name, part in state.items()}
        about = {"step": step, "run": self.settings, "scaler": self.scaler.state_dict()}
        on_cpu = {name: part.cpu() for name, part in tensors.items()}
        storage.save(self.path, KIND, FORMAT_VERSION, on_cpu, about)

    def restore(self) -> int:
        """The number of steps that have been taken."""
        if not self.path.exists():
            return 0
        tensors, about, _ = storage.load(self.path, KIND, FORMAT_VERSION)
        step, steps = about["step"], self.settings["steps"]
        for name, was in about["run"].items():
            if self.settings.get(name) != was and not (name in ADJUSTABLE and step < steps):
                raise ValueError(
                    f"{self.path.parent} holds {step} steps of a run whose {name} is {was}, not "
                    f"{self.settings.get(name)}; repeat its settings, or choose another folder"
                )
        optimizer, parameters = (
            self.optimizer.state_dict(),
            self.optimizer.param_groups[0]["params"],
        )
        for key in [key for key in tensors if key.startswith("optimizer.")]:
            (_, number, name), part = key.split("."), tensors.pop(key)
            # The fused optimiser needs each moment laid out like its parameter.
            like = parameters[int(number)] if part.dim() else part
            optimizer["state"].setdefault(int(number), {})[name] = torch.empty_like(like).copy_(
                part
            )
        self.modules.load_state_dict(tensors)
        self.optimizer.load_state_dict(optimizer)
        self.scaler.load_state_dict(about["scaler"])
        return step

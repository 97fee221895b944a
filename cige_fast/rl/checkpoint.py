"""A run's folder, and the one file in it from which the run resumes."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from cige_fast.base import storage
from cige_fast.report import outputs
from cige_fast.tokenizers.loading import shipped_name
from cige_fast.training.descent import Descent

FILE = "checkpoint.safetensors"
KIND = "checkpoint"
FORMAT_VERSION = 1
LOGS = "logs"
# An unfinished run may go on with other values of these settings.
ADJUSTABLE = "steps", "learning_rate"
# What to do about a setting that differs, where that is not to pass its value to its option.
REMEDIES = {
    "stage": "repeat the command that it began with",
    "initial model": "pass the model, or the --network and --seed, that it began with",
    "teacher": "pass the --teacher that it began with",
    "tokenizer": "pass the --tokenizer that it began with",
    "index": "pass the --index that it began with",
    "resize": "pass the --size that it began with",
    "list of images": "pass the photos that it began with",
}


def claimed(folder: Path) -> contextlib.AbstractContextManager[object]:
    """Keeps other runs out of a folder that is new, or that holds a run."""
    return outputs.claim_folder(folder, "a training run", _holds_run)


def _holds_run(folder: Path) -> bool:
    visible = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")}
    # A run that was stopped before its first checkpoint has left only its log.
    return FILE in visible or visible == {LOGS}


@dataclass(frozen=True)
class Checkpoint:
    """The state of a run after `step` steps."""

    folder: Path
    step: int
    settings: Mapping[str, Any]  # whatever decides what the run learns
    # How many of the photos the run has read, and their digest. Release 0.2.0 kept neither.
    photo_count: int
    photo_digest: str | None
    tensors: Mapping[str, Tensor]  # the weights, and under "optimizer." the optimiser's state
    scaler: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """The checkpoint in a folder, if there is one."""
        if not (folder / FILE).exists():
            return None
        stored = storage.load(folder / FILE, KIND, FORMAT_VERSION, mapped=True)
        about = stored.settings
        return cls(
            folder=folder,
            step=about["step"],
            settings=about["run"],
            photo_count=about.get("photo_count", 0),
            photo_digest=about.get("photo_digest"),
            tensors=stored.tensors,
            scaler=about["scaler"],
        )

    def write(self) -> None:
        """Replaces the folder's checkpoint atomically."""
        about = {
            "step": self.step,
            "run": self.settings,
            "photo_count": self.photo_count,
            "photo_digest": self.photo_digest,
            "scaler": self.scaler,
        }
        storage.save(self.folder / FILE, KIND, FORMAT_VERSION, self.tensors, about)

    def check_settings(self, settings: Mapping[str, Any], remedies: Mapping[str, str]) -> None:
        """Refuses settings that are not the run's own. `remedies` add to `REMEDIES`."""
        began = {"optimizer": "adam", **_itemised(self.settings)}  # release 0.2.0 had no other
        is_unfinished = self.step < settings["steps"]
        for name, value in _itemised(settings).items():
            was = began.get(name, value)
            if was == value or (name in ADJUSTABLE and is_unfinished):
                continue
            remedy = remedies.get(name) or _remedy(name, was)
            if name == "tokenizer":
                was = shipped_name(was) or was
                value = shipped_name(value) or value
            raise ValueError(
                f"{self.folder} holds {self.step} steps of a run whose {name} is {was}, "
                f"not {value}; {remedy}, or choose another folder"
            )

    def restore(self, modules: nn.Module, descent: Descent) -> None:
        """Puts the weights and the optimiser's state back."""
        weights = {}
        optimizer = descent.optimizer.state_dict()
        for key, part in self.tensors.items():
            if not key.startswith("optimizer."):
                weights[key] = part
                continue
            _, number, name = key.split(".")
            # The fused optimiser needs each moment laid out like its parameter.
            like = descent.weights[int(number)] if part.dim() else part
            state = optimizer["state"].setdefault(int(number), {})
            state[name] = torch.empty_like(like).copy_(part)
        modules.load_state_dict(weights)
        descent.optimizer.load_state_dict(optimizer)
        descent.scaler.load_state_dict(self.scaler)


def state_tensors(modules: nn.Module, descent: Descent) -> dict[str, Tensor]:
    """The weights and the optimiser's state, as `Checkpoint.tensors` holds them."""
    tensors = modules.state_dict()
    for number, state in descent.optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer.{number}.{name}": part for name, part in state.items()}
    return {name: part.cpu() for name, part in tensors.items()}


def shipped_tokenizer(folder: Path) -> str | None:
    """The name of the shipped tokenizer that the run in a folder is rewarded by, if any is."""
    saved = Checkpoint.read(folder)
    if saved is None or "reward" not in saved.settings:
        return None
    return shipped_name(_itemised(saved.settings)["tokenizer"])


def _itemised(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with each field of the reward's signature as one of its own."""
    items = dict(settings)
    if "reward" in items:
        for field in items.pop("reward").split("|"):
            name, _, value = field.partition(":")
            items[name] = value
    return items


def _remedy(name: str, was: Any) -> str:
    option = "--" + name.replace("_", "-")
    if was is None:
        return f"leave out {option}"
    if name == "tokenizer" and shipped_name(was):
        return f"pass {option} {shipped_name(was)}"
    return REMEDIES.get(name, f"pass {option} {was}")

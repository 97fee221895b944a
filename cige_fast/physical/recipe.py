"""The settings of a scorer's training."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from cige_fast.base.settings import Settings, setting

# By method: the model, the epochs and the learning rate of its encoder.
DEFAULTS = {
    "parts": ("google/vit-base-patch16-224", 4, 2e-5),
    "clip": ("openai/clip-vit-base-patch32", 10, 5e-6),
    "image": ("facebook/dinov2-small", 0, 1e-5),
}


@dataclass(frozen=True)
class Recipe(Settings):
    method: Literal["parts", "clip", "image"] = setting("image", "see docs/physical.md")
    model: str | None = setting(None, "a transformers name or folder; default: the method's")
    segmenter: str | None = setting(
        None, "for parts: a human parser; without, images are part maps"
    )
    part_labels: str | None = setting(None, "a JSON file that maps its labels to the parts")
    epochs: int | None = setting(
        None, "of the encoder; 0 freezes it; default: the method's", 0, 10**4
    )
    learning_rate: float | None = setting(None, "of the encoder; default: the method's", 1e-12)
    batch_size: int = setting(16, "images a step", 2, 2**16)
    size: int = setting(224, "of the views that the encoder sees", 16, 2048)
    mixed_precision: Literal["no", "bf16"] = setting("no", "while the encoder is trained")
    seed: int = setting(0, "of the split and the training")

    def completed(self) -> "Recipe":
        if self.segmenter and self.method != "parts":
            raise ValueError("only the method parts takes a segmenter")
        if self.part_labels and not self.segmenter:
            raise ValueError("part_labels is for a segmenter, and none is given")
        usual = zip(("model", "epochs", "learning_rate"), DEFAULTS[self.method], strict=True)
        changes: dict[str, Any] = {
            name: value for name, value in usual if getattr(self, name) is None
        }
        return dataclasses.replace(self, **changes)

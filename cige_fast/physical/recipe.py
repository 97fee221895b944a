"""The settings of a scorer's training."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from cige_fast.base.settings import Settings, setting

Method = Literal["parts", "clip", "image"]
# By method, the values of the settings that are left as None.
DEFAULTS: dict[Method, dict[str, Any]] = {
    "parts": {"model": "google/vit-base-patch16-224", "epochs": 4, "learning_rate": 2e-5},
    "clip": {"model": "openai/clip-vit-base-patch32", "epochs": 10, "learning_rate": 5e-6},
    "image": {"model": "google/siglip-base-patch16-224", "epochs": 0, "learning_rate": 1e-5},
}


def _by_method(name: str) -> str:
    return "default: " + ", ".join(f"{own[name]} for {method}" for method, own in DEFAULTS.items())


@dataclass(frozen=True)
class Recipe(Settings):
    """How a scorer is trained. Each setting is an option of `cige physical train`."""

    method: Method = setting(
        "image",
        "what the classifier sees: a map of body parts, the image by a CLIP model that is tuned "
        "on captions, or the plain image",
    )
    model: str | None = setting(
        None, f"the encoder, as a transformers name or folder; {_by_method('model')}"
    )
    segmenter: str | None = setting(
        None,
        "a transformers model that finds body parts, for the method parts; without one, the "
        "images must be part maps",
    )
    part_labels: str | None = setting(
        None, "a JSON file that maps the segmenter's labels to the body parts"
    )
    epochs: int | None = setting(
        None,
        "the epochs for which the encoder is trained; 0 freezes it, and cross-validates the "
        f"head; {_by_method('epochs')}",
        high=10**4,
    )
    learning_rate: float | None = setting(
        None, f"the encoder's peak learning rate; {_by_method('learning_rate')}", low=1e-12
    )
    batch_size: int = setting(16, "the images in each step of the encoder's training", 2, 2**16)
    size: int = setting(224, "the side in pixels of the images that the encoder sees", 16, 2048)
    mixed_precision: Literal["no", "bf16"] = setting(
        "no", "the lower precision, if any, in which the encoder is trained"
    )
    seed: int = setting(0, "the seed of the split and of the training")

    def completed(self) -> "Recipe":
        """The recipe with its method's defaults filled in. Settings that clash are an error."""
        if self.segmenter and self.method != "parts":
            raise ValueError("only the method parts takes a segmenter")
        if self.part_labels and not self.segmenter:
            raise ValueError("part_labels is for a segmenter, and none is given")
        usual = DEFAULTS[self.method]
        unset = {name: value for name, value in usual.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset)

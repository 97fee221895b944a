"""What an evaluation is given, and the sources and captions that follow from it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from cige_fast.base.choices import CLIP, DETECTOR, DETECTOR_THRESHOLD, INCEPTION
from cige_fast.data.sources import Source, manifest, read_source
from cige_fast.metrics.captions import Prompt, own_prompts, read_prompts
from cige_fast.reward import Reward


class ImageScorer(Protocol):
    """Scores images with no reference, as `cige_fast.physical.Scorer` does."""

    @property
    def signature(self) -> str:
        """Everything that its scores depend on."""

    def __call__(self, images: list[np.ndarray], /) -> Tensor:
        """A score from 0 to 100 for each uint8 [H, W, 3] image."""


@dataclass(frozen=True)
class Inputs:
    """The arguments of `cige eval`. A model is loaded only if a metric needs it."""

    generated: str
    reference: str | None = None
    captions: Path | None = None
    key: str | None = None
    image_field: str | None = None
    skip_unreadable: bool = False
    backbone: str = INCEPTION
    backbone_size: int | None = None
    clip: str = CLIP
    detector: str = DETECTOR
    detector_threshold: float = DETECTOR_THRESHOLD
    reward: Callable[[], Reward] = Reward
    scorer: ImageScorer | None = None
    seed: int = 0
    device: torch.device = torch.device("cpu")

    @functools.cached_property
    def generated_images(self) -> Source:
        """The generated source, listed once for all metrics."""
        return self._source(self.generated)

    @functools.cached_property
    def reference_images(self) -> Source:
        """The reference source, listed once for all metrics."""
        return self._source(self.reference_for("this metric"))

    def _source(self, path: str) -> Source:
        return read_source(
            path, key=self.key, image=self.image_field, missing_ok=self.skip_unreadable
        )

    def reference_for(self, metric: str) -> str:
        """The reference as it was given, or an error that names the metric that needs one."""
        if self.reference is None:
            raise ValueError(f"{metric} needs a reference")
        return self.reference

    @functools.cached_property
    def prompts(self) -> tuple[list[Prompt], list[str]]:
        """Each generated image's prompt, and all the distinct captions that came with them."""
        entries = self.generated_images.entries
        if self.captions:
            return read_prompts(self.captions, entries)
        if Path(self.generated).suffix.lower() in manifest.EXTENSIONS and not self.image_field:
            return read_prompts(Path(self.generated), entries)  # which may hold counts too
        if not any(entry.captions for entry in entries):
            raise ValueError("the metrics of text need captions, or a source that has them")
        return own_prompts(entries)

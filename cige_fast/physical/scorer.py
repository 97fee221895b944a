"""`Scorer`: images in, 100 × P(plausible) out."""

import copy
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from cige_fast.base import storage
from cige_fast.base.checks import as_device
from cige_fast.base.numerics import fixed_numerics
from cige_fast.data.images import Images, ImagesLike, as_range
from cige_fast.models import pretrained
from cige_fast.physical.assessment import ChanceWarning, doubt
from cige_fast.physical.network import Network, load, score_of

CHUNK = 32  # the images that the encoder takes at once
_CPU = torch.device("cpu")


def views_of(network: Network, images: Images, device: torch.device) -> Tensor:
    """What the network's encoder sees of the images: uint8 [B, 3, size, size]."""
    views = []
    for pixels in images.unresized(device):
        unit = pixels.unit("auto")
        if unit.isnan().any():
            images.explain()
        with fixed_numerics(device, "fp32"), torch.no_grad():
            views.append(network.view(unit))
    return torch.cat(views)


class Description(NamedTuple):
    """What a scorer says of a batch of images."""

    scores: Tensor
    attributes: dict[str, list[str]]  # of each that it has learnt, every image's likeliest value


class Scorer:
    """A trained scorer from its folder, as a batched reward or metric.

    It takes images in every form that `Reward` does.

    Args:
        folder: what `cige physical train` wrote.
        value_range: the range of floating-point images. uint8 ones always span 0 to 255.
        device: where to work; by default, where the images are.
        allow_chance: accept a scorer that was not shown to beat chance when it was trained.
            Otherwise loading one gives a `ChanceWarning`, and the trainer adapters refuse it.
    """

    def __init__(
        self,
        folder: storage.PathLike,
        value_range: tuple[float, float] = (0, 1),
        device: torch.device | str | None = None,
        *,
        allow_chance: bool = False,
    ) -> None:
        self.value_range = as_range(value_range)
        self.device = None if device is None else as_device(device)
        stored = load(Path(folder))
        self.trained_on = stored.trained_on
        self.report = stored.report
        self.network = pretrained.for_inference(stored.network, _CPU)
        self.signature = f"physical:{self.network.design.method}|scorer:{stored.digest[:12]}"
        self._copies = {_CPU: self.network}
        self._objection = None
        reason = doubt(self.report["test"])
        if reason and not allow_chance:
            self._objection = f"the scorer {folder} {reason}"
            warnings.warn(self._objection, ChanceWarning, stacklevel=2)

    def __repr__(self) -> str:
        return f"Scorer({self.signature})"

    def check_informative(self) -> None:
        """Refuses to serve as a reward if the scores may be chance, and that was not allowed."""
        if self._objection:
            raise ValueError(
                f"{self._objection}; or, to train on it anyway, load it as "
                "Scorer(folder, allow_chance=True)"
            )

    def __call__(self, images: ImagesLike) -> Tensor:
        """float32 [B] from 0 to 100, on the images' device."""
        return self.describe(images).scores

    def describe(self, images: ImagesLike) -> Description:
        """The scores, and the likeliest value of each attribute that the scorer has learnt."""
        batch = Images(images, "images", self.value_range)
        if not batch.count:
            nothing: dict[str, list[str]] = {name: [] for name in self.network.attributes}
            return Description(torch.empty(0, device=batch.device), nothing)
        device = self.device or batch.device
        if device not in self._copies:
            self._copies[device] = copy.deepcopy(self.network).to(device)
        network = self._copies[device]
        views = views_of(network, batch, device)
        with fixed_numerics(device, "fp32"):
            embeddings = torch.cat([network.embed(some) for some in views.split(CHUNK)])
            label, *others = network.classify(embeddings)
        attributes = {}
        for (name, values), logits in zip(network.attributes.items(), others, strict=True):
            attributes[name] = [values[choice] for choice in logits.argmax(1).tolist()]
        return Description(score_of(label).to(batch.device), attributes)

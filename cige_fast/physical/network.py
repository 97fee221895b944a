"""What every method is: images to square views, an encoder, and a head."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cige_fast.base import storage
from cige_fast.data.images import resize
from cige_fast.models import pretrained
from cige_fast.physical.parts import ReadyMaps, Segmenter, paint

FILE, KIND, FORMAT_VERSION = "scorer.safetensors", "scorer", 1
ENCODER, SEGMENTER = "encoder", "segmenter"  # subfolders
HIDDEN, DROPOUT = 256, 0.2
GREY = 0.5  # pads a picture


class Network(nn.Module):
    """Its first two logits are for the labels 0 and 1; then come each attribute's values."""

    def __init__(
        self,
        method: str,
        source: storage.PathLike,
        normalisation: Sequence[Sequence[float]],
        size: int,
        attributes: Mapping[str, Sequence[str]],
        parser: ReadyMaps | Segmenter | None,
    ) -> None:
        super().__init__()
        self.method, self.normalisation, self.size = method, normalisation, size
        self.attributes, self.parser = dict(sorted(attributes.items())), parser
        # A classifier's checkpoint has no pooler for a ViT, and none is used.
        self.encoder = pretrained.load("AutoModel", source, "physical", unused=("pooler.",))
        if (method == "clip") != hasattr(self.encoder, "get_text_features"):
            wanted = "of images and texts, such as CLIP" if method == "clip" else "of images alone"
            raise ValueError(f"the method {method} needs a model {wanted}, and {source} is not one")
        self.eval()
        with torch.no_grad():
            width = self.embed(torch.zeros(1, 3, size, size, dtype=torch.uint8)).shape[1]
        self.widths = [2, *map(len, self.attributes.values())]
        last = nn.Linear(HIDDEN if method == "clip" else width, sum(self.widths))
        nn.init.zeros_(last.weight)
        hidden = (
            [nn.Linear(width, HIDDEN), nn.ReLU(), nn.Dropout(DROPOUT)] if method == "clip" else []
        )
        self.head = nn.Sequential(*hidden, last)
        # Embeddings differ little beside what they share, so they are standardised.
        self.head.register_buffer("centre", torch.zeros(width))
        self.head.register_buffer("spread", torch.ones(width))

    def view(self, unit: Tensor) -> Tensor:
        """[B, 3, H, W] in [0, 1] -> uint8 [B, 3, size, size], padded so that proportions stay."""
        scale = self.size / max(unit.shape[2:])
        height, width = (max(1, round(side * scale)) for side in unit.shape[2:])
        if self.parser:
            parts = self.parser((unit * 255).round().byte())
            pixels = F.interpolate(paint(parts), (height, width), mode="nearest-exact")
        else:
            pixels = (resize(unit, (height, width)) * 255).round().byte()
        left, top = (self.size - width) // 2, (self.size - height) // 2
        margins = left, self.size - width - left, top, self.size - height - top
        return F.pad(pixels, margins, value=0 if self.parser else round(255 * GREY))

    def embed(self, views: Tensor) -> Tensor:
        mean, std = (
            torch.tensor(part, device=views.device).view(3, 1, 1) for part in self.normalisation
        )
        pixels = (views / 255 - mean) / std
        if self.method == "clip":
            options = pretrained.any_size(self.encoder.vision_model)
            return self.encoder.get_image_features(pixel_values=pixels, **options).pooler_output
        states = self.encoder(
            pixel_values=pixels, **pretrained.any_size(self.encoder)
        ).last_hidden_state
        if states.dim() == 4:
            return states.mean((2, 3))
        return torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)

    def classify(self, embeddings: Tensor) -> tuple[Tensor, ...]:
        """The logits of the label, and of each attribute."""
        logits = self.head((embeddings - self.head.centre) / self.head.spread)  # type: ignore[operator]
        return logits.float().split(self.widths, 1)

    def save(self, folder: Path, trained_on: Tensor, report: Mapping[str, Any]) -> None:
        self.encoder.save_pretrained(folder / ENCODER)
        settings = {
            "method": self.method,
            "normalisation": self.normalisation,
            "size": self.size,
            "attributes": self.attributes,
            "parser": self.parser and self.parser.save(folder / SEGMENTER),
            "report": report,
        }
        settings["files"] = _digests(folder)
        tensors = {name: part.cpu() for name, part in self.head.state_dict().items()}
        storage.save(
            folder / FILE, KIND, FORMAT_VERSION, tensors | {"trained_on": trained_on}, settings
        )

    @classmethod
    def load(cls, folder: Path) -> tuple[Self, Tensor, dict[str, Any], str]:
        """With the digests of the files that it was trained on, its report and its own digest."""
        if not (folder / FILE).is_file():
            raise ValueError(
                f"{folder} holds no trained scorer; make one with `cige physical train`"
            )
        tensors, settings, digest = storage.load(folder / FILE, KIND, FORMAT_VERSION)
        if _digests(folder) != settings["files"]:
            raise ValueError(
                f"the models in {folder} are not those that its scorer was trained with"
            )
        parser, about = None, settings["parser"]
        if about:
            parser = (
                ReadyMaps(about["colours"])
                if "colours" in about
                else Segmenter(folder / SEGMENTER, about["mapping"])
            )
        names = "normalisation", "size", "attributes"
        with torch.random.fork_rng([]):
            network = cls(settings["method"], folder / ENCODER, *map(settings.get, names), parser)  # type: ignore[arg-type, call-arg]
        trained_on = tensors.pop("trained_on")
        network.head.load_state_dict(tensors)
        return network, trained_on, settings["report"], digest


def _digests(folder: Path) -> dict[str, dict[str, str]]:
    models = (folder / name for name in (ENCODER, SEGMENTER))
    return {model.name: storage.folder_digests(model) for model in models if model.is_dir()}

"""What every method is: images to square views, an encoder, and a head."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cige_fast.base import storage
from cige_fast.base.extras import require
from cige_fast.models import pretrained
from cige_fast.models.probe import check_repeatable
from cige_fast.ops.resize import traced_resize
from cige_fast.physical.parts import Parser, load_parser, paint
from cige_fast.physical.recipe import Method
from cige_fast.training.seeding import seeded

FILE = "scorer.safetensors"
KIND = "scorer"
FORMAT_VERSION = 1
ENCODER_FOLDER = "encoder"
SEGMENTER_FOLDER = "segmenter"
HIDDEN = 256
DROPOUT = 0.2
GREY = 128  # pads a picture
# The image halves of models of images and texts. They were trained through their pooled output.
_IMAGE_HALVES = {"siglip": "SiglipVisionModel", "clip": "CLIPVisionModel"}


@dataclass(frozen=True)
class Design:
    """What a network's weights do not say about it. These are part of the scorer's file format."""

    method: Method
    normalisation: Sequence[Sequence[float]]  # the mean and the deviation of the encoder's input
    size: int
    attributes: Mapping[str, Sequence[str]]  # the values of each that the head predicts
    has_hidden_layer: bool
    is_pooled: bool  # whether an embedding is the encoder's own pooled output


def load_encoder(source: storage.PathLike, method: Method) -> Any:
    """A transformers model. Of one of images and texts, only the method clip takes both halves."""
    config = require("transformers", "physical").PreTrainedConfig.get_config_dict(source)[0]
    has_texts = "text_config" in config and "vision_config" in config
    if method == "clip" and not has_texts:
        raise ValueError(
            f"the method clip needs a model of images and texts, and {source} is not one"
        )
    if method == "clip" or not has_texts:
        return pretrained.load("AutoModel", source, "physical")
    if config["model_type"] not in _IMAGE_HALVES:
        raise ValueError(
            f"the method {method} takes SigLIP, CLIP or a model of images alone, "
            f"and {source} is none of these"
        )
    return pretrained.load(_IMAGE_HALVES[config["model_type"]], source, "physical")


def pools(encoder: Any) -> bool:
    """Whether the encoder's own pooled output is its best embedding."""
    return type(encoder).__name__ in _IMAGE_HALVES.values()


class Head(nn.Sequential):
    """Embeddings to logits. Embeddings differ little beside what they share, so it standardises."""

    centre: Tensor
    spread: Tensor

    def __init__(self, width: int, logits: int, has_hidden_layer: bool) -> None:
        last = nn.Linear(HIDDEN if has_hidden_layer else width, logits)
        nn.init.zeros_(last.weight)
        if has_hidden_layer:
            super().__init__(nn.Linear(width, HIDDEN), nn.ReLU(), nn.Dropout(DROPOUT), last)
        else:
            super().__init__(last)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))

    def adapt_to(self, embeddings: Tensor) -> None:
        """Takes the centre and spread of [N, width] embeddings."""
        spread = embeddings.std(0)
        self.centre = embeddings.mean(0)
        self.spread = spread.clamp_min(0.1 * spread.mean() + 1e-12)

    def standardised(self, embeddings: Tensor) -> Tensor:
        """What the first layer sees."""
        return (embeddings - self.centre) / self.spread

    def forward(self, embeddings: Tensor) -> Tensor:
        """[B, width] -> [B, logits]."""
        return super().forward(self.standardised(embeddings))


class Network(nn.Module):
    """Its first two logits are for the labels 0 and 1; then come each attribute's values."""

    def __init__(self, design: Design, encoder: Any, parser: Parser | None) -> None:
        super().__init__()
        self.design = design
        self.attributes = dict(sorted(design.attributes.items()))
        self.parser = parser
        self.encoder = encoder.eval()
        embedding = check_repeatable(
            lambda unit: self.embed((unit * 255).byte()),
            (design.size, design.size),
            f"the model {encoder.name_or_path}",
        )
        self.widths = [2, *map(len, self.attributes.values())]
        self.head = Head(embedding.shape[1], sum(self.widths), design.has_hidden_layer)
        self.eval()

    def view(self, unit: Tensor) -> Tensor:
        """[B, 3, H, W] in [0, 1] -> uint8 [B, 3, size, size], padded so that proportions stay."""
        size = self.design.size
        scale = size / max(unit.shape[2:])
        height, width = (max(1, round(side * scale)) for side in unit.shape[2:])
        if self.parser:
            parts = self.parser((unit * 255).round().byte())
            pixels = F.interpolate(paint(parts), (height, width), mode="nearest-exact")
        else:
            pixels = (traced_resize(unit, height, width) * 255).round().byte()
        left = (size - width) // 2
        top = (size - height) // 2
        margins = left, size - width - left, top, size - height - top
        return F.pad(pixels, margins, value=0 if self.parser else GREY)

    def embed(self, views: Tensor) -> Tensor:
        """uint8 [B, 3, size, size] -> [B, width]."""
        mean, deviation = torch.tensor(self.design.normalisation, device=views.device)
        pixels = (views / 255 - mean.view(3, 1, 1)) / deviation.view(3, 1, 1)
        if self.design.method == "clip":
            options = pretrained.any_size(self.encoder.vision_model)
            return self.encoder.get_image_features(pixel_values=pixels, **options).pooler_output
        output = self.encoder(pixel_values=pixels, **pretrained.any_size(self.encoder))
        if self.design.is_pooled:
            return output.pooler_output
        states = output.last_hidden_state
        if states.dim() == 4:  # a convolutional network's map
            return states.mean((2, 3))
        return torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)  # the class token, the patches

    def classify(self, embeddings: Tensor) -> tuple[Tensor, ...]:
        """The logits of the label, and of each attribute."""
        return self.head(embeddings).float().split(self.widths, 1)


def score_of(label_logits: Tensor) -> Tensor:
    """[B, 2] logits as 100 × P(plausible)."""
    return 100 * label_logits.softmax(1)[:, 1]


class Stored(NamedTuple):
    """What a scorer's folder holds."""

    network: Network
    trained_on: Tensor  # the digests of the files
    report: dict[str, Any]
    digest: str


def save(folder: Path, network: Network, trained_on: Tensor, report: Mapping[str, Any]) -> None:
    """Writes the head, and a copy of each model that it needs."""
    network.encoder.save_pretrained(folder / ENCODER_FOLDER)
    parser = network.parser.save(folder / SEGMENTER_FOLDER) if network.parser else None
    settings = {
        **dataclasses.asdict(network.design),
        "parser": parser,
        "report": report,
        "files": _digests(folder),
    }
    tensors = {name: part.cpu() for name, part in network.head.state_dict().items()}
    tensors["trained_on"] = trained_on
    storage.save(folder / FILE, KIND, FORMAT_VERSION, tensors, settings)


def load(folder: Path) -> Stored:
    """Reads what `save` wrote. A folder whose models have changed since is an error."""
    if not (folder / FILE).is_file():
        raise ValueError(f"{folder} holds no trained scorer; make one with `cige physical train`")
    tensors, settings, digest = storage.load(folder / FILE, KIND, FORMAT_VERSION)
    if _digests(folder) != settings["files"]:
        raise ValueError(f"the models in {folder} are not those that its scorer was trained with")
    design = Design(
        method=settings["method"],
        normalisation=settings["normalisation"],
        size=settings["size"],
        attributes=settings["attributes"],
        # Release 0.2.0 stored neither of these.
        has_hidden_layer=settings.get("has_hidden_layer", settings["method"] == "clip"),
        is_pooled=settings.get("is_pooled", False),
    )
    parser = None
    if settings["parser"]:
        parser = load_parser(folder / SEGMENTER_FOLDER, settings["parser"])
    encoder = load_encoder(folder / ENCODER_FOLDER, design.method)
    with seeded(0):  # the head draws first weights, which are then replaced
        network = Network(design, encoder, parser)
    trained_on = tensors.pop("trained_on")
    network.head.load_state_dict(tensors)
    return Stored(network, trained_on, settings["report"], digest)


def _digests(folder: Path) -> dict[str, dict[str, str]]:
    models = (folder / name for name in (ENCODER_FOLDER, SEGMENTER_FOLDER))
    return {model.name: storage.folder_digests(model) for model in models if model.is_dir()}

"""Maps of body parts: from a human-parsing model, or from files that hold them already."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from cige_fast.base import storage
from cige_fast.base.extras import require
from cige_fast.data.batches import in_runs, one_pass
from cige_fast.data.sources import manifest
from cige_fast.models import pretrained

# The classifier sees each part in its colour. These are part of the scorer's file format.
COLOURS = {
    "background": (0, 0, 0),
    "head": (255, 255, 255),
    "torso": (255, 255, 0),
    "upper arm": (255, 0, 0),
    "lower arm": (0, 255, 0),
    "upper leg": (0, 80, 255),
    "lower leg": (255, 0, 255),
}
PARTS = tuple(COLOURS)
SEGMENTED_AT_ONCE = 4


def paint(parts: Tensor) -> Tensor:
    """[B, H, W] numbers of parts -> uint8 [B, 3, H, W]."""
    palette = torch.tensor(list(COLOURS.values()), dtype=torch.uint8, device=parts.device)
    return palette[parts].permute(0, 3, 1, 2)


def _code(red: Any, green: Any, blue: Any) -> Any:
    """A colour as 0xRRGGBB, from integers or tensors of them."""
    return red << 16 | green << 8 | blue


class ReadyMaps(nn.Module):
    """Images that are part maps, in the colours or grey levels of those that it was trained on."""

    def __init__(self, colours: Sequence[int]) -> None:
        super().__init__()
        self.colours = list(colours)  # as 0xRRGGBB, the background first

    @classmethod
    def of(cls, images: Sequence[Path]) -> Self:
        """The parser of the colours that these files have."""
        areas = Counter[int]()

        def count(batch: list[np.ndarray]) -> None:
            for image in batch:
                codes = _code(*torch.tensor(image).int().unbind(2))
                colours, pixels = codes.unique(return_counts=True)
                areas.update(dict(zip(colours.tolist(), pixels.tolist(), strict=True)))
                if len(areas) > len(PARTS):
                    raise ValueError(
                        f"the images have over {len(PARTS)} colours, so they are not part maps; "
                        "for pictures pass a segmenter, and store maps without loss, as PNG"
                    )

        one_pass(images, {"colours": count}, "colours")
        own = [_code(*colour) for colour in COLOURS.values()]
        if areas.keys() <= set(own):
            return cls(own)
        last = len(PARTS) - 1
        holds_numbers = max(areas) <= _code(last, last, last)  # of the parts, as grey levels
        background = 0 if holds_numbers else areas.most_common(1)[0][0]
        return cls([background, *sorted(areas.keys() - {background})][: len(PARTS)])

    def forward(self, pixels: Tensor) -> Tensor:
        """uint8 [B, 3, H, W] -> [B, H, W] numbers of parts."""
        codes = _code(*pixels.int().unbind(1))
        parts = torch.full_like(codes, -1)
        for number, colour in enumerate(self.colours):
            parts.masked_fill_(codes == colour, number)
        if (parts < 0).any():
            raise ValueError(
                "this scorer takes part maps in the colours that it was trained on, and an image "
                f"has the colour #{int(codes[parts < 0][0]):06x}"
            )
        return parts

    def save(self, folder: Path) -> dict[str, Any]:
        """The settings for `load_parser`. It has no files to write."""
        return {"colours": self.colours}


class Segmenter(nn.Module):
    """A transformers segmentation model, with the part that each of its labels stands for."""

    def __init__(self, source: storage.PathLike, mapping: Mapping[str, str] | None) -> None:
        super().__init__()
        transformers = require("transformers", "physical")
        config = transformers.AutoConfig.from_pretrained(source)
        dense = type(config) in transformers.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING
        kind = "AutoModelForSemanticSegmentation" if dense else "AutoModelForUniversalSegmentation"
        self.model = pretrained.load(kind, source, "physical")
        self.processor = transformers.AutoImageProcessor.from_pretrained(source)
        labels = {str(number): number for number in config.id2label}
        labels |= {name: number for number, name in config.id2label.items()}
        if mapping is None:
            mapping = {name: name for name in config.id2label.values()}
        self.parts = [0] * len(config.id2label)
        for label, part in mapping.items():
            name = re.sub(r"[\s_-]+", " ", str(part).strip().lower()).removesuffix("s")
            if label not in labels:
                raise ValueError(
                    f"{source} has no label {label!r}: {list(config.id2label.values())}"
                )
            if name not in PARTS:
                raise ValueError(
                    f"{part!r} is not among the parts {PARTS}; map the segmenter's labels to those"
                )
            self.parts[labels[label]] = PARTS.index(name)
        if not any(self.parts):
            raise ValueError("none of the segmenter's labels is mapped to a part of the body")

    def forward(self, pixels: Tensor) -> Tensor:
        """uint8 [B, 3, H, W] -> [B, H, W] numbers of parts."""
        images = pretrained.as_pil(list(pixels.permute(0, 2, 3, 1).cpu().numpy()))
        maps = []
        for some in in_runs(images, SEGMENTED_AT_ONCE):
            output = self.model(**self.processor(list(some), return_tensors="pt").to(pixels.device))
            sizes = [pixels.shape[2:]] * len(some)
            maps += self.processor.post_process_semantic_segmentation(output, target_sizes=sizes)
        return torch.tensor(self.parts, device=pixels.device)[torch.stack(maps)]

    def save(self, folder: Path) -> dict[str, Any]:
        """Writes the model, and returns the settings for `load_parser`."""
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        return {"mapping": {str(label): PARTS[part] for label, part in enumerate(self.parts)}}


Parser = ReadyMaps | Segmenter


def load_parser(folder: Path, settings: Mapping[str, Any]) -> Parser:
    """The parser whose `save` was given that folder, and returned these settings."""
    if "colours" in settings:
        return ReadyMaps(settings["colours"])
    return Segmenter(folder, settings["mapping"])


def read_mapping(path: Path) -> dict[str, str]:
    """A JSON file's map from a segmenter's labels to the parts."""
    try:
        return dict(json.loads(manifest.contents(path)).items())
    except (AttributeError, ValueError) as error:
        raise ValueError(
            f'{path} must hold a JSON object like {{"Hair": "head"}}: {error}'
        ) from error

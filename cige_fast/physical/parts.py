"""Maps of body parts: from a human-parsing model, or from files that hold them already."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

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


def paint(parts: Tensor) -> Tensor:
    """[B, H, W] numbers of parts -> uint8 [B, 3, H, W]."""
    palette = torch.tensor(list(COLOURS.values()), dtype=torch.uint8, device=parts.device)
    return palette[parts].permute(0, 3, 1, 2)


def _codes(pixels: Tensor) -> Tensor:
    red, green, blue = pixels.int().unbind(1)
    return red << 16 | green << 8 | blue


class ReadyMaps(nn.Module):
    """Images that are part maps, in the colours or grey levels of those that it was trained on."""

    def __init__(self, colours: Sequence[int]) -> None:
        super().__init__()
        self.colours = list(colours)  # as 0xRRGGBB, the background first

    @classmethod
    def of(cls, images: Sequence[Path]) -> "ReadyMaps":
        areas = Counter[int]()

        def count(batch: list[np.ndarray]) -> None:
            for image in batch:
                found = _codes(torch.tensor(image).permute(2, 0, 1)[None]).unique(
                    return_counts=True
                )
                areas.update(dict(zip(*(part.tolist() for part in found), strict=True)))
                if len(areas) > len(PARTS):
                    raise ValueError(
                        f"the images have over {len(PARTS)} colours, so they are not part maps; "
                        "for pictures pass a segmenter, and store maps without loss, as PNG"
                    )

        one_pass(images, {"colours": count}, "colours")
        own = [red << 16 | green << 8 | blue for red, green, blue in COLOURS.values()]
        if areas.keys() <= set(own):
            return cls(own)
        background = 0 if max(areas) <= 0x060606 else areas.most_common(1)[0][0]
        return cls([background, *sorted(areas.keys() - {background})][: len(PARTS)])

    def forward(self, pixels: Tensor) -> Tensor:
        codes = _codes(pixels)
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
        images, maps = pretrained.as_pil(list(pixels.permute(0, 2, 3, 1).cpu().numpy())), []
        for some in in_runs(images, 4):
            output = self.model(**self.processor(list(some), return_tensors="pt").to(pixels.device))
            sizes = [pixels.shape[2:]] * len(some)
            maps += self.processor.post_process_semantic_segmentation(output, target_sizes=sizes)
        return torch.tensor(self.parts, device=pixels.device)[torch.stack(maps)]

    def save(self, folder: Path) -> dict[str, Any]:
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        return {"mapping": {str(label): PARTS[part] for label, part in enumerate(self.parts)}}


def read_mapping(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(manifest.contents(path)).items())
    except (AttributeError, ValueError) as error:
        raise ValueError(
            f'{path} must hold a JSON object like {{"Hair": "head"}}: {error}'
        ) from error

"""Semantic Object Accuracy and Counting Alignment, from an object detector."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch

from cige_fast.base.checks import as_number
from cige_fast.base.extras import require
from cige_fast.base.numerics import fixed_numerics
from cige_fast.metrics import words
from cige_fast.metrics.captions import Prompt
from cige_fast.models import pretrained


def _without_timm(transformers: Any, source: str) -> dict[str, Any]:
    """Options that load DETR's ResNet-50 without timm, which needs torchvision."""
    config = transformers.AutoConfig.from_pretrained(source)
    inner = getattr(config, "backbone_config", None)
    if (config.model_type, getattr(inner, "backbone", None)) != (
        "detr",
        "resnet50",
    ) or config.dilation:
        return {}
    config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
    names = {}
    for old, index, new in ("conv", 0, "convolution"), ("bn", 1, "normalization"):
        names[rf"\.model\.{old}1\."] = f".model.embedder.embedder.{new}."
        for stage, depth in enumerate(config.backbone_config.depths):
            for block in range(depth):
                start, to = (
                    rf"\.layer{stage + 1}\.{block}\.",
                    f".encoder.stages.{stage}.layers.{block}.",
                )
                names[rf"{start}downsample\.{index}\."] = f"{to}shortcut.{new}."
                names |= {rf"{start}{old}{i + 1}\.": f"{to}layer.{i}.{new}." for i in range(3)}
    return {"config": config, "key_mapping": names}


class Detector:
    """Counts the objects of COCO's classes that a transformers detector is sure enough of."""

    def __init__(self, source: str, threshold: float, device: torch.device) -> None:
        self.threshold = as_number(threshold, "the detector's threshold", 0, 1)
        transformers = require("transformers", "metrics")
        options = _without_timm(transformers, source)
        model = pretrained.load("AutoModelForObjectDetection", source, "metrics", **options)
        self.model, self.device = pretrained.for_inference(model, device), device
        self.processor = transformers.AutoImageProcessor.from_pretrained(source)
        self.name = f"{pretrained.identity(source)} above {threshold:g}"
        labels = model.config.id2label
        # Where a detector has a class's own name, a label that is another word for it (COCO's
        # unused "desk") is a different class.
        self.classes = {
            number: name
            for number, label in labels.items()
            if (name := words.class_of(label)) and (name == label or name not in labels.values())
        }

    def check(self, prompts: Sequence[Prompt]) -> None:
        wanted = set().union(*(prompt.classes() | set(prompt.counts or ()) for prompt in prompts))
        if unknown := sorted(wanted - set(self.classes.values())):
            raise ValueError(f"the captions name a {unknown[0]}, a class that {self.name} lacks")

    def __call__(self, images: Sequence[np.ndarray]) -> list[Counter[str]]:
        found = []
        for image in images:  # one at a time, as padding would make a result depend on its batch
            inputs = self.processor(pretrained.as_pil([image]), return_tensors="pt").to(self.device)
            with fixed_numerics(self.device, "fp32"):
                output = self.model(**inputs)
            [boxes] = self.processor.post_process_object_detection(output, self.threshold)
            found.append(Counter(filter(None, map(self.classes.get, boxes["labels"].tolist()))))
        return found


def object_accuracy(
    wanted: Sequence[set[str]], found: Sequence[Counter[str]]
) -> tuple[float, float, int, int]:
    """SOA-I and SOA-C in percent, and the numbers of (image, class) cases and of classes."""
    hits = defaultdict(list)
    for names, counts in zip(wanted, found, strict=True):
        for name in names:
            hits[name].append(100 * (counts[name] > 0))
    cases = [hit for some in hits.values() for hit in some]
    return fmean(cases), fmean(map(fmean, hits.values())), len(cases), len(hits)


def counting_alignment(
    stated: Sequence[Sequence[dict[str, int]]], found: Sequence[Counter[str]]
) -> tuple[float, int]:
    """The mean of each image's RMSE over the classes that have counts, and how many images do."""
    errors = [
        fmean(
            math.sqrt(fmean((counts[name] - count) ** 2 for name, count in one.items()))
            for one in several
        )
        for several, counts in zip(stated, found, strict=True)
        if several
    ]
    return fmean(errors), len(errors)

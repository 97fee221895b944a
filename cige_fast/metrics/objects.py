"""Semantic Object Accuracy and Counting Alignment, from an object detector."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from cige_fast.base.extras import require
from cige_fast.base.numerics import fixed_numerics
from cige_fast.base.scalars import as_number
from cige_fast.metrics import words
from cige_fast.metrics.captions import Prompt
from cige_fast.models import pretrained


def _without_timm(transformers: ModuleType, source: str) -> dict[str, Any]:
    """Options that load DETR's ResNet-50 without timm, which needs torchvision."""
    config = transformers.AutoConfig.from_pretrained(source)
    backbone = getattr(getattr(config, "backbone_config", None), "backbone", None)
    if config.model_type != "detr" or backbone != "resnet50" or config.dilation:
        return {}
    config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
    return {"config": config, "key_mapping": _resnet_names(config.backbone_config.depths)}


def _resnet_names(depths: Sequence[int]) -> dict[str, str]:
    """Patterns of timm's names for a ResNet's weights, each with transformers' name."""
    names = {}
    for old, place_in_shortcut, new in ("conv", 0, "convolution"), ("bn", 1, "normalization"):
        names[rf"\.model\.{old}1\."] = f".model.embedder.embedder.{new}."
        for stage, depth in enumerate(depths):
            for block in range(depth):
                old_block = rf"\.layer{stage + 1}\.{block}\."
                new_block = f".encoder.stages.{stage}.layers.{block}."
                shortcut = rf"{old_block}downsample\.{place_in_shortcut}\."
                names[shortcut] = f"{new_block}shortcut.{new}."
                for layer in range(3):
                    names[rf"{old_block}{old}{layer + 1}\."] = f"{new_block}layer.{layer}.{new}."
    return names


class Detector:
    """Counts the objects of COCO's classes that a transformers detector is sure enough of."""

    def __init__(self, source: str, threshold: float, device: torch.device) -> None:
        self.threshold = as_number(threshold, "the detector's threshold", 0, 1)
        transformers = require("transformers", "metrics")
        options = _without_timm(transformers, source)
        model = pretrained.load("AutoModelForObjectDetection", source, "metrics", **options)
        self.model = pretrained.for_inference(model, device)
        self.device = device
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
        """Fails if the prompts ask for a class that this detector cannot find."""
        wanted = set().union(*(prompt.classes() | set(prompt.counts or ()) for prompt in prompts))
        if unknown := sorted(wanted - set(self.classes.values())):
            raise ValueError(f"the captions name a {unknown[0]}, a class that {self.name} lacks")

    def __call__(self, images: Sequence[np.ndarray]) -> list[Counter[str]]:
        """How many objects of each class it finds in each uint8 [H, W, 3] image."""
        found = []
        for image in images:  # one at a time, as padding would make a result depend on its batch
            inputs = self.processor(pretrained.as_pil([image]), return_tensors="pt").to(self.device)
            with fixed_numerics(self.device, "fp32"):
                output = self.model(**inputs)
            [boxes] = self.processor.post_process_object_detection(output, self.threshold)
            labels = boxes["labels"].tolist()
            found.append(Counter(self.classes[label] for label in labels if label in self.classes))
        return found


class Case(NamedTuple):
    """A class that an image should show, and whether the detector found it there."""

    image: int
    name: str
    found: bool


def object_cases(wanted: Sequence[set[str]], found: Sequence[Counter[str]]) -> list[Case]:
    """A case for each class that is wanted of each image. SOA-I is the percentage found."""
    return [
        Case(image, name, counts[name] > 0)
        for image, (names, counts) in enumerate(zip(wanted, found, strict=True))
        for name in sorted(names)
    ]


def accuracy_by_class(cases: Sequence[Case]) -> dict[str, float]:
    """The percentage of each class's cases that were found. SOA-C is their mean."""
    hits = defaultdict(list)
    for case in cases:
        hits[case.name].append(case.found)
    return {name: 100 * fmean(some) for name, some in hits.items()}


def counting_errors(
    stated: Sequence[Sequence[dict[str, int]]], found: Sequence[Counter[str]]
) -> dict[int, float]:
    """By the number of each image that has counts: their RMSE, averaged over its captions."""

    def error(wanted: dict[str, int], counts: Counter[str]) -> float:
        return math.sqrt(fmean((counts[name] - count) ** 2 for name, count in wanted.items()))

    return {
        image: fmean(error(wanted, counts) for wanted in several)
        for image, (several, counts) in enumerate(zip(stated, found, strict=True))
        if several
    }

"""The metrics of `cige eval`, in families that each share one reading of the images."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from cige_fast.base.choices import INCEPTION
from cige_fast.data.batches import Unreadable
from cige_fast.data.sources import Item, pair_sources
from cige_fast.metrics import alignment, objects, words
from cige_fast.metrics.backbones import INCEPTION_WIDTH, Backbone, load_backbone
from cige_fast.metrics.captions import Prompt, texts_of
from cige_fast.metrics.features import check_count
from cige_fast.metrics.frechet import Statistics, arrays_in
from cige_fast.metrics.inception_score import SPLITS, inception_score
from cige_fast.metrics.inputs import Inputs
from cige_fast.metrics.paired import BOUNDS, PairScorer
from cige_fast.metrics.precision_recall import NEIGHBOURS, precision_recall
from cige_fast.metrics.readings import Readings
from cige_fast.report.statistics import Interval, bootstrap

Figures = Iterator[tuple[str, dict[str, Any]]]  # each figure's name, with its `value` and `by`
UNKNOWN_ORIGIN = (
    "the reference's statistics are of unknown origin; if they come from another resize, as "
    "clean-fid's and pytorch-fid's do, this figure does not compare with others"
)
_PERCENT = (0.0, 100.0)
_CLASSES = sorted(words.CLASSES)


class Family(Protocol):
    """Metrics that check their inputs when they are made, before any image is decoded."""

    @property
    def reader(self) -> Readings | PairScorer:
        """What takes the stream of images."""

    def figures(self, unreadable: Unreadable) -> Figures:
        """The results, once the first process has all the readings."""


class Distribution:
    """FID, IS, precision and recall. Unless `strict`, what the inputs rule out is left out."""

    def __init__(self, inputs: Inputs, asked: Sequence[str], strict: bool) -> None:
        self._inputs = inputs
        self._asked = asked
        self._manifolds = [name for name in ("precision", "recall") if name in asked]
        self._least = NEIGHBOURS + 1 if self._manifolds else 2
        check_count(len(inputs.generated_images), inputs.generated, self._least)
        self._stored: Statistics | None = None
        self._references: list[Item] = []
        if compared := [name for name in asked if name != "is"]:
            self._open_reference(inputs.reference_for(compared[0]))

        self._backbone = load_backbone(inputs.backbone, inputs.backbone_size, inputs.device)
        if strict and "is" in asked and not self._backbone.classifies:
            raise ValueError(f"`is` needs a classifier, and {self._backbone.name} has none")
        if self._stored:
            self._choose_statistics_or_images(self._stored, strict)
        self.reader = Readings(self._backbone, [*inputs.generated_images.items, *self._references])

    def _open_reference(self, reference: str) -> None:
        arrays = arrays_in(Path(reference))
        if arrays & {"mu", "sigma"}:
            self._stored = Statistics.load(reference)
        if not self._stored or "arr_0" in arrays:
            self._references = list(self._inputs.reference_images.items)
            check_count(len(self._references), reference, self._least)

    def _choose_statistics_or_images(self, stored: Statistics, strict: bool) -> None:
        """A file may hold both. Its images serve wherever its statistics cannot."""
        reference = self._inputs.reference
        if mismatch := _mismatch(stored, self._backbone):
            if not self._references:
                raise ValueError(f"the statistics in {reference} {mismatch}; see `cige stats`")
            self._stored = None
        elif not self._manifolds:
            self._references = []
        elif not self._references and stored.features is None:
            if strict:
                raise ValueError(
                    f"{reference} holds only a mean and a covariance; precision and recall need "
                    "the images, or a file from `cige stats`"
                )
            self._manifolds = []

    def figures(self, unreadable: Unreadable) -> Figures:
        """See `Family`."""
        backbone = self._backbone
        by = {"by": backbone.name}
        generated = self._readable(self._inputs.generated_images.items, "generated", unreadable)
        ours = self.reader.of(generated)
        theirs = self._stored.features if self._stored else None
        if self._references:
            theirs = self.reader.of(self._readable(self._references, "reference", unreadable))

        if "fid" in self._asked and self._stored:
            distance = Statistics.of(ours).distance(self._stored)
            note = {"note": UNKNOWN_ORIGIN} if self._stored.backbone is None else {}
            yield backbone.distance_name, {"value": distance, **by, **note}
        elif "fid" in self._asked and theirs is not None:
            distance = Statistics.of(ours).distance(Statistics.of(theirs))
            yield backbone.distance_name, {"value": distance, **by}
        if "is" in self._asked and backbone.classifies:
            splits = min(SPLITS, len(generated) // 2)
            mean, deviation = inception_score(self.reader.of(generated, output=1), splits)
            yield backbone.score_name, {"value": mean, **by, "std": deviation, "splits": splits}
        if self._manifolds and theirs is not None:
            precision, recall = precision_recall(ours.to(self._inputs.device), theirs)
            shares = {"precision": precision, "recall": recall}
            for name in self._manifolds:
                yield name, {"value": shares[name], **by, "k": NEIGHBOURS}

    def _readable(self, items: Sequence[Item], side: str, unreadable: Unreadable) -> list[Item]:
        kept = [item for item in items if item not in unreadable]
        check_count(len(kept), f"the readable part of the {side} set", self._least)
        return kept


def _mismatch(stored: Statistics, backbone: Backbone) -> str | None:
    # Published files name no backbone, and are Inception's.
    origin = stored.backbone or (INCEPTION if len(stored.mean) == INCEPTION_WIDTH else None)
    if origin in (None, backbone.name):
        return None
    guess = "" if stored.backbone else ", going by their length"
    return f"are of {origin}{guess}, and the backbone is {backbone.name}"


class Paired:
    """CIGE, PSNR and SSIM of each generated image against its own references."""

    def __init__(self, inputs: Inputs, asked: Sequence[str]) -> None:
        inputs.reference_for(asked[0])
        self._pairing = pair_sources(inputs.generated_images, inputs.reference_images)
        reward = inputs.reward() if "cige" in asked else None
        self._by = {"psnr": "8-bit RGB", "ssim": "8-bit RGB, uniform 7x7 windows"}
        if reward is not None:
            self._by["cige"] = reward.signature
        self.reader = PairScorer(self._pairing.pairs, asked, reward)

    def figures(self, unreadable: Unreadable) -> Figures:
        """See `Family`."""
        scores = self.reader.scores()
        pairs = list(itertools.compress(self._pairing.pairs, scores.scored))
        prompts = [pair.group if self._pairing.grouped else pair.name for pair in pairs]
        for name, values in scores.values.items():
            figure = _mean(values[scores.scored], BOUNDS[name], prompts)
            figure |= {"by": self._by[name], "paired": self._pairing.rule, "pairs": len(pairs)}
            if name == "cige" and scores.note:
                figure["note"] = scores.note
            yield name, figure


class Alignment:
    """CLIPScore, R-precision and Positional Alignment."""

    def __init__(self, inputs: Inputs, asked: Sequence[str]) -> None:
        self._asked = asked
        self._seed = inputs.seed
        prompts, self._pool = inputs.prompts
        captions = texts_of(prompts, inputs.generated_images.entries)
        self._captions = dict(zip(inputs.generated_images.items, captions, strict=True))
        self._check(captions)
        self._clip = alignment.Clip(inputs.clip, inputs.device)
        self.reader = Readings(lambda images: [self._clip(images)], self._captions)

    def _check(self, captions: alignment.Captions) -> None:
        if "r-precision" in self._asked:
            alignment.check_pool(captions, self._pool)
        if "position" in self._asked and not alignment.position_cases(captions):
            raise ValueError("no caption has a position word, such as above, behind or left")

    def figures(self, unreadable: Unreadable) -> Figures:
        """See `Family`."""
        items = unreadable.kept(self.reader.items)
        images = self.reader.of(items)
        captions = [self._captions[item] for item in items]
        self._check(captions)
        prompts = [tuple(own) for own in captions]
        by = {"by": self._clip.name}
        if "clipscore" in self._asked:
            scores = alignment.clip_scores(self._clip, images, captions)
            yield "clipscore", _mean(scores, _PERCENT, prompts) | by
        if "r-precision" in self._asked:
            shares = alignment.r_precision(self._clip, images, captions, self._pool, self._seed)
            yield "r_precision", _mean(shares, _PERCENT, prompts) | by | {"seed": self._seed}
        if "position" in self._asked:
            by_word = alignment.positional_alignment(self._clip, images, captions)
            yield "positional_alignment", {"value": fmean(by_word.values()), **by, "words": by_word}


class Objects:
    """Semantic Object Accuracy and Counting Alignment."""

    def __init__(self, inputs: Inputs, asked: Sequence[str]) -> None:
        self._asked = asked
        prompts, _ = inputs.prompts
        self._prompts = dict(zip(inputs.generated_images.items, prompts, strict=True))
        self._check(prompts)
        self._detector = objects.Detector(inputs.detector, inputs.detector_threshold, inputs.device)
        self._detector.check(prompts)
        self.reader = Readings(self._count, self._prompts)

    def _check(self, prompts: Sequence[Prompt]) -> None:
        if "soa" in self._asked and not any(prompt.classes() for prompt in prompts):
            raise ValueError("no caption names one of COCO's classes")
        if "counting" in self._asked and not any(prompt.stated_counts() for prompt in prompts):
            raise ValueError('no caption counts one of COCO\'s classes, as "two dogs" does')

    def _count(self, images: list[np.ndarray]) -> list[Tensor]:
        rows = [[counts[name] for name in _CLASSES] for counts in self._detector(images)]
        return [torch.tensor(rows)]

    def figures(self, unreadable: Unreadable) -> Figures:
        """See `Family`."""
        items = unreadable.kept(self.reader.items)
        prompts = [self._prompts[item] for item in items]
        self._check(prompts)
        groups = [repr(prompt) for prompt in prompts]
        found = [
            Counter({name: count for name, count in zip(_CLASSES, row, strict=True) if count})
            for row in self.reader.of(items).tolist()
        ]
        by = {"by": self._detector.name}
        if "soa" in self._asked:
            cases = objects.object_cases([prompt.classes() for prompt in prompts], found)
            hits = [100 * case.found for case in cases]
            figure = _mean(hits, _PERCENT, [groups[case.image] for case in cases])
            yield "soa_i", figure | by | {"cases": len(cases)}
            by_class = objects.accuracy_by_class(cases)
            yield "soa_c", {"value": fmean(by_class.values()), **by, "classes": len(by_class)}
        if "counting" in self._asked:
            errors = objects.counting_errors([prompt.stated_counts() for prompt in prompts], found)
            figure = _mean(list(errors.values()), (0, np.inf), [groups[image] for image in errors])
            yield "counting_alignment", figure | by | {"images": len(errors)}


class Physical:
    """The mean of a physical scorer."""

    def __init__(self, inputs: Inputs) -> None:
        if (scorer := inputs.scorer) is None:
            raise ValueError("physical needs a trained scorer")
        self._by = {"by": scorer.signature}
        self._keys = {entry.item: entry.keys for entry in inputs.generated_images.entries}
        self.reader = Readings(lambda images: [scorer(images)], self._keys)

    def figures(self, unreadable: Unreadable) -> Figures:
        """See `Family`."""
        items = unreadable.kept(self.reader.items)
        prompts = [self._keys[item] for item in items]
        yield "physical", _mean(self.reader.of(items), _PERCENT, prompts) | self._by


def _mean(
    values: Sequence[float] | np.ndarray | Tensor, bounds: Interval, prompts: Sequence[Hashable]
) -> dict[str, Any]:
    """A mean over images as a figure, with an interval that resamples their prompts."""
    estimate = bootstrap(np.asarray(values), bounds, groups=prompts)
    return {"value": estimate.mean, "interval": estimate.interval}

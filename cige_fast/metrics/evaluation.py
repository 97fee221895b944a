"""Any set of metrics, from one pass over the images."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import torch
from torch import Tensor

from cige_fast.base import ranks
from cige_fast.base.choices import CLIP, DETECTOR, DETECTOR_THRESHOLD, METRICS
from cige_fast.data.batches import Reader, one_pass
from cige_fast.data.sources import Item, Named, list_source, manifest, pair_images
from cige_fast.metrics import alignment, objects
from cige_fast.metrics.backbones import INCEPTION, INCEPTION_WIDTH, Backbone, Outputs, load_backbone
from cige_fast.metrics.captions import Prompt, read_prompts, texts_of
from cige_fast.metrics.features import check_count
from cige_fast.metrics.frechet import Statistics, arrays_in
from cige_fast.metrics.inception_score import SPLITS, inception_score
from cige_fast.metrics.precision_recall import NEIGHBOURS, precision_recall
from cige_fast.reward import Reward

Figures = Iterator[tuple[str, dict[str, Any]]]


@dataclass(frozen=True)
class Inputs:
    generated: str
    reference: str | None = None
    captions: Path | None = None
    backbone: str = INCEPTION
    backbone_size: int | None = None
    clip: str = CLIP
    detector: str = DETECTOR
    detector_threshold: float = DETECTOR_THRESHOLD
    reward: Callable[[], Reward] = Reward
    scorer: Any = None  # a cige_fast.physical.Scorer
    seed: int = 0
    device: torch.device = torch.device("cpu")


def distinct_images(source: str) -> Named:
    """A manifest may list a file once for each of its captions."""
    return [
        (name, item) for item, name in {item: name for name, item in list_source(source)}.items()
    ]


def read(images: Sequence[Item], readers: Mapping[str, Reader], about: str) -> dict[str, list]:
    """`one_pass`, shared among any processes; only the first gets the results."""
    own = one_pass(ranks.share(images), readers, about)
    return {name: ranks.gather(batches) for name, batches in own.items()}


def evaluate(inputs: Inputs, metrics: Sequence[str] | None = None) -> dict[str, Any] | None:
    """The count, and each figure's `value` with what it was measured `by`.

    By default the metrics are the usual ones that the inputs and the backbone allow.
    """
    plan = _Plan(inputs, metrics)
    ours = read([item for _, item in plan.images], plan.readers, "generated")
    theirs = read(plan.references, plan.reference_readers, "reference")
    if ranks.rank() > 0:
        return None
    figures = (figure for finish in plan.finishers for figure in finish(ours, theirs))
    return {"count": len(plan.images), "metrics": dict(figures)}


class _Plan:
    """Checks all the inputs before the pass, and holds what reads the images and then sums up."""

    def __init__(self, inputs: Inputs, metrics: Sequence[str] | None) -> None:
        self.strict = metrics is not None
        if metrics is None:
            metrics = ["fid", "is", "precision", "recall"] * bool(inputs.reference)
            metrics += ["clipscore"] * bool(inputs.captions) + ["physical"] * bool(inputs.scorer)
        if not metrics:
            raise ValueError("give a reference, captions or the names of metrics")
        if unknown := [name for name in metrics if name not in METRICS]:
            raise ValueError(f"{unknown[0]!r} is not among the metrics {', '.join(METRICS)}")
        self.inputs, self.images = inputs, distinct_images(inputs.generated)
        self.references: list[Item] = []
        self.readers: dict[str, Reader] = {}
        self.reference_readers: dict[str, Reader] = {}
        self.finishers: list[Callable[[dict[str, list], dict[str, list]], Figures]] = []
        for family, add in (
            (("fid", "is", "precision", "recall"), self._add_distribution),
            (("cige",), self._add_cige),
            (("clipscore", "r-precision", "position"), self._add_alignment),
            (("soa", "counting"), self._add_objects),
            (("physical",), self._add_physical),
        ):
            if asked := [name for name in family if name in metrics]:
                add(asked)

    def _reference(self, metric: str) -> str:
        if self.inputs.reference is None:
            raise ValueError(f"{metric} needs a reference")
        return self.inputs.reference

    @functools.cached_property
    def _prompts(self) -> tuple[list[Prompt], list[str]]:
        path = self.inputs.captions or Path(self.inputs.generated)
        if not self.inputs.captions and path.suffix.lower() not in manifest.EXTENSIONS:
            raise ValueError("the metrics of text need captions, or a manifest that has them")
        return read_prompts(path, self.images)

    def _add_distribution(self, asked: list[str]) -> None:
        inputs, compared = self.inputs, [name for name in asked if name != "is"]
        manifolds = bool({"precision", "recall"} & set(asked))
        least, stored = NEIGHBOURS + 1 if manifolds else 2, None
        check_count(len(self.images), inputs.generated, least)
        if compared:
            reference = self._reference(compared[0])
            arrays = arrays_in(Path(reference))
            if arrays & {"mu", "sigma"}:
                stored = Statistics.load(reference)
            if not stored or "arr_0" in arrays:
                self.references = [item for _, item in distinct_images(reference)]
                check_count(len(self.references), reference, least)
        backbone = load_backbone(inputs.backbone, inputs.backbone_size, inputs.device)
        if "is" in asked and not backbone.classifies and self.strict:
            raise ValueError(f"`is` needs a classifier, and {backbone.name} has none")
        if stored and (mismatch := _mismatch(stored, backbone)):
            if not self.references:
                raise ValueError(f"the statistics in {reference} {mismatch}; see `cige stats`")
            stored = None
        if self.references and (manifolds or not stored):
            self.reference_readers["backbone"] = backbone
        elif manifolds and stored and stored.features is None:
            if self.strict:
                raise ValueError(
                    f"{reference} holds only a mean and a covariance; precision and recall need "
                    "the images, or a file from `cige stats`"
                )
            manifolds = False

        def finish(ours: dict[str, list], theirs: dict[str, list]) -> Figures:
            (features, logits), by = Outputs.join(ours["backbone"]), {"by": backbone.name}
            if "backbone" in theirs:
                others = Outputs.join(theirs["backbone"]).features
            else:
                # None only where no metric that was asked for reads it.
                others = cast(torch.Tensor, stored.features if stored else None)
            if "fid" in asked:
                distance = Statistics.of(features).distance(stored or Statistics.of(others))
                yield backbone.distance_name, {"value": distance, **by}
            if "is" in asked and backbone.classifies:
                splits = min(SPLITS, len(logits) // 2)
                mean, deviation = inception_score(logits, splits)
                yield backbone.score_name, {"value": mean, **by, "std": deviation, "splits": splits}
            if manifolds:
                shares = precision_recall(features.to(inputs.device), others)
                for name, share in zip(("precision", "recall"), shares, strict=True):
                    if name in asked:
                        yield name, {"value": share, **by, "k": NEIGHBOURS}

        self.readers["backbone"] = backbone
        self.finishers.append(finish)

    def _add_cige(self, _: list[str]) -> None:
        source, reward = self._reference("cige"), self.inputs.reward()
        pairs = pair_images(self.inputs.generated, source)
        self.references = self.references or [item for _, item in distinct_images(source)]
        places = {str(item): place for place, item in enumerate(self.references)}
        partners = {str(ours): places[str(theirs)] for ours, [theirs] in pairs.values()}
        order = [partners[str(item)] for _, item in self.images]

        def finish(ours: dict[str, list], theirs: dict[str, list]) -> Figures:
            tokens = torch.cat(ours["cige"]), torch.cat(theirs["cige"])[order]
            scores = reward.score_tokens(*tokens)
            yield "cige", {"value": float(scores.double().mean()), "by": reward.signature}

        self.readers["cige"] = self.reference_readers["cige"] = reward.tokenize
        self.finishers.append(finish)

    def _add_alignment(self, asked: list[str]) -> None:
        prompts, pool = self._prompts
        captions = texts_of(prompts, self.images)
        if "r-precision" in asked:
            alignment.check_pool(captions, pool)
        if "position" in asked and not alignment.position_cases(captions):
            raise ValueError("no caption has a position word, such as above, behind or left")
        clip = alignment.Clip(self.inputs.clip, self.inputs.device)

        def finish(ours: dict[str, list], _: dict[str, list]) -> Figures:
            images, by, seed = torch.cat(ours["clip"]), {"by": clip.name}, self.inputs.seed
            if "clipscore" in asked:
                mean = float(alignment.clip_scores(clip, images, captions).mean())
                yield "clipscore", {"value": mean, **by}
            if "r-precision" in asked:
                share = alignment.r_precision(clip, images, captions, pool, seed)
                yield "r_precision", {"value": share, **by, "seed": seed}
            if "position" in asked:
                shares = alignment.positional_alignment(clip, images, captions)
                yield (
                    "positional_alignment",
                    {"value": fmean(shares.values()), **by, "words": shares},
                )

        self.readers["clip"] = clip
        self.finishers.append(finish)

    def _add_objects(self, asked: list[str]) -> None:
        inputs, prompts = self.inputs, self._prompts[0]
        wanted = [prompt.classes() for prompt in prompts]
        stated = [prompt.stated_counts() for prompt in prompts]
        if "soa" in asked and not any(wanted):
            raise ValueError("no caption names one of COCO's classes")
        if "counting" in asked and not any(stated):
            raise ValueError('no caption counts one of COCO\'s classes, as "two dogs" does')
        detector = objects.Detector(inputs.detector, inputs.detector_threshold, inputs.device)
        detector.check(prompts)

        def finish(ours: dict[str, list], _: dict[str, list]) -> Figures:
            found, by = [one for batch in ours["detector"] for one in batch], {"by": detector.name}
            if "soa" in asked:
                by_image, by_class, cases, classes = objects.object_accuracy(wanted, found)
                yield "soa_i", {"value": by_image, **by, "cases": cases}
                yield "soa_c", {"value": by_class, **by, "classes": classes}
            if "counting" in asked:
                error, images = objects.counting_alignment(stated, found)
                yield "counting_alignment", {"value": error, **by, "images": images}

        self.readers["detector"] = detector
        self.finishers.append(finish)

    def _add_physical(self, _: list[str]) -> None:
        if (scorer := self.inputs.scorer) is None:
            raise ValueError("physical needs a trained scorer")

        def finish(ours: dict[str, list], _: dict[str, list]) -> Figures:
            scores: Tensor = torch.cat(ours["physical"])
            yield "physical", {"value": float(scores.double().mean()), "by": scorer.signature}

        self.readers["physical"] = scorer
        self.finishers.append(finish)


def _mismatch(stored: Statistics, backbone: Backbone) -> str | None:
    # Published files name no backbone, and are Inception's.
    origin = stored.backbone or (INCEPTION if len(stored.mean) == INCEPTION_WIDTH else None)
    if origin in (None, backbone.name):
        return None
    guess = "" if stored.backbone else ", going by their length"
    return f"are of {origin}{guess}, and the backbone is {backbone.name}"

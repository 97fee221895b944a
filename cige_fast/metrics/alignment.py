"""CLIPScore, R-precision and Positional Alignment, from a model that embeds images and texts."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cige_fast.base.extras import require
from cige_fast.base.numerics import fixed_numerics
from cige_fast.data.batches import in_runs
from cige_fast.metrics import words
from cige_fast.models import pretrained

CANDIDATES = 100
PREFERENCE = 0.6
Captions = Sequence[Sequence[str]]  # one or more for each image


class Clip:
    """Unit-length embeddings on the CPU. Each distinct text is embedded once."""

    def __init__(self, source: str, device: torch.device) -> None:
        model = pretrained.load("AutoModel", source, "metrics")
        if not hasattr(model, "get_text_features"):
            raise ValueError(f"{source} is not a model of images and texts, such as CLIP")
        self.model = pretrained.for_inference(model, device)
        self.device = device
        self.processor = require("transformers", "metrics").AutoProcessor.from_pretrained(source)
        self.name = pretrained.identity(source)
        self.scale = float(model.logit_scale.exp())
        self._texts: dict[str, Tensor] = {}

    def __call__(self, images: Sequence[np.ndarray]) -> Tensor:
        """The [N, D] embeddings of uint8 [H, W, 3] images."""
        inputs = self.processor.image_processor(pretrained.as_pil(images), return_tensors="pt")
        with fixed_numerics(self.device, "fp32"):
            output = self.model.get_image_features(**inputs.to(self.device))
        return F.normalize(output.pooler_output).cpu()

    def texts(self, texts: Sequence[str]) -> Tensor:
        """The [N, D] embeddings of texts."""
        new = sorted(set(texts) - self._texts.keys(), key=lambda text: (len(text), text))
        for some in in_runs(new, 128):
            inputs = pretrained.tokenized(self.model, self.processor.tokenizer, some)
            with fixed_numerics(self.device, "fp32"):
                output = self.model.get_text_features(**inputs.to(self.device))
            self._texts.update(zip(some, F.normalize(output.pooler_output).cpu(), strict=True))
        return torch.stack([self._texts[text] for text in texts])


def _by_image(values: Tensor, captions: Captions) -> Tensor:
    """The mean for each image of a value for each caption."""
    counts = torch.tensor([len(own) for own in captions])
    sums = torch.zeros(len(captions), dtype=torch.float64)
    return sums.index_add_(0, torch.repeat_interleave(counts), values.double()) / counts


def _flat(captions: Captions) -> tuple[list[int], list[str]]:
    """The number of each caption's image, and all the captions in one list."""
    owners = [number for number, own in enumerate(captions) for _ in own]
    return owners, [text for own in captions for text in own]


def clip_scores(clip: Clip, images: Tensor, captions: Captions) -> Tensor:
    """For each image's embedding, the mean over its captions of 100 · max(cosine, 0)."""
    owners, texts = _flat(captions)
    return _by_image(100 * (images[owners] * clip.texts(texts)).sum(1).clamp_min(0), captions)


def check_pool(captions: Captions, pool: Sequence[str]) -> None:
    """Fails unless the pool has enough captions of other images for R-precision."""
    others = len(pool) - max(len(set(own)) for own in captions)
    if others < CANDIDATES - 1:
        raise ValueError(
            f"R-precision needs {CANDIDATES - 1} captions of other images, and there are {others}"
        )


def r_precision(
    clip: Clip, images: Tensor, captions: Captions, pool: Sequence[str], seed: int
) -> Tensor:
    """For each image, the percentage of its captions that beat 99 from the pool. A tie loses."""
    check_pool(captions, pool)
    rng = np.random.default_rng(seed)
    places = {text: place for place, text in enumerate(pool)}
    owners, texts = _flat(captions)
    rows = []
    for owner, text in zip(owners, texts, strict=True):
        own = [places[other] for other in set(captions[owner])]
        drawn = rng.choice(len(pool), CANDIDATES - 1 + len(own), replace=False)
        rows.append([places[text], *drawn[~np.isin(drawn, own)][: CANDIDATES - 1]])
    used, choices = torch.tensor(rows).unique(return_inverse=True)
    embedded = clip.texts([pool[place] for place in used.tolist()])
    wins = []
    for some, image in zip(choices.split(64), images[owners].split(64), strict=True):
        cosines = (embedded[some] * image[:, None]).sum(2)
        wins.append(cosines[:, 0] > cosines[:, 1:].amax(1))
    return 100 * _by_image(torch.cat(wins), captions)


class PositionCase(NamedTuple):
    """A caption with a position word, and the same caption with that word's opposite."""

    image: int
    word: str
    caption: str
    swapped: str


def position_cases(captions: Captions) -> list[PositionCase]:
    """A case for each position word of each caption."""
    return [
        PositionCase(image, word, caption, swapped)
        for image, own in enumerate(captions)
        for caption in own
        for word, swapped in words.swapped_positions(caption).items()
    ]


def positional_alignment(clip: Clip, images: Tensor, captions: Captions) -> dict[str, float]:
    """By word, the percentage of images that give their caption a probability above PREFERENCE."""
    cases = position_cases(captions)
    true = clip.texts([case.caption for case in cases])
    swapped = clip.texts([case.swapped for case in cases])
    gaps = clip.scale * (images[[case.image for case in cases]] * (true - swapped)).sum(1)
    least_gap = math.log(PREFERENCE / (1 - PREFERENCE))
    hits = defaultdict(list)
    for case, gap in zip(cases, gaps.tolist(), strict=True):
        hits[case.word].append(gap > least_gap)
    return {word: 100 * fmean(hits[word]) for word in sorted(hits)}

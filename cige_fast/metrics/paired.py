"""CIGE, PSNR and SSIM of many pairs, from one stream in which each image appears once."""

import bisect
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import cast

import numpy as np
import torch
from torch import Tensor

from cige_fast.bank import Bank
from cige_fast.base import ranks
from cige_fast.data.batches import in_runs
from cige_fast.data.images import Images
from cige_fast.data.sources import Item, Pair
from cige_fast.metrics.pixels import psnr, ssim
from cige_fast.reward import Reward
from cige_fast.tokenizers.tiles import Tiled

BOUNDS = {"cige": (0.0, 1.0), "psnr": (0.0, math.inf), "ssim": (-1.0, 1.0)}
_PIXEL_METRICS = {"psnr": psnr, "ssim": ssim}
_GRIDS = 256  # of references, scored in one call
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Scores:
    """Each metric's value for each pair, which is the mean over the pair's readable references."""

    values: dict[str, np.ndarray]
    scored: np.ndarray  # False for a pair with no readable image on one side
    note: str | None  # from `shrinking_note`


class PairScorer:
    """Scores this process's share of the pairs as their images arrive, in the order of `items`.

    Pairs that share a reference are taken together, and an image is dropped after its last pair,
    so memory does not grow with the number of images.

    Args:
        pairs: all processes' pairs.
        metrics: any of "cige", "psnr" and "ssim".
        reward: what gives CIGE, if that is among them.
        bank: holds the references under each pair's group, in place of images.
    """

    def __init__(
        self,
        pairs: Sequence[Pair],
        metrics: Sequence[str],
        reward: Reward | None,
        bank: Bank | None = None,
    ) -> None:
        self.pairs = pairs
        self._bank = bank
        self._pixel_metrics = [name for name in metrics if name in _PIXEL_METRICS]
        # The reward is one of these two, by whether it gives each image one grid of tokens.
        is_native = reward is not None and reward.size == "native"
        self._tiler = reward if is_native else None
        self._encoder = None if is_native else reward
        if bank is not None:
            self._check_bank(bank)

        self._queue = list(ranks.share(_by_reference(pairs)))
        self._places: dict[Item, int] = {}
        self._last_pair: dict[Item, int] = {}
        self._ends = []  # how many items must have arrived for each pair of the queue
        for number in self._queue:
            for item in items_of(pairs[number]):
                self._places.setdefault(item, len(self._places))
                self._last_pair[item] = number
            self._ends.append(len(self._places))
        self.items = list(self._places)

        self._done = 0
        self._tokens: dict[Item, Tensor] = {}
        self._tiles: dict[Item, Tiled] = {}
        self._pixels: dict[Item, np.ndarray] = {}
        self._shapes: set[Shape] = set()
        # Allocated once: small results that outlive the batches would fragment the heap.
        self._values = {name: np.full(len(pairs), np.nan) for name in metrics}

    def _check_bank(self, bank: Bank) -> None:
        if self._encoder is None or self._pixel_metrics:
            raise ValueError(
                "a bank holds no pixels, which psnr, ssim and the native size need; "
                "give the reference images instead"
            )
        self._encoder.parse([], bank[[self.pairs[0].group]])  # refuses another encoding

    def add(self, batch: Mapping[Item, np.ndarray]) -> None:
        """Takes the next images that could be read. Any that are not in `items` are passed over."""
        own = {item: image for item, image in batch.items() if item in self._places}
        if not own:
            return
        if self._encoder is not None:
            grids = self._encoder.tokenize(list(own.values()))
            self._tokens.update(zip(own, grids, strict=True))
            self._shapes.update(image.shape for image in own.values())
        if self._tiler is not None:
            for item, image in own.items():
                images = Images([image], str(item), self._tiler.value_range)
                device = self._tiler.working_device(images.device)
                [self._tiles[item]] = self._tiler.tiled(images, device)
        if self._pixel_metrics or self._tiler is not None:
            self._pixels.update(own)
        self._score_up_to(1 + max(self._places[item] for item in own))

    def gather(self) -> None:
        """Ends the stream, and brings all scores to the first process. Each must call it."""
        self._score_up_to(len(self.items))
        own = {name: values[self._queue] for name, values in self._values.items()}
        for numbers, scores, shapes in ranks.gather([(self._queue, own, self._shapes)]):
            self._shapes |= shapes
            for name, values in scores.items():
                self._values[name][numbers] = values

    def scores(self) -> Scores:
        """The result, on the first process after `gather`."""
        scored = ~np.isnan(next(iter(self._values.values())))
        if not scored.any():
            raise ValueError("no pair is left whose images could be read")
        note = None if self._encoder is None else shrinking_note(self._encoder, self._shapes)
        return Scores(self._values, scored, note)

    def _score_up_to(self, arrived: int) -> None:
        start = self._done
        self._done = bisect.bisect_right(self._ends, arrived)
        ready = self._queue[start : self._done]
        if self._encoder is not None:
            self._score_tokens(self._encoder, ready)
        for number in ready:
            self._score_at_own_size(number)
            for item in items_of(self.pairs[number]):
                if self._last_pair[item] == number:
                    for held in self._tokens, self._tiles, self._pixels:
                        held.pop(item, None)

    def _reference_grids(self, pair: Pair) -> Sequence[Tensor]:
        if self._bank is not None:
            return cast(Tensor, self._bank[[pair.group]].items).unbind()
        return [self._tokens[item] for item in pair.references if item in self._tokens]

    def _score_tokens(self, reward: Reward, ready: Sequence[int]) -> None:
        references = {
            number: grids
            for number in ready
            if self.pairs[number].generated in self._tokens
            and (grids := self._reference_grids(self.pairs[number]))
        }
        for count, alike in itertools.groupby(references, lambda number: len(references[number])):
            for numbers in in_runs(list(alike), max(1, _GRIDS // count)):
                ours = torch.stack([self._tokens[self.pairs[i].generated] for i in numbers])
                theirs = torch.stack([grid for i in numbers for grid in references[i]])
                scores = reward.score_tokens(ours, theirs.unflatten(0, (len(numbers), count)))
                self._values["cige"][numbers] = scores.numpy()

    def _score_at_own_size(self, number: int) -> None:
        generated = self.pairs[number].generated
        references = [item for item in self.pairs[number].references if item in self._pixels]
        if generated not in self._pixels or not references:
            return
        ours = self._pixels[generated]
        for item in references:
            if self._pixels[item].shape != ours.shape:
                raise ValueError(
                    "psnr, ssim and the native size need images of equal size, but "
                    f"{generated} is {_as_text(ours.shape)} and "
                    f"{item} is {_as_text(self._pixels[item].shape)}"
                )
        if self._tiler is not None:
            theirs = [self._tiles[item] for item in references]
            score = self._tiler.score_tiled([self._tiles[generated]], [theirs]).item()
            if math.isnan(score):  # which would pass for a pair that was skipped
                raise ValueError(f"the tokenizer gave NaN for {generated} or its reference")
            self._values["cige"][number] = score
        for name in self._pixel_metrics:
            try:
                values = [_PIXEL_METRICS[name](ours, self._pixels[item]) for item in references]
            except ValueError as error:
                raise ValueError(f"{generated}: {error}") from error
            self._values[name][number] = fmean(values)


def shrinking_note(reward: Reward, shapes: Iterable[Shape]) -> str | None:
    """A warning if the reward shrinks a side of any of these images to less than half."""
    if isinstance(reward.size, str):
        return None
    height, width = reward.size
    shrunk = [shape for shape in shapes if shape[0] > 2 * height or shape[1] > 2 * width]
    if not shrunk:
        return None
    largest = max(sorted(shrunk), key=math.prod)
    return (
        f"images of up to {_as_text(largest)} are shrunk to {_as_text(reward.size)}, less than "
        "half, which hides fine detail; --size native scores pairs of images at their own size"
    )


def _as_text(shape: Shape) -> str:
    return f"{shape[1]}×{shape[0]}"


def items_of(pair: Pair) -> tuple[Item, ...]:
    """A pair's images, in the order in which they are read."""
    return (*pair.references, pair.generated)


def _by_reference(pairs: Sequence[Pair]) -> list[int]:
    """The pairs' numbers, with those that have the same first reference next to each other."""
    runs: dict[Hashable, list[int]] = {}
    for number, pair in enumerate(pairs):
        runs.setdefault(pair.references[0] if pair.references else pair.group, []).append(number)
    return [number for run in runs.values() for number in run]

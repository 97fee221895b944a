"""The references of a batch, in any accepted form, as one run of images or token grids."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cige_fast.base.checks import FLOATS, as_tensor
from cige_fast.data.images import ImageLike, Images, ImagesLike, Range, Size
from cige_fast.ops.backend import can_wait, to_device
from cige_fast.ops.tokens import TokensLike, as_tokens
from cige_fast.scoring import check_batch_sizes
from cige_fast.tokenizers.tiles import Tiled, Tiling, describe

_FIXED_POINT = 2**40  # scores are summed as whole multiples of its inverse
_BYTE_VALUES = 256
# So many different tokens are never all among the first half of a codebook by chance.
_TELLING_COUNT = 24


@dataclass(frozen=True)
class References:
    """`each` references for each of `samples`, or a list of how many each sample has."""

    items: Images | Tensor
    samples: int
    each: int | list[int]
    encoding: str | None = None  # what made the tokens, if that is known

    @classmethod
    def ragged(
        cls, items: Images | Tensor, counts: list[int], encoding: str | None = None
    ) -> "References":
        """The first `counts[0]` items belong to the first sample, and so on."""
        if 0 in counts:
            raise ValueError(
                f"reference[{counts.index(0)}] is empty; each sample needs one or more"
            )
        return cls(items, len(counts), counts if max(counts, default=1) > 1 else 1, encoding)

    def repeated(self, times: int) -> "References":
        """The counts of so many copies of these samples, one after the other."""
        each = self.each if isinstance(self.each, int) else self.each * times
        return References(self.items, self.samples * times, each)

    def by_sample(self, tiled: Sequence[Tiled]) -> list[Sequence[Tiled]]:
        """Deals out the tiled form of the items to the samples that they belong to."""
        counts = [self.each] * self.samples if isinstance(self.each, int) else self.each
        ends = itertools.accumulate(counts)
        return [tiled[end - count : end] for end, count in zip(ends, counts, strict=True)]

    def average(
        self, score: Callable[[Tensor, Tensor], Tensor], generated: Tensor, tokens: Tensor
    ) -> Tensor:
        """Each sample's mean of `score(grids, references)`, given the items' tokens."""
        check_batch_sizes(generated.shape[0], self.samples)
        if isinstance(self.each, int):
            return score(generated, tokens.reshape(self.samples, self.each, *tokens.shape[-2:]))
        counts = torch.tensor(self.each)
        owners = to_device(torch.repeat_interleave(counts), generated.device)
        scores = score(generated[owners], tokens)
        # Integer sums are the same in any order, and so in any batch.
        parts = torch.stack([(scores.nan_to_num() * _FIXED_POINT).long(), scores.isnan().long()], 1)
        sums = parts.new_zeros((self.samples, *parts.shape[1:])).index_add_(0, owners, parts)
        totals, bad = sums.unbind(1)
        divisors = to_device(counts, generated.device).view(-1, *[1] * (scores.dim() - 1))
        return ((totals // divisors).float() / _FIXED_POINT).masked_fill(bad > 0, torch.nan)


# Images or tokens, one or a sequence of them for each sample, or the entries of a bank.
ReferencesLike = ImagesLike | TokensLike | Sequence[Sequence[ImageLike]] | References


def exact_mean(scores: Tensor) -> Tensor:
    """The mean of each row of float32 [B, n] scores, whatever the other rows and the device."""
    totals = (scores.nan_to_num() * _FIXED_POINT).long().sum(1)
    means = (totals // scores.shape[1]).float() / _FIXED_POINT
    return means.masked_fill(scores.isnan().any(1), torch.nan)


def as_references(given: Any, grid: Size | None, value_range: Range) -> References:
    """A `reference` argument, unread. Tokens must form that `grid`, and need one."""
    if isinstance(given, References):
        return given
    if isinstance(given, Sequence) and len(given) and isinstance(given[0], list | tuple | Tensor):
        given = list(given)
        if all(isinstance(item, list | tuple) for item in given):
            flat = as_references([image for item in given for image in item], grid, value_range)
            if flat.each != 1:
                raise ValueError("reference must hold a list of single images for each sample")
            return References.ragged(flat.items, [len(item) for item in given])
        if all(isinstance(item, Tensor) and _holds_ids(item) for item in given):
            if len({item.shape for item in given}) > 1:
                raise ValueError("reference must hold token grids of one shape")
            given = torch.stack(given)
    if isinstance(given, Tensor | np.ndarray):
        given = as_tensor(given, "reference")
        if _holds_ids(given):
            return _from_tokens(given, grid)
        if given.dim() == 5:
            images = Images(given.flatten(0, 1), "reference", value_range)
            return References(images, samples=given.shape[0], each=given.shape[1])
    images = Images(given, "reference", value_range)
    return References(images, samples=images.count, each=1)


def check_not_pixels(references: References, generated: Images, codebook_size: int | None) -> None:
    """Refuses integer images that have the shape of a token grid, and so were read as tokens.

    Args:
        references: the references of a call.
        generated: its other argument.
        codebook_size: how many codes there are, if the tokenizer has a codebook.
    """
    tokens = references.items
    if not isinstance(tokens, Tensor) or references.encoding or not tokens.numel():
        return
    size = tokens.shape[1], tokens.shape[2]
    same_size = generated.size == size
    three_planes = references.each == 3
    if not (same_size or three_planes) or not can_wait(tokens) or tokens.max() >= _BYTE_VALUES:
        return
    telling = (codebook_size or 0) >= 2 * _BYTE_VALUES and len(tokens.unique()) >= _TELLING_COUNT
    if telling or (same_size and three_planes):
        raise ValueError(
            "reference holds integers other than uint8, so it is read as tokens, but its shape and "
            f"its values of 0 to 255 are those of {describe(size)} images; "
            "convert images to uint8, or give tokens as a list of grids for each sample"
        )


def by_tile(
    tiling: Tiling, samples: Sequence[Sequence[Tiled]], numbers: Sequence[int]
) -> References:
    """The references of each tile of each sample, from the references of each whole sample.

    Args:
        tiling: that of the generated images, which every reference must share.
        samples: for each generated image, its references.
        numbers: each generated image's place in its batch, for the error message.
    """
    grids = []
    counts = []
    for number, references in zip(numbers, samples, strict=True):
        for reference in references:
            if reference.tiling.size != tiling.size:
                raise ValueError(
                    f"size='native' needs pairs of equal size, but generated[{number}] is "
                    f"{describe(tiling.size)} and its reference is "
                    f"{describe(reference.tiling.size)}"
                )
        if not references:
            raise ValueError(f"reference[{number}] is empty; each sample needs one or more")
        stacked = torch.stack([reference.tokens for reference in references], 1)
        grids.append(stacked.flatten(0, 1))
        counts += [len(references)] * len(stacked)
    return References.ragged(torch.cat(grids), counts)


def _from_tokens(given: Tensor, grid: Size | None) -> References:
    if given.shape[-2:] != grid:
        problem = (
            f"its shape {list(given.shape)} does not end in this reward's grid {list(grid or ())}"
        )
        raise ValueError(
            f"reference is {given.dtype}, so it is read as tokens, but "
            f"{problem if grid else 'the native size takes only images'}; "
            "images must be uint8 or floating-point"
        )
    tokens = as_tokens(given, "reference", 1, dims=(3, 4))
    each = tokens.shape[1] if tokens.dim() == 4 else 1
    return References(tokens.flatten(0, -3), samples=tokens.shape[0], each=each)


def _holds_ids(tensor: Tensor) -> bool:
    return tensor.dtype != torch.uint8 and tensor.dtype not in FLOATS

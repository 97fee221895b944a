"""The references of a batch, in any accepted form, as one run of images or token grids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cige_fast.base.checks import FLOATS, as_tensor
from cige_fast.data.images import ImageLike, Images, ImagesLike, Range, Size
from cige_fast.ops.backend import to_device
from cige_fast.ops.tokens import TokensLike, as_tokens
from cige_fast.scoring import check_batch_sizes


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
        if 0 in counts:
            raise ValueError(
                f"reference[{counts.index(0)}] is empty; each sample needs one or more"
            )
        return cls(items, len(counts), counts if max(counts, default=1) > 1 else 1, encoding)

    def repeated(self, times: int) -> "References":
        """The counts of so many copies of these samples, one after the other."""
        each = self.each if isinstance(self.each, int) else self.each * times
        return References(self.items, self.samples * times, each)

    def average(
        self, score: Callable[[Tensor, Tensor], Tensor], generated: Tensor, tokens: Tensor
    ) -> Tensor:
        """Each sample's mean of `score(grids, references)`, given the items' tokens."""
        check_batch_sizes(generated.shape[0], self.samples)
        if isinstance(self.each, int):
            return score(generated, tokens.reshape(self.samples, self.each, *tokens.shape[-2:]))
        counts = torch.tensor(self.each)
        owners, counts = (
            to_device(part, generated.device) for part in (torch.repeat_interleave(counts), counts)
        )
        # Integer sums are the same in any order, and so in any batch.
        scores = score(generated[owners], tokens)
        parts = torch.stack([(scores.nan_to_num() * 2**40).long(), scores.isnan().long()], 1)
        sums = parts.new_zeros((self.samples, *parts.shape[1:])).index_add_(0, owners, parts)
        (totals, bad), counts = sums.unbind(1), counts.view(-1, *[1] * (scores.dim() - 1))
        return ((totals // counts).float() / 2**40).masked_fill(bad > 0, torch.nan)


# Images or tokens, one or several for each sample, or `bank[keys]`.
ReferencesLike = References | TokensLike | ImagesLike | Sequence[Sequence[ImageLike]]


def as_references(given: Any, grid: Size, value_range: Range) -> References:
    if isinstance(given, References):
        return given
    if isinstance(given, list | tuple) and given:
        if all(isinstance(item, list | tuple) for item in given):
            flat = as_references([image for item in given for image in item], grid, value_range)
            if flat.each != 1:
                raise ValueError("reference must hold a list of single images for each sample")
            return References.ragged(flat.items, [len(item) for item in given])
        if all(isinstance(item, Tensor) and _holds_ids(item) for item in given):
            if len({item.shape for item in given}) > 1:
                raise ValueError("reference must hold token grids of one shape")
            given = torch.stack(list(given))
    if isinstance(given, Tensor | np.ndarray):
        given = as_tensor(given, "reference")
        if _holds_ids(given):
            if given.shape[-2:] != grid:
                raise ValueError(
                    f"reference is {given.dtype}, so it is read as tokens, but its shape "
                    f"{list(given.shape)} does not end in this reward's grid {list(grid)}; "
                    "images must be uint8 or floating-point"
                )
            tokens = as_tokens(given, "reference", 1, dims=(3, 4))
            return References(
                tokens.reshape(-1, *grid),
                tokens.shape[0],
                tokens.shape[1] if tokens.dim() == 4 else 1,
            )
        if given.dim() == 5:
            return References(
                Images(given.flatten(0, 1), "reference", value_range), *given.shape[:2]
            )
    images = Images(given, "reference", value_range)
    return References(images, images.count, 1)


def _holds_ids(tensor: Tensor) -> bool:
    return tensor.dtype != torch.uint8 and tensor.dtype not in FLOATS

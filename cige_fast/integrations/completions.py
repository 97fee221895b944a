"""Reading token grids out of a language model's completions."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cige_fast.base.checks import Array
from cige_fast.base.scalars import as_integer
from cige_fast.data.images import Size
from cige_fast.ops.tokens import ID_LIMIT

Ids = Sequence[int] | Array  # one completion, in the model's vocabulary


class Grids(NamedTuple):
    """A batch of completions, as grids of codes."""

    codes: Tensor  # int64 [B, H, W], all 0 for a completion that is not a grid
    valid: Tensor  # bool [B]


class CompletionReader:
    """Reads completions, and notices settings under which none is ever a grid.

    `grid` is the height and width of one; `trainers.trl_tokens` describes the other arguments.
    """

    def __init__(
        self,
        *,
        grid: Size,
        first_id: int,
        end_id: int | Sequence[int] | None,
        row_end_id: int | None,
        codebook_size: int,
        patience: int | None,
    ) -> None:
        self.grid = grid
        self.first_id = as_integer(first_id, "first_id", 0, ID_LIMIT)
        self.codebook_size = as_integer(codebook_size, "codebook_size", 1, ID_LIMIT)
        self.patience = None if patience is None else as_integer(patience, "patience", 1, 2**62)
        ends = np.ravel([] if end_id is None else end_id)
        self.end_ids = [as_integer(one, "end_id", 0, ID_LIMIT) for one in ends]
        self.row_end_id = None
        if row_end_id is not None:
            self.row_end_id = as_integer(row_end_id, "row_end_id", 0, ID_LIMIT)

        height, width = grid
        row_length = width if row_end_id is None else width + 1
        starts = np.arange(height) * row_length
        self._code_places = starts[:, None] + np.arange(width)
        self._row_end_places = starts[:-1] + width
        self._length = int(self._code_places.max()) + 1  # up to the last code
        self._closing_ids = self.end_ids + ([] if row_end_id is None else [row_end_id])
        self._any_valid = False
        self._failures = 0  # completions that were read before the first grid

    def read(self, completions: Sequence[Ids]) -> Grids:
        """The grids of a batch. Until the first valid one, it warns and at last raises an error."""
        batch = [_as_array(ids) for ids in completions]
        faults = [self._fault(ids) for ids in batch]
        valid = np.array([fault is None for fault in faults], bool)
        codes = np.zeros((len(batch), *self.grid), np.int64)
        for sample in np.flatnonzero(valid):
            codes[sample] = batch[sample][self._code_places] - self.first_id
        if valid.any():
            self._any_valid = True
        elif batch and not self._any_valid:
            self._check_settings(batch)
            self._count_failures(len(batch), f"In this batch, the first {faults[0]}")
        return Grids(torch.from_numpy(codes), torch.from_numpy(valid))

    def _fault(self, ids: np.ndarray) -> str | None:
        """Why a completion is not a grid, or None if it is one."""
        return self._layout_fault(ids) or self._code_fault(ids)

    def _layout_fault(self, ids: np.ndarray) -> str | None:
        if len(ids) < self._length or not np.isin(ids[self._length :], self._closing_ids).all():
            height, width = self.grid
            return f"has {len(ids)} ids, where a {height}x{width} grid takes {self._length}"
        if self.row_end_id is not None and (ids[self._row_end_places] != self.row_end_id).any():
            return f"does not end each row with row_end_id={self.row_end_id}"
        return None

    def _code_fault(self, ids: np.ndarray) -> str | None:
        given = ids[self._code_places]
        strays = given[~self._are_codes(given)]
        if len(strays):
            return f"holds the id {strays[0]}, which is not a code under first_id={self.first_id}"
        return None

    def _are_codes(self, ids: np.ndarray) -> np.ndarray:
        in_range = (ids >= self.first_id) & (ids < self.first_id + self.codebook_size)
        return in_range & ~np.isin(ids, self._closing_ids)

    def _check_settings(self, batch: list[np.ndarray]) -> None:
        """Raises an error if the whole batch would be grids under another first_id or an end_id."""
        if not any(self._layout_fault(ids) for ids in batch):
            given = np.stack([ids[self._code_places] for ids in batch])
            fit_a_codebook = 0 < np.ptp(given) < self.codebook_size
            if fit_a_codebook and not self._are_codes(given).any():
                raise ValueError(
                    f"every completion has the shape of a grid, but its ids, from {given.min()} "
                    f"to {given.max()}, are all out of range under first_id={self.first_id}; "
                    "pass the id of code 0 in the model's vocabulary"
                )
        if not self.end_ids and not any(self._fault(ids[:-1]) for ids in batch):
            last = np.unique([ids[-1] for ids in batch])
            if len(last) == 1:
                raise ValueError(
                    f"a completion has {len(batch[0])} ids: every one is a grid followed by the "
                    f"id {last[0]}; if that closes a grid, pass end_id={last[0]}"
                )

    def _count_failures(self, count: int, example: str) -> None:
        is_first = not self._failures
        self._failures += count
        message = (
            f"none of the {self._failures} completions so far is a grid of image tokens, so all "
            f"got the reward 0. {example}. Check first_id, end_id, row_end_id and the trainer's "
            "max_completion_length, or teach the model the format with supervised steps first"
        )
        if self.patience is not None and self._failures >= self.patience:
            raise ValueError(f"{message}; patience=None lets a run go on")
        if is_first:
            warnings.warn(message, stacklevel=4)


def _as_array(ids: Ids) -> np.ndarray:
    array = ids.numpy(force=True) if isinstance(ids, Tensor) else np.asarray(ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError("completion_ids must hold one list of integer ids for each sample")
    return array.astype(np.int64)

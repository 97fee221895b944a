"""Precision and recall by nearest neighbours (Kynkäänniemi et al., 2019), a tile at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from cige_fast.base.checks import Array, as_integer
from cige_fast.base.numerics import fixed_numerics
from cige_fast.metrics.features import as_features, check_widths

NEIGHBOURS = 3
TILE = 2048
# A squared distance from float32 products is off by at most about this share of the two squared
# lengths. What that leaves in doubt is measured again in float64.
ROUNDING = 1e-5


class _Points:
    def __init__(self, features: Tensor, centre: Tensor, scale: float) -> None:
        # Copies of one image would all be in doubt, so they are measured once.
        self.exact, self.copies = _distinct(features)
        self.values = torch.cat(
            [((rows - centre) / scale).float() for rows in self.exact.split(TILE)]
        )
        self.squares, self.scale = self.values.square().sum(1), scale
        self.tiles = [slice(start, start + TILE) for start in range(0, len(self.values), TILE)]

    def screened(self, rows: slice, other: "_Points", columns: slice) -> Tensor:
        """Lower bounds on a tile's squared distances."""
        squares = (1 - ROUNDING) * self.squares[rows, None], (1 - ROUNDING) * other.squares[columns]
        return torch.add(*squares).addmm_(self.values[rows], other.values[columns].T, alpha=-2)

    def measured(self, rows: Tensor, other: "_Points", columns: Tensor) -> Tensor:
        """The squared distances of some pairs, from their differences."""
        parts = (
            ((self.exact[ours].double() - other.exact[theirs]) / self.scale).square().sum(1)
            for ours, theirs in zip(rows.split(32), columns.split(32), strict=True)
        )
        return torch.cat(list(parts))

    def radii(self, k: int) -> Tensor:
        """Each point's squared distance to its kth neighbour, in float64."""
        count, device = len(self.values), self.values.device
        width = min(count, 2 * k + 2)
        bounds = torch.full((count, width), torch.inf, device=device)
        places = torch.zeros((count, width), dtype=torch.int64, device=device)
        for number, rows in enumerate(self.tiles):
            for columns in self.tiles[number:]:
                tile = self.screened(rows, self, columns)
                sides = [(rows, columns, tile), (columns, rows, tile.T)]
                for own, others, seen in sides[: 1 if rows == columns else 2]:
                    least, found = seen.topk(min(width, seen.shape[1]), largest=False, sorted=False)
                    bounds[own], kept = torch.cat([bounds[own], least], 1).topk(
                        width, largest=False
                    )
                    places[own] = torch.cat([places[own], found + others.start], 1).gather(1, kept)
        everyone = torch.arange(count, device=device)
        radii = self._kth(everyone, places, k)
        if width < count:  # where a point that was left out could be nearer, look again
            for row in (bounds[:, -1] < radii).nonzero()[:, 0].tolist():
                near = self.screened(slice(row, row + 1), self, slice(None))[0] <= radii[row]
                radii[row] = self._kth(everyone[row : row + 1], near.nonzero().T, k)[0]
        return radii

    def _kth(self, rows: Tensor, candidates: Tensor, k: int) -> Tensor:
        distances = self.measured(
            rows.repeat_interleave(candidates.shape[1]), self, candidates.flatten()
        )
        distances, order = distances.view(candidates.shape).sort(1)
        passed = (self.copies[candidates.gather(1, order)].cumsum(1) <= k).sum(1, keepdim=True)
        return distances.gather(1, passed)[:, 0]


def _distinct(features: Tensor) -> tuple[Tensor, Tensor]:
    """The rows, with most repeats merged, and how many rows each stands for."""
    order = torch.cat([rows.double().cumsum(1).sum(1) for rows in features.split(TILE)]).argsort()
    pairs = zip(order[1:].split(TILE), order[:-1].split(TILE), strict=True)
    differs = [(features[ours] != features[before]).any(1) for ours, before in pairs]
    starts = torch.cat([differs[0].new_ones(1), *differs]).nonzero()[:, 0]
    if len(starts) == len(features):
        return features, torch.ones_like(order)
    return features[order[starts]], starts.diff(append=starts.new_tensor([len(features)]))


def _inside(
    tile: Tensor,
    points: _Points,
    rows: slice,
    balls: _Points,
    columns: slice,
    radii: Tensor,
    known: Tensor,
) -> Iterator[Tensor]:
    """Those of a tile's points that lie in one of its balls, and are not `known` to already."""
    margins = tile - radii[columns].float()
    open_rows = ((margins.amin(1) <= 0) & (known[rows] == 0)).nonzero()[:, 0]
    margin, nearest = margins[open_rows].min(1)
    ball = nearest + columns.start
    slack = 2 * ROUNDING * (points.squares[rows][open_rows] + balls.squares[ball])
    sure = margin + slack < 0
    yield open_rows[sure] + rows.start
    doubtful = open_rows[~sure]
    row, ball = (tile[doubtful] <= radii[columns]).nonzero().unbind(1)
    row, ball = doubtful[row] + rows.start, ball + columns.start
    yield row[points.measured(row, balls, ball) <= radii[ball]]


def precision_recall(
    generated: Array, reference: Array, k: int = NEIGHBOURS
) -> tuple[float, float]:
    """The shares of generated features within the reference's manifold, and the reverse.

    A set's manifold is the union of balls around its points, each out to its kth neighbour.
    """
    least = as_integer(k, "k", 1, 1000) + 1
    first = as_features(generated, "generated", least)
    second = as_features(reference, "reference", least).to(first.device)
    check_widths(first.shape[1], second.shape[1])
    if first.device.type not in ("cpu", "cuda"):  # others have no float64
        first, second = first.cpu(), second.cpu()
    with fixed_numerics(first.device, "fp32"):
        centre = second[:: -(-len(second) // TILE)].double().mean(0)
        scale = max(float(end.abs()) for part in (first, second) for end in part.aminmax()) or 1
        scale = 2.0 ** math.frexp(scale)[1]  # a power of two, so that ties stay ties
        ours, theirs = (_Points(part, centre, scale) for part in (first, second))
        our_radii, their_radii = ours.radii(k), theirs.radii(k)
        precise, recalled = (torch.zeros_like(part.copies) for part in (ours, theirs))
        for rows in ours.tiles:
            for columns in theirs.tiles:
                tile = ours.screened(rows, theirs, columns)
                for found in _inside(tile, ours, rows, theirs, columns, their_radii, precise):
                    precise[found] = ours.copies[found]
                for found in _inside(tile.T, theirs, columns, ours, rows, our_radii, recalled):
                    recalled[found] = theirs.copies[found]
    return int(precise.sum()) / len(first), int(recalled.sum()) / len(second)

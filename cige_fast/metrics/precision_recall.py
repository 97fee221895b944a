"""Precision and recall by nearest neighbours (Kynkäänniemi et al., 2019), a tile at a time."""

import math

import torch
from torch import Tensor

from cige_fast.base.checks import Array
from cige_fast.base.numerics import fixed_numerics
from cige_fast.base.scalars import as_integer
from cige_fast.metrics.features import as_features, check_widths

NEIGHBOURS = 3
TILE = 2048
# A squared distance from float32 products is off by at most about this share of the two squared
# lengths. What that leaves in doubt is measured again in float64.
ROUNDING = 1e-5


class _Points:
    """A set's features: exact, and also centred and scaled in float32 for quick screening."""

    def __init__(self, features: Tensor, centre: Tensor, scale: float) -> None:
        # Copies of one image would all be in doubt, so they are measured once.
        self.exact, self.copies = _distinct(features)
        self.values = torch.cat(
            [((rows - centre) / scale).float() for rows in self.exact.split(TILE)]
        )
        self.squares = self.values.square().sum(1)
        self.scale = scale
        self.tiles = [slice(start, start + TILE) for start in range(0, len(self.values), TILE)]

    def screened(self, rows: slice, other: "_Points", columns: slice) -> Tensor:
        """Lower bounds on a tile's squared distances."""
        bounds = (1 - ROUNDING) * self.squares[rows, None] + (1 - ROUNDING) * other.squares[columns]
        return bounds.addmm_(self.values[rows], other.values[columns].T, alpha=-2)

    def measured(self, rows: Tensor, other: "_Points", columns: Tensor) -> Tensor:
        """The squared distances of some pairs, from their differences."""
        parts = (
            ((self.exact[ours].double() - other.exact[theirs]) / self.scale).square().sum(1)
            for ours, theirs in zip(rows.split(32), columns.split(32), strict=True)
        )
        return torch.cat(list(parts))

    def radii(self, k: int) -> Tensor:
        """Each point's squared distance to its kth neighbour, in float64."""
        count = len(self.values)
        width = min(count, 2 * k + 2)
        bounds, places = self._shortlists(width)
        everyone = torch.arange(count, device=self.values.device)
        radii = self._kth(everyone, places, k)
        if width < count:  # where a point that was left out could be nearer, look again
            for row in (bounds[:, -1] < radii).nonzero()[:, 0].tolist():
                near = self.screened(slice(row, row + 1), self, slice(None))[0] <= radii[row]
                radii[row] = self._kth(everyone[row : row + 1], near.nonzero().T, k)[0]
        return radii

    def _shortlists(self, width: int) -> tuple[Tensor, Tensor]:
        """For each point, its `width` least lower bounds in order, and whose they are."""
        shape = (len(self.values), width)
        bounds = self.values.new_full(shape, torch.inf)
        places = self.values.new_zeros(shape, dtype=torch.int64)

        def merge(own: slice, others: slice, tile: Tensor) -> None:
            least, found = tile.topk(min(width, tile.shape[1]), largest=False, sorted=False)
            merged = torch.cat([bounds[own], least], 1).topk(width, largest=False)
            bounds[own] = merged.values
            places[own] = torch.cat([places[own], found + others.start], 1).gather(
                1, merged.indices
            )

        for number, rows in enumerate(self.tiles):
            for columns in self.tiles[number:]:
                tile = self.screened(rows, self, columns)
                merge(rows, columns, tile)
                if rows != columns:
                    merge(columns, rows, tile.T)
        return bounds, places

    def _kth(self, rows: Tensor, candidates: Tensor, k: int) -> Tensor:
        """Each row's squared distance to the kth of its candidates, counting their copies."""
        repeated = rows.repeat_interleave(candidates.shape[1])
        distances = self.measured(repeated, self, candidates.flatten())
        distances, order = distances.view(candidates.shape).sort(1)
        copies = self.copies[candidates.gather(1, order)]
        passed = (copies.cumsum(1) <= k).sum(1, keepdim=True)
        return distances.gather(1, passed)[:, 0]


def _distinct(features: Tensor) -> tuple[Tensor, Tensor]:
    """The rows, with most repeats merged, and how many rows each stands for."""
    # Equal rows have equal checksums, so sorting by those brings them together.
    order = torch.cat([rows.double().cumsum(1).sum(1) for rows in features.split(TILE)]).argsort()
    pairs = zip(order[1:].split(TILE), order[:-1].split(TILE), strict=True)
    differs = [(features[ours] != features[before]).any(1) for ours, before in pairs]
    starts = torch.cat([differs[0].new_ones(1), *differs]).nonzero()[:, 0]
    if len(starts) == len(features):
        return features, torch.ones_like(order)
    return features[order[starts]], starts.diff(append=starts.new_tensor([len(features)]))


class _Coverage:
    """Which of some points lie within the balls around others."""

    def __init__(self, points: _Points, centres: _Points, k: int) -> None:
        self.points = points
        self.centres = centres
        self.radii = centres.radii(k)
        self.inside = torch.zeros_like(points.copies, dtype=torch.bool)

    def add(self, tile: Tensor, rows: slice, columns: slice) -> None:
        """Takes in the lower bounds from the points in `rows` to the centres in `columns`."""
        margins = tile - self.radii[columns].float()
        undecided = ((margins.amin(1) <= 0) & ~self.inside[rows]).nonzero()[:, 0]
        margin, nearest = margins[undecided].min(1)
        squares = self.points.squares[rows][undecided] + self.centres.squares[columns][nearest]
        sure = margin + 2 * ROUNDING * squares < 0
        self.inside[undecided[sure] + rows.start] = True

        doubtful = undecided[~sure]
        row, column = (tile[doubtful] <= self.radii[columns]).nonzero().unbind(1)
        point = doubtful[row] + rows.start
        centre = column + columns.start
        distances = self.points.measured(point, self.centres, centre)
        self.inside[point[distances <= self.radii[centre]]] = True

    def share(self) -> float:
        """The share of the points, with their copies, that have been found inside."""
        return int(self.points.copies[self.inside].sum()) / int(self.points.copies.sum())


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
        first = first.cpu()
        second = second.cpu()
    with fixed_numerics(first.device, "fp32"):
        centre = second[:: math.ceil(len(second) / TILE)].double().mean(0)
        scale = max(float(end.abs()) for part in (first, second) for end in part.aminmax()) or 1
        scale = 2.0 ** math.frexp(scale)[1]  # a power of two, so that ties stay ties
        ours = _Points(first, centre, scale)
        theirs = _Points(second, centre, scale)
        precision = _Coverage(ours, theirs, k)
        recall = _Coverage(theirs, ours, k)
        for rows in ours.tiles:
            for columns in theirs.tiles:
                tile = ours.screened(rows, theirs, columns)
                precision.add(tile, rows, columns)
                recall.add(tile.T, columns, rows)
    return precision.share(), recall.share()

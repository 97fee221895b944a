"""The Fréchet distance between Gaussians that are fitted to two sets of features."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cige_fast.base import storage
from cige_fast.base.checks import Array
from cige_fast.metrics.features import as_features, check_widths
from cige_fast.ops.backend import in_float64

FORMAT_VERSION = 1
_ROWS = 1024  # of the features, in float64 at once


@dataclass(frozen=True, eq=False)
class Statistics:
    """A mean and a covariance `root.T @ root`, in float64 on the CPU.

    `backbone` names the network whose `features` they are of. Either may be unknown, as in a file
    that another tool wrote.
    """

    mean: Tensor
    root: Tensor
    backbone: str | None = None
    features: Tensor | None = None

    @classmethod
    def of(cls, features: Array, backbone: str | None = None, name: str = "features") -> Self:
        """The statistics of [N, D] features, which an error calls `name`."""
        features = as_features(features, name)
        count, width = features.shape
        parts = features.split(_ROWS)
        mean = torch.stack([in_float64(rows).sum(0) for rows in parts]).sum(0) / count
        centred = ((in_float64(rows) - mean) / (count - 1) ** 0.5 for rows in parts)
        if count <= width:
            root = torch.cat(list(centred))
        else:
            covariance = mean.new_zeros(width, width)
            for rows in centred:
                covariance += _products(rows.T, rows.T)
            root = _root(covariance)
        return cls(mean.cpu(), root.cpu(), backbone, features)

    def distance(self, other: Self) -> float:
        """The Fréchet distance between the two Gaussians."""
        check_widths(len(self.mean), len(other.mean))
        apart = (self.mean - other.mean).square().sum()
        spreads = self.root.square().sum() + other.root.square().sum()
        # The trace of (Σ₁Σ₂)^½ is the sum of the singular values of one root times the other.
        shorter, longer = sorted((self.root, other.root), key=len)
        cross = _products(shorter, longer)
        # Their squares are quicker to find, but the root of a small one magnifies its rounding.
        squares = torch.from_numpy(np.linalg.eigvalsh(_products(cross, cross).numpy())).clamp_min(0)
        values = squares.sqrt()
        doubt = ((squares + 1e-15 * squares[-1:]).sqrt() - values).sum()
        if doubt > 1e-5 * (apart + spreads - 2 * values.sum()):
            values = torch.linalg.svdvals(cross)
        return float(apart + (spreads - 2 * values.sum()).clamp_min(0))

    def save(self, path: storage.PathLike) -> None:
        """As `mu` and `sigma` in an .npz file, which other FID tools read too."""
        arrays: dict[str, Any] = {"mu": self.mean, "sigma": self.root.T @ self.root}
        arrays["format_version"] = FORMAT_VERSION
        if self.backbone is not None:
            arrays["backbone"] = self.backbone
        if self.features is not None:
            arrays["features"] = self.features.float().cpu()
        with storage.replacing(path) as temporary, temporary.open("wb") as file:
            np.savez(file, **arrays)

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """From an .npz file with `mu` and `sigma`, ours or another tool's."""
        try:
            with np.load(path, allow_pickle=False) as file:
                if file.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
                    raise ValueError("it is of a later format; upgrade cige_fast")
                mean = file["mu"].astype(np.float64)
                covariance = file["sigma"].astype(np.float64)
                backbone = file.get("backbone")
                features = file.get("features")
            if mean.ndim != 1 or covariance.shape != (mean.size, mean.size) or not mean.size:
                raise ValueError("mu and sigma must have the shapes [D] and [D, D]")
            if not (np.isfinite(mean).all() and np.isfinite(covariance).all()):
                raise ValueError("it holds NaN or infinity")
            if np.abs(covariance - covariance.T).max() > 1e-4 * np.abs(covariance).max():
                raise ValueError("sigma is not symmetric")
            root = _root(torch.from_numpy(covariance))
        except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"cannot read statistics from {path}: {error}") from error
        if features is not None:
            features = as_features(features, f"the features in {path}")
        return cls(
            mean=torch.from_numpy(mean),
            root=root,
            backbone=None if backbone is None else str(backbone),
            features=features,
        )


def arrays_in(path: Path) -> set[str]:
    """The names in an .npz file; none for anything else."""
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return set()
    with zipfile.ZipFile(path) as file:
        return {name.removesuffix(".npy") for name in file.namelist()}


def _products(rows: Tensor, others: Tensor) -> Tensor:
    """`rows @ others.T`. On a CPU NumPy's is the faster, and halves the work if they are one."""
    return torch.from_numpy(rows.numpy() @ others.numpy().T) if rows.is_cpu else rows @ others.T


def _root(covariance: Tensor) -> Tensor:
    """The [rank, D] matrix for which `root.T @ root` is the covariance."""
    upper, failed = torch.linalg.cholesky_ex(covariance, upper=True)
    if not failed and (upper.diagonal().square() > 1e-10 * covariance.diagonal()).all():
        return upper
    values, vectors = torch.linalg.eigh(covariance)
    if values[0] < -1e-4 * values[-1]:
        raise ValueError("sigma is not a covariance matrix: it has a negative eigenvalue")
    kept = values > max(1e-14 * values[-1], -values[0])  # the rest is rounding
    return values[kept, None].sqrt() * vectors.T[kept]


def frechet_distance(features_a: Array, features_b: Array) -> float:
    """Between two [N, D] tensors or arrays, with N >= 2. With Inception's features it is FID."""
    ours = Statistics.of(features_a, name="features_a")
    return ours.distance(Statistics.of(features_b, name="features_b"))

"""What the lookup's back ends need to know of a codebook's shape in space."""

import math

import numpy as np
import torch
from torch import Tensor

MAX_AXES = 32
_SAMPLE = 2048  # the most codes from which the axes are estimated


def unit(vectors: Tensor) -> Tensor:
    """Rows scaled to length 1; a zero row stays zero."""
    lengths = vectors.square().sum(1, keepdim=True).sqrt()
    return vectors / lengths.masked_fill(lengths == 0, 1)


def distinct(vectors: Tensor) -> Tensor:
    """The lowest id of each distinct row, ascending."""
    rows = (vectors + 0.0).numpy()  # -0 becomes 0
    as_bytes = rows.view(f"V{rows.shape[1] * rows.itemsize}")  # each row as one value
    _, first = np.unique(as_bytes, return_index=True)
    return torch.from_numpy(np.sort(first))


def principal_axes(centred: Tensor) -> Tensor:
    """[D, at most MAX_AXES] orthonormal columns. Any would be right; leading ones prune best."""
    sample = centred[:: math.ceil(len(centred) / _SAMPLE)]
    sample = sample / sample.abs().max().clamp_min(1e-300)
    dim = sample.shape[1]
    generator = torch.Generator().manual_seed(0)
    axes = torch.randn(dim, min(dim, MAX_AXES + 8), dtype=torch.float64, generator=generator)
    for _ in range(3):  # subspace iteration: the cost is linear in D
        axes = torch.linalg.qr(sample.T @ (sample @ axes)).Q
    projected = sample @ axes
    largest_first = torch.linalg.eigh(projected.T @ projected).eigenvectors.flip(1)
    return (axes @ largest_first)[:, :MAX_AXES].contiguous()


def kd_order(points: Tensor, leaf: int = 8) -> Tensor:
    """An order in which each aligned run of `leaf` times a power of two rows is a kd-tree node."""
    size = len(points)
    run = leaf << ((size - 1) // leaf).bit_length()
    values = (points / points.abs().max().clamp_min(1e-300)).float().numpy()
    order = np.arange(size)
    while run > leaf:
        whole = size // run * run
        full_nodes = order[:whole].reshape(-1, run)
        last_node = order[None, whole:]
        for nodes in full_nodes, last_node:  # views, so sorting them sorts `order`
            if nodes.size:
                axis = values[nodes].var(1).argmax(1)
                ranks = values[nodes, axis[:, None]].argsort(1)
                nodes[:] = np.take_along_axis(nodes, ranks, 1)
        run //= 2
    return torch.from_numpy(order)

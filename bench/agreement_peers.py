"""The peers as similarities over a set of images, which compute each image's features once.

A set has many more pairs than images, so this is far quicker than calling a package on each pair.
`checked` holds the two ways against each other.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from bench.perceptual_peers import Peer, channels_last
from cige_fast.data.files import read_any
from cige_fast.studies.people import Similarity

# Takes [N, 3, H, W] images in [0, 1] and [P, 2] places among them, and gives [P] similarities.
OverSet = Callable[[Tensor, Tensor], Tensor]
BATCH = 8
CHECKED_PAIRS = 3  # of each set
DISTS_CONSTANT = 1e-6  # which the package adds above and below each of its fractions


def checked(over_set: OverSet, peer: Peer) -> Similarity:
    """`over_set` on files. It fails unless `peer` gives the same values for a few of the pairs."""

    @torch.inference_mode()
    def similarity(files: Sequence[Path], places: np.ndarray) -> np.ndarray:
        pixels = torch.from_numpy(np.stack([read_any(file) for file in files]))
        images = pixels.permute(0, 3, 1, 2) / 255
        pairs = torch.from_numpy(places)
        values = over_set(images, pairs)
        some = torch.linspace(0, len(pairs) - 1, CHECKED_PAIRS).long()
        expected = peer(images[pairs[some, 0]], images[pairs[some, 1]])
        torch.testing.assert_close(values[some], expected, rtol=0, atol=1e-4, check_dtype=False)
        return values.numpy()

    return similarity


def pair_by_pair(peer: Peer) -> OverSet:
    """For a peer that has no features to keep."""

    def over_set(images: Tensor, pairs: Tensor) -> Tensor:
        batches = tqdm(pairs.split(BATCH), disable=None)
        return torch.cat([peer(images[batch[:, 0]], images[batch[:, 1]]) for batch in batches])

    return over_set


def dino_over_set(embed: Callable[[Tensor], Tensor]) -> OverSet:
    """The cosine of the class tokens."""

    def over_set(images: Tensor, pairs: Tensor) -> Tensor:
        tokens = torch.cat([embed(batch) for batch in tqdm(images.split(BATCH), disable=None)])
        return (tokens[pairs[:, 0]] * tokens[pairs[:, 1]]).sum(1)

    return over_set


def lpips_over_set(network: nn.Module) -> OverSet:
    """LPIPS is a squared distance, once each channel is scaled by the root of its weight."""

    def embed(images: Tensor) -> Tensor:
        maps = network.net(network.scaling_layer(channels_last(2 * images - 1)))
        parts = []
        for features, head in zip(maps, network.lins, strict=True):
            weights = head.model[-1].weight / features[0, 0].numel()
            parts.append((F.normalize(features, eps=1e-10) * weights.sqrt()).flatten(1))
        return torch.cat(parts, 1)

    def over_set(images: Tensor, pairs: Tensor) -> Tensor:
        vectors = torch.cat([embed(batch) for batch in images.split(BATCH)])
        products = torch.zeros(len(images), len(images), dtype=torch.float64)
        for part in vectors.split(2**14, dim=1):
            products += part @ part.T
        first, second = pairs.T
        return 2 * products[first, second] - products[first, first] - products[second, second]

    return over_set


def dists_over_set(network: nn.Module) -> OverSet:
    """DISTS needs only each channel's means and its covariances between the images.

    One stage's maps are held at a time, which takes 17 MB for each image of 256 px.
    """
    total = network.alpha.sum() + network.beta.sum()
    alphas = (network.alpha.flatten() / total).split(network.chns)
    betas = (network.beta.flatten() / total).split(network.chns)
    stages = [getattr(network, f"stage{number}") for number in range(1, 6)]

    def over_set(images: Tensor, pairs: Tensor) -> Tensor:
        likeness = _dists_stage(list(images), pairs, alphas[0], betas[0])
        maps = list((images - network.mean) / network.std)
        for stage, alpha, beta in zip(stages, alphas[1:], betas[1:], strict=True):
            for number in tqdm(range(len(maps)), disable=None):
                maps[number] = stage(channels_last(maps[number][None]))[0].contiguous()
            likeness += _dists_stage(maps, pairs, alpha, beta)
        return likeness - 1

    return over_set


def _dists_stage(maps: list[Tensor], pairs: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    """One stage's weighted sum of texture and structure terms, from each image's [C, H, W] map."""
    first, second = pairs.T
    likeness = torch.zeros(len(pairs), dtype=torch.float64)
    for channel in range(len(alpha)):
        values = torch.stack([one[channel] for one in maps]).flatten(1)
        means = values.mean(1)
        values -= means[:, None]
        covariances = values @ values.T / values.shape[1]
        texture = _likeness(torch.outer(means, means), first, second)
        structure = _likeness(covariances, first, second)
        likeness += alpha[channel] * texture + beta[channel] * structure
    return likeness


def _likeness(products: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """2xy / (x² + y²) for each pair, from the [N, N] products of the images' statistics."""
    squares = products.diagonal()
    above = 2 * products[first, second] + DISTS_CONSTANT
    return above / (squares[first] + squares[second] + DISTS_CONSTANT)

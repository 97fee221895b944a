"""The definitions by brute force, sharing no code with the package."""

import math
from collections import Counter

import numba
import numpy as np
import torch


def blocks_of(grid, n):
    grid = np.asarray(grid)
    return [
        tuple(grid[y : y + n, x : x + n].ravel().tolist())
        for y in range(grid.shape[0] - n + 1)
        for x in range(grid.shape[1] - n + 1)
    ]


@numba.njit
def _hits(blocks, split, counts, needed):
    hits, df = np.zeros((2, len(blocks))), np.ones(len(blocks))
    for k in range(len(blocks)):
        for j in range(len(blocks)):
            equal = 0
            for position in range(blocks.shape[1]):
                equal += blocks[k, position] == blocks[j, position]
            if equal >= needed:
                hits[int(j >= split), k] += 1
                df[k] = max(df[k], counts[j])
    return hits, df


def corpus_counts(corpus, n):
    return Counter(block for grid in corpus for block in set(blocks_of(grid, n)))


def cige(generated, references, corpus, n=2, beta=0.25, tf="count"):
    counts = corpus_counts(corpus, n)
    needed = min(n * n, math.floor(beta * n * n + 1e-9) + 1)
    scores = []
    for reference in references:
        ours = blocks_of(generated, n)
        both = ours + blocks_of(reference, n)
        hits, df = _hits(np.array(both), len(ours), np.array([counts[b] for b in both]), needed)
        frequency = {"count": hits, "log": np.log(1 + hits), "binary": hits > 0}[tf]
        a, b = frequency * np.log(len(corpus) / df) / np.sqrt(hits.sum(0))
        norms = np.linalg.norm(a) * np.linalg.norm(b)
        scores.append(a @ b / norms if norms else 0.0)
    return float(np.mean(scores))


def inexact(ids, latents, vectors, metric="l2"):
    """Which ids break the definition of an exact lookup. Works on the latents' device."""
    latents, vectors = latents.double(), vectors.to(latents.device, torch.float64)
    if metric == "cosine":
        latents, vectors = (
            torch.nan_to_num(x / x.norm(dim=1, keepdim=True)) for x in (latents, vectors)
        )
    groups = vectors.unique(dim=0, return_inverse=True)[1]
    every = torch.arange(len(vectors), device=latents.device)
    lowest = torch.full_like(every, len(vectors)).scatter_reduce(0, groups, every, "amin")[groups]
    wrong = []
    for part, chosen in zip(
        latents.split(1024), ids.to(latents.device).long().split(1024), strict=True
    ):
        distances = torch.cdist(part, vectors, compute_mode="donot_use_mm_for_euclid_dist").square()
        allowed = (1 + 1e-4) * distances.amin(1) + 1e-10 * (part - vectors.mean(0)).square().sum(1)
        wrong.append(
            (distances.gather(1, chosen[:, None])[:, 0] > allowed) | (lowest[chosen] != chosen)
        )
    return torch.cat(wrong)

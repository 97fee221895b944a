"""CIGE of token grids."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from cige_fast.base.choices import Backend, TermFrequency
from cige_fast.index import Index
from cige_fast.ops.backend import can_wait, to_device
from cige_fast.ops.score import ScoreSettings, match_threshold, reference_hits, score, tf_form
from cige_fast.ops.tokens import TokensLike, as_tokens, check_ids


def score_settings(index: Index, beta: float, tf: TermFrequency) -> ScoreSettings:
    """The settings of scores under that index, once `beta` and `tf` are checked."""
    return ScoreSettings(
        documents=index.documents,
        id_limit=index.id_limit,
        n=index.n,
        threshold=match_threshold(beta, index.n),
        form=tf_form(tf),
    )


def score_tokens(
    generated: TokensLike,
    reference: TokensLike,
    index: Index,
    beta: float = 0.25,
    tf: TermFrequency = "log",
    backend: Backend = "auto",
    *,
    check: bool = True,
) -> Tensor:
    """Scores [B, H, W] tokens against [B, H', W'], or against m references each, [B, m, H', W'].

    Returns float32 [B] on the device of `generated`. An id out of range is an error. With
    `check=False`, under `torch.compile` and during CUDA graph capture its sample scores NaN
    instead, and the call never waits for the GPU.
    """
    if not isinstance(index, Index):
        raise TypeError(f"index must be an Index, not {type(index).__name__}; see Index.load")
    settings = score_settings(index, beta, tf)
    generated = as_tokens(generated, "generated", index.n)
    reference = as_tokens(reference, "reference", index.n, dims=(3, 4))
    check_batch_sizes(generated.shape[0], reference.shape[0])
    if reference.dim() == 3:
        reference = reference[:, None]
    if reference.shape[1] == 0:
        raise ValueError("reference holds no grid for each sample: its shape is [B, 0, H, W]")
    reference = to_device(reference, generated.device)
    scores = score(generated, reference, index.table, settings, backend)
    if check and has_nan(scores):
        check_ids(generated, "generated", index.id_limit)
        check_ids(reference, "reference", index.id_limit)
    return scores


def agreement(
    generated: Tensor, reference: Tensor, index: Index, beta: float
) -> tuple[Tensor, Tensor]:
    """For each token of two [H, W] grids, from 0 to 1, how well the other grid has its blocks.

    A block's agreement is the smaller of its hits in the two grids over the larger.
    """
    n = index.n
    hits = reference_hits((generated, reference), index.table, n, match_threshold(beta, n)).hits
    of_blocks = hits.amin(0) / hits.amax(0)
    height, width = generated.shape
    split = (height - n + 1) * (width - n + 1)
    ours = _mean_over_blocks(of_blocks[:split], generated, n)
    theirs = _mean_over_blocks(of_blocks[split:], reference, n)
    return ours, theirs


def _mean_over_blocks(of_blocks: Tensor, grid: Tensor, n: int) -> Tensor:
    """From a value for each block of a grid, each token's mean over the blocks that hold it."""
    of_places = of_blocks.expand(n * n, -1)
    sums = F.fold(of_places, grid.shape, n)
    covers = F.fold(torch.ones_like(of_places), grid.shape, n)
    return (sums / covers)[0].to(grid.device, torch.float32)


def check_batch_sizes(generated: int, reference: int) -> None:
    """Refuses batches that have unequal numbers of samples."""
    if generated != reference:
        raise ValueError(
            f"unequal batch sizes: generated has {generated} samples and reference has {reference}"
        )


def has_nan(scores: Tensor) -> bool:
    """Whether any score is NaN. It waits for a GPU, and is False where the host may not."""
    return can_wait(scores) and math.isnan(scores.cpu().numpy().sum())

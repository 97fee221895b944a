"""Fuzzy block counts and their TF-IDF cosine."""

import math
import numbers
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from cige_fast.ops import block_hash, frequency
from cige_fast.ops.backend import buffer, choose, cpp, in_float64, kernels, register
from cige_fast.ops.frequency import FrequencyTable

TermFrequency = Literal["count", "log", "binary"]
FORMS: tuple[str, ...] = get_args(TermFrequency)  # the kernels take a form's position


def match_threshold(beta: Any, n: int) -> int:
    """How many equal tokens make two blocks match."""
    if isinstance(beta, bool) or not isinstance(beta, numbers.Real):
        raise TypeError(f"beta must be a number, not {type(beta).__name__}")
    if not 0 <= float(beta) < 1:
        raise ValueError(f"beta must lie in [0, 1), not {beta}")
    return min(n * n, math.floor(float(beta) * n * n + 1e-9) + 1)


def tf_form(tf: str) -> int:
    if tf not in FORMS:
        raise ValueError(f"tf must be one of {FORMS}, not {tf!r}")
    return FORMS.index(tf)


def reference_hits(
    grids: tuple[Tensor, Tensor], table: FrequencyTable, n: int, threshold: int
) -> tuple[Tensor, Tensor]:
    """For the blocks of both grids, by comparing all with all: their hits in each grid, and df."""
    parts = [block_hash.blocks(grid, n).flatten(0, 1) for grid in grids]
    blocks, split = torch.cat(parts).T.contiguous(), len(parts[0])
    keys = torch.cat([block_hash.reference(grid, n).flatten() for grid in grids])
    counts = frequency.reference(keys, table)
    hits, df = [], []
    for some in blocks.split(max(1, 2**20 // len(keys)), dim=1):
        matches = (some[:, :, None] == blocks[:, None]).sum(0, dtype=torch.uint8) >= threshold
        hits.append(torch.stack([matches[:, :split].sum(1), matches[:, split:].sum(1)]))
        df.append((matches * counts).amax(1))
    return in_float64(torch.cat(hits, 1)), in_float64(torch.cat(df))


def reference_pair(
    grids: tuple[Tensor, Tensor],
    table: FrequencyTable,
    documents: int,
    n: int,
    threshold: int,
    form: int,
) -> Tensor:
    h, df = reference_hits(grids, table, n, threshold)
    idf = (documents / df.clamp_min(1)).log()
    ours, theirs = (h, h.log1p(), h.sign())[form] * idf / h.sum(0).sqrt()
    norms = ours.norm() * theirs.norm()
    return torch.where(norms == 0, 0, ours @ theirs / norms).clamp(0, 1)


def _empty(generated: Tensor, *_: Any) -> Tensor:
    return generated.new_empty(generated.shape[0], dtype=torch.float32)


def _score(
    generated: Tensor,
    reference: Tensor,
    handle: str,
    documents: int,
    id_limit: int,
    n: int,
    threshold: int,
    form: int,
    backend: str,
) -> Tensor:
    """int64 [B, H, W] against [B, m, H', W'] -> float32 [B]; NaN where an id is out of range."""
    table, device = FrequencyTable.find(handle), generated.device
    backend = choose(backend, device)
    if not len(generated):
        return _empty(generated)
    settings = documents, id_limit, n, threshold, form
    if backend == "triton":
        return kernels("score").score(generated, reference, table.for_triton(device), *settings)
    if backend == "cpp":
        grids = buffer(generated), buffer(reference)
        scores = cpp().score(*grids, table.for_cpp(), *settings, torch.get_num_threads())
        return torch.from_numpy(scores).to(device)
    scores = _empty(generated)
    for sample, (ours, others) in enumerate(zip(generated, reference, strict=True)):
        pairs = [
            reference_pair((ours, other), table, documents, n, threshold, form) for other in others
        ]
        valid = all(((grids >= 0) & (grids < id_limit)).all() for grids in (ours, others))
        scores[sample] = torch.stack(pairs).mean().float() if valid else math.nan
    return scores


score = register("score", _score, _empty)

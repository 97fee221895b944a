"""Fuzzy block counts and their TF-IDF cosine."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from cige_fast.base.choices import TermFrequency
from cige_fast.base.scalars import check_choice
from cige_fast.ops import block_hash, frequency
from cige_fast.ops.backend import buffer, choose, cpp, in_float64, kernels, register
from cige_fast.ops.frequency import FrequencyTable

FORMS: tuple[str, ...] = get_args(TermFrequency)  # the kernels take a form's position


class ScoreSettings(NamedTuple):
    """What a score depends on besides the grids and the table, as in csrc/ops.h."""

    documents: int  # how many images the corpus has
    id_limit: int  # every token id must be below it
    n: int  # the side of a block
    threshold: int  # how many equal tokens make two blocks match
    form: int  # the term frequency's position in FORMS


# (generated, reference, table, settings, backend) -> each sample's result
PairOp = Callable[[Tensor, Tensor, FrequencyTable, ScoreSettings, str], Tensor]


def match_threshold(beta: float, n: int) -> int:
    """How many equal tokens make two blocks match."""
    if isinstance(beta, bool) or not isinstance(beta, numbers.Real):
        raise TypeError(f"beta must be a number, not {type(beta).__name__}")
    if not 0 <= float(beta) < 1:
        raise ValueError(f"beta must lie in [0, 1), not {beta}")
    return min(n * n, math.floor(float(beta) * n * n + 1e-9) + 1)


def tf_form(tf: str) -> int:
    """A term frequency's position in FORMS, once its name is checked."""
    check_choice(tf, "tf", FORMS)
    return FORMS.index(tf)


class Matches(NamedTuple):
    """What matches each block of two grids, in float64. The first grid's blocks come first."""

    hits: Tensor  # [2, blocks]: how many blocks of each grid match it
    df: Tensor  # [blocks]: the highest count in the corpus among those


class Terms(NamedTuple):
    """Each block of two grids as a term of their cosine, in float64."""

    hits: Tensor  # [2, blocks]
    idf: Tensor  # [blocks]
    ours: Tensor  # [blocks]: its weight in the generated grid
    theirs: Tensor  # [blocks]: its weight in the reference


def reference_hits(
    grids: tuple[Tensor, Tensor], table: FrequencyTable, n: int, threshold: int
) -> Matches:
    """The matches of two [H, W] grids, by comparing every block with every other."""
    ours, theirs = (block_hash.blocks(grid, n).flatten(0, 1) for grid in grids)
    blocks = torch.cat([ours, theirs]).T.contiguous()
    split = len(ours)
    keys = torch.cat([block_hash.reference(grid, n).flatten() for grid in grids])
    counts = frequency.reference(keys, table)
    hits = []
    df = []
    for some in blocks.split(max(1, 2**20 // len(keys)), dim=1):
        matches = (some[:, :, None] == blocks[:, None]).sum(0, dtype=torch.uint8) >= threshold
        hits.append(torch.stack([matches[:, :split].sum(1), matches[:, split:].sum(1)]))
        df.append((matches * counts).amax(1))
    return Matches(hits=in_float64(torch.cat(hits, 1)), df=in_float64(torch.cat(df)))


def term_frequency(hits: Tensor, form: int) -> Tensor:
    """The weight of so many hits, under the term frequency at that position in FORMS."""
    if FORMS[form] == "log":
        return hits.log1p()
    if FORMS[form] == "binary":
        return hits.sign()
    return hits


def reference_terms(
    grids: tuple[Tensor, Tensor], table: FrequencyTable, settings: ScoreSettings
) -> Terms:
    """The terms of a generated [H, W] grid and its reference."""
    hits, df = reference_hits(grids, table, settings.n, settings.threshold)
    idf = (settings.documents / df.clamp_min(1)).log()
    ours, theirs = term_frequency(hits, settings.form) * idf / hits.sum(0).sqrt()
    return Terms(hits=hits, idf=idf, ours=ours, theirs=theirs)


def cosine(ours: Tensor, theirs: Tensor) -> Tensor:
    """The cosine of two vectors of weights; 0 if either is all zeros."""
    norms = ours.norm() * theirs.norm()
    return torch.where(norms == 0, 0, ours @ theirs / norms).clamp(0, 1)


def reference_pair(
    grids: tuple[Tensor, Tensor], table: FrequencyTable, settings: ScoreSettings
) -> Tensor:
    """The float64 score of a generated [H, W] grid against one reference."""
    terms = reference_terms(grids, table, settings)
    return cosine(terms.ours, terms.theirs)


def pair_op(name: str, one_pair: Callable[..., Tensor], empty: Callable[..., Tensor]) -> PairOp:
    """Registers an op on int64 [B, H, W] grids and their [B, m, H', W'] references.

    It gives each sample's float32 mean over its references, or NaN if an id is out of range.

    Args:
        name: of the op in the C++ extension, and of its module and launcher among the kernels.
        one_pair: its reference, for one pair of grids.
        empty: gives an unfilled result, from the generated grids.
    """

    def op(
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
        table = FrequencyTable.find(handle)
        device = generated.device
        backend = choose(backend, device)
        if not len(generated):
            return empty(generated)
        settings = ScoreSettings(documents, id_limit, n, threshold, form)
        if backend == "triton":
            kernel = getattr(kernels(name), name)
            return kernel(generated, reference, table.for_triton(device), settings)
        if backend == "cpp":
            grids = buffer(generated), buffer(reference)
            out = getattr(cpp(), name)(*grids, table.for_cpp(), *settings, torch.get_num_threads())
            return torch.from_numpy(out).to(device)
        out = empty(generated)
        for sample, (ours, others) in enumerate(zip(generated, reference, strict=True)):
            pairs = [one_pair((ours, other), table, settings) for other in others]
            valid = all(((grids >= 0) & (grids < id_limit)).all() for grids in (ours, others))
            out[sample] = torch.stack(pairs).mean(0).float() if valid else math.nan
        return out

    registered = register(name, op, empty)

    def call(
        generated: Tensor,
        reference: Tensor,
        table: FrequencyTable,
        settings: ScoreSettings,
        backend: str,
    ) -> Tensor:
        # A registered op takes only tensors and scalars.
        return registered(generated, reference, table.handle, *settings, backend)

    return call


def _empty(generated: Tensor, *_: Any) -> Tensor:
    return generated.new_empty(generated.shape[0], dtype=torch.float32)


score = pair_op("score", reference_pair, _empty)

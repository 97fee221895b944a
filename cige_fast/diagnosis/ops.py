"""Each op on each back end of this machine, against its reference."""

import importlib.util
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cige_fast.base.choices import Backend
from cige_fast.data.images import Pixels
from cige_fast.diagnosis.first_use import CPU, built_in_pair
from cige_fast.index import Index
from cige_fast.ops.backend import choose, cpp
from cige_fast.ops.block_hash import block_hash
from cige_fast.ops.credit import credit
from cige_fast.ops.score import score
from cige_fast.scoring import score_settings
from cige_fast.tokenizers.loading import load_shipped

SIZE = 256, 256
TIMED_CALLS = 3


class Target(NamedTuple):
    """A back end, the device that it runs on and, for C++, its instruction set."""

    backend: Backend
    device: torch.device
    instruction_set: str | None = None

    @property
    def name(self) -> str:
        """What a report calls it."""
        return f"{self.backend} ({self.instruction_set or self.device})"


class Outcome(NamedTuple):
    """What went wrong, if anything did, and else the time of a call on two images."""

    problem: str | None
    seconds: float = 0


class _Trial(NamedTuple):
    op: Callable[[Tensor, Backend], Tensor]
    given: Tensor
    tolerance: float = 0  # as a share of the largest expected value


def targets(device: torch.device) -> list[Target]:
    """C++ with each instruction set that the processor has, and Triton if it serves `device`."""
    found = [Target("cpp", CPU, name) for name in cpp().variants()]
    if importlib.util.find_spec("triton") and choose("auto", device) == "triton":
        found.append(Target("triton", device))
    return found


def check_ops(target: Target) -> dict[str, Outcome]:
    """The outcome of each op. No other thread may use the C++ ops meanwhile."""
    before = cpp().variant()
    cpp().use_variant(target.instruction_set or before)
    try:
        return {name: _run(trial, target) for name, trial in _trials().items()}
    finally:
        cpp().use_variant(before)


def _trials() -> dict[str, _Trial]:
    """The ops, with the shipped weights. These keep the instruction set that first runs them."""
    perceptual = load_shipped("perceptual")
    vqvae = load_shipped("vqvae")
    index = Index.load(str(perceptual.index_path))
    settings = score_settings(index, 0.25, "log")
    codebook = perceptual.codebook
    pair = built_in_pair()
    images = Pixels(pair).resized(SIZE, "reference").values
    latents = perceptual.latents(Pixels(images), backend="reference")
    tokens = codebook.lookup(latents, "reference")
    pairs = torch.stack([tokens, tokens.flip(0)], 1)
    return {
        "resize": _Trial(lambda x, way: Pixels(x).resized((96, 200), way).values, pair, 1e-4),
        "patches": _Trial(lambda x, way: Pixels(x).patches(4, way), images),
        "pixel_bytes": _Trial(lambda x, way: Pixels(x).bytes(way)[0], images),
        "integer_conv": _Trial(lambda x, way: perceptual.latents(Pixels(x), backend=way), images),
        "conv": _Trial(lambda x, way: vqvae.latents(Pixels(x), backend=way), images, 1e-4),
        # Any code that is as near as the nearest is right, so distances are compared.
        "lookup": _Trial(
            lambda x, way: _cosines(x, perceptual.weights["codebook"], codebook.lookup(x, way)),
            latents,
            1e-4,
        ),
        "nearest": _Trial(
            lambda x, way: codebook.nearest(x, 16, way).squared_distances, latents, 1e-3
        ),
        "block_hash": _Trial(lambda x, way: block_hash(x, index.n, way), tokens),
        "score": _Trial(
            lambda x, way: score(x[:, 0], x[:, 1:], index.table, settings, way), pairs, 1e-4
        ),
        "credit": _Trial(
            lambda x, way: credit(x[:, 0], x[:, 1:], index.table, settings, way), pairs, 1e-3
        ),
    }


def _cosines(latents: Tensor, codes: Tensor, ids: Tensor) -> Tensor:
    return torch.cosine_similarity(latents, codes.to(ids.device)[ids], -1)


def _run(trial: _Trial, target: Target) -> Outcome:
    expected = trial.op(trial.given, "reference")
    given = trial.given.to(target.device)
    try:
        found = trial.op(given, target.backend).cpu()
        start = time.perf_counter()
        for _ in range(TIMED_CALLS):
            trial.op(given, target.backend).cpu()
        seconds = (time.perf_counter() - start) / TIMED_CALLS
    except Exception as error:  # whatever a driver or compiler raises belongs in the report
        return Outcome(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
    if trial.tolerance:
        right = (found - expected).abs() <= trial.tolerance * expected.abs().max()
    else:
        right = found == expected
    if right.all():
        return Outcome(None, seconds)
    return Outcome(f"{int((~right).sum())} of {right.numel()} values differ")

"""Nearest-code lookup."""

from typing import Any, Literal

import torch
from torch import Tensor

from cige_fast.base.checks import as_floats
from cige_fast.ops import code_geometry
from cige_fast.ops.backend import (
    Backend,
    Prepared,
    buffer,
    choose,
    cpp,
    has_negative,
    in_float64,
    kernels,
    register,
    survive_forks,
)

MAX_CODES = 2**24
MAX_DIM = 2**14
MAX_MAGNITUDE = 1e100


class Codebook(Prepared):
    """A [K, D] codebook, prepared for exact nearest-code lookups.

    With `metric="cosine"`, latents and codes are first scaled to unit length. The vectors are
    copied, so later changes to them have no effect.
    """

    def __init__(self, vectors: Any, metric: Literal["l2", "cosine"] = "l2") -> None:
        super().__init__()
        if metric not in ("l2", "cosine"):
            raise ValueError(f"metric must be 'l2' or 'cosine', not {metric!r}")
        given = as_floats(vectors, "vectors")
        if given.dim() != 2 or not (0 < len(given) <= MAX_CODES and 0 < given.shape[1] <= MAX_DIM):
            raise ValueError(
                f"vectors must have shape [K, D] with 1 <= K <= {MAX_CODES} and "
                f"1 <= D <= {MAX_DIM}, not {list(given.shape)}"
            )
        codes = given.cpu().double().contiguous()
        if not codes.abs().max() < MAX_MAGNITUDE:
            raise ValueError(f"vectors hold NaN, infinity or a value beyond {MAX_MAGNITUDE}")
        survive_forks()
        self.metric = metric
        self.size, self.dim = codes.shape
        if metric == "cosine":
            codes = code_geometry.unit(codes)
        ids = code_geometry.distinct(codes)
        self.distinct = len(ids)  # how many different codes there are
        self._centre = codes.mean(0)
        centred = codes[ids] - self._centre
        self._axes = code_geometry.principal_axes(centred)
        self._ids = ids[code_geometry.kd_order(centred @ self._axes[:, :16])]
        self._codes = codes[self._ids]  # distinct, with neighbours close together
        self._layout(choose("auto", given.device), given.device)

    def lookup(self, latents: Any, backend: Backend = "auto", *, check: bool = True) -> Tensor:
        """[..., D] latents -> int64 ids [...], on the latents' device.

        A latent with NaN or infinity is an error. With `check=False`, under `torch.compile` and
        during CUDA graph capture it gets the id -1 instead, and the call never waits for the GPU.
        """
        latents = as_floats(latents, "latents")
        if latents.dim() == 0 or latents.shape[-1] != self.dim:
            raise ValueError(
                f"latents must have shape [..., {self.dim}] to fit the codebook, "
                f"not {list(latents.shape)}"
            )
        ids = _op(latents.reshape(-1, self.dim), self.handle, backend)
        if check and has_negative(ids):
            raise ValueError(f"latents hold NaN, infinity or a value beyond {MAX_MAGNITUDE}")
        return ids.view(latents.shape[:-1])

    def __repr__(self) -> str:
        return f"Codebook({self.size}x{self.dim}, metric={self.metric!r})"

    def _layout(self, backend: str, device: torch.device) -> Any:
        cosine = self.metric == "cosine"

        def for_cpp() -> Any:
            parts = self._codes, self._ids, self._centre, self._axes
            return cpp().Codes(*map(buffer, parts), cosine)

        def for_triton() -> Any:
            module = kernels("lookup")
            tiles = module.default_tiles(self.dim, kernels("launch").shared_memory(device))
            return module.Codes(self._codes, self._ids, cosine, device, tiles)

        if backend == "reference":
            return None
        return self.layout("cpp", for_cpp) if backend == "cpp" else self.layout(device, for_triton)


def reference(latents: Tensor, codebook: Codebook) -> Tensor:
    """float64 distances, a few latents at a time."""
    latents = in_float64(latents)
    codes, code_ids = codebook._codes.to(latents.device), codebook._ids.to(latents.device)
    centre = codebook._centre.to(latents.device)
    codes = codes - centre
    lengths = codes.square().sum(1)
    ids = code_ids.new_empty(len(latents))
    rows = max(1, 2**20 // len(codes))
    for part, out in zip(latents.split(rows), ids.split(rows), strict=True):
        centred = (code_geometry.unit(part) if codebook.metric == "cosine" else part) - centre
        distances = torch.addmm(lengths, centred, codes.T, alpha=-2)  # less the latent's length²
        least = distances.amin(1, keepdim=True)
        # The product's last bits depend on the batch, so they may not break a tie.
        ties = distances <= least + 1e-12 * (2 * centred.square().sum(1, keepdim=True) + least)
        nearest = torch.where(ties, code_ids, MAX_CODES).amin(1)
        out.copy_(torch.where(part.abs().amax(1) < MAX_MAGNITUDE, nearest, -1))
    return ids


def _lookup(latents: Tensor, handle: str, backend: str) -> Tensor:
    codebook, device = Codebook.find(handle), latents.device
    backend = choose(backend, device)
    if not len(latents):
        return latents.new_empty(0, dtype=torch.int64)
    if backend == "reference":
        return reference(latents, codebook).to(device)
    codes = codebook._layout(backend, device)
    if backend == "triton":
        return kernels("lookup").lookup(latents, codes)
    wide = latents if latents.dtype == torch.float64 else latents.float()
    return torch.from_numpy(codes.lookup(buffer(wide), torch.get_num_threads())).to(device)


_op = register(
    "lookup", _lookup, lambda latents, *_: latents.new_empty(latents.shape[0], dtype=torch.int64)
)

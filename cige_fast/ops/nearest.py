"""The k nearest codes of each latent."""

import torch
from torch import Tensor

from cige_fast.ops import code_geometry
from cige_fast.ops.backend import buffer, choose, in_float64, kernels, register
from cige_fast.ops.codes import PreparedCodes

MAX_K = 32


def _measured(latents: Tensor, codebook: PreparedCodes) -> Tensor:
    latents = in_float64(latents)
    return code_geometry.unit(latents) if codebook.metric == "cosine" else latents


def reference(latents: Tensor, codebook: PreparedCodes, k: int) -> tuple[Tensor, Tensor]:
    """The op by float64 distances, a few latents at a time. Lower ids win ties."""
    latents = _measured(latents, codebook)
    code_ids, order = codebook.ids.to(latents.device).sort()
    codes = codebook.codes.to(latents.device)[order]
    ids = code_ids.new_empty(len(latents), k)
    squares = latents.new_empty(len(latents), k)
    rows = max(1, 2**20 // len(codes))
    for start in range(0, len(latents), rows):
        some = slice(start, start + rows)
        all_distances = torch.cdist(
            latents[some], codes, compute_mode="donot_use_mm_for_euclid_dist"
        )
        distances, places = all_distances.sort(dim=1, stable=True)
        ids[some] = code_ids[places[:, :k]]
        squares[some] = distances[:, :k].square()
    broken = ~latents.isfinite().all(1, keepdim=True)
    return ids.masked_fill(broken, -1), squares.float().masked_fill(broken, torch.nan)


def _empty(latents: Tensor, handle: str, k: int, backend: str) -> tuple[Tensor, Tensor]:
    shape = latents.shape[0], k
    return latents.new_empty(shape, dtype=torch.int64), latents.new_empty(shape)


def _nearest(latents: Tensor, handle: str, k: int, backend: str) -> tuple[Tensor, Tensor]:
    """float32 [N, D] -> the ids and squared distances of k distinct codes, the nearest first.

    A latent that is not finite gets -1 and NaN.
    """
    codebook = PreparedCodes.find(handle)
    device = latents.device
    backend = choose(backend, device)
    if not len(latents):
        return _empty(latents, handle, k, backend)
    if backend == "triton":
        module = kernels("nearest")
        codes = codebook.layout(
            ("nearest", device), lambda: module.Codes(codebook.codes, codebook.ids, device)
        )
        return module.nearest(_measured(latents, codebook), codes, k)
    if backend == "cpp":
        codes = codebook.for_backend("cpp", device)
        found = codes.nearest(buffer(latents), k, torch.get_num_threads())
        ids, distances = map(torch.from_numpy, found)
    else:
        ids, distances = reference(latents, codebook, k)
    return ids.to(device), distances.to(device)


nearest = register("nearest", _nearest, _empty)

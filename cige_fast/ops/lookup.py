"""Nearest-code lookup."""

import torch
from torch import Tensor

from cige_fast.ops import code_geometry
from cige_fast.ops.backend import buffer, choose, in_float64, kernels, register
from cige_fast.ops.codes import MAX_CODES, MAX_MAGNITUDE, PreparedCodes


def reference(latents: Tensor, codebook: PreparedCodes) -> Tensor:
    """The op by float64 distances, a few latents at a time. The lowest id wins a tie."""
    latents = in_float64(latents)
    code_ids = codebook.ids.to(latents.device)
    centre = codebook.centre.to(latents.device)
    codes = codebook.codes.to(latents.device) - centre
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


def _empty(latents: Tensor, handle: str, backend: str) -> Tensor:
    return latents.new_empty(latents.shape[0], dtype=torch.int64)


def _lookup(latents: Tensor, handle: str, backend: str) -> Tensor:
    """[N, D] -> the int64 id of each latent's nearest code, or -1 if it is not finite."""
    codebook = PreparedCodes.find(handle)
    device = latents.device
    backend = choose(backend, device)
    if not len(latents):
        return _empty(latents, handle, backend)
    if backend == "reference":
        return reference(latents, codebook).to(device)
    codes = codebook.for_backend(backend, device)
    if backend == "triton":
        return kernels("lookup").lookup(latents, codes)
    wide = latents if latents.dtype == torch.float64 else latents.float()
    return torch.from_numpy(codes.lookup(buffer(wide), torch.get_num_threads())).to(device)


lookup = register("lookup", _lookup, _empty)

"""`Codebook`: exact searches among a tokenizer's codes."""

from typing import NamedTuple

from torch import Tensor

from cige_fast.base.checks import Array, as_floats
from cige_fast.base.choices import Backend
from cige_fast.base.scalars import as_integer
from cige_fast.ops.backend import has_negative
from cige_fast.ops.codes import MAX_MAGNITUDE, PreparedCodes
from cige_fast.ops.lookup import lookup
from cige_fast.ops.nearest import MAX_K, nearest


class Neighbours(NamedTuple):
    """The codes nearest to each latent, the nearest first."""

    ids: Tensor  # int64 [..., k]
    squared_distances: Tensor  # float32 [..., k]


class Codebook(PreparedCodes):
    """A [K, D] codebook, prepared for exact nearest-code lookups.

    With `metric="cosine"`, latents and codes are first scaled to unit length. The vectors are
    copied, so later changes to them have no effect.
    """

    def lookup(self, latents: Array, backend: Backend = "auto", *, check: bool = True) -> Tensor:
        """[..., D] latents -> int64 ids [...], on the latents' device.

        A latent with NaN or infinity is an error. With `check=False`, under `torch.compile` and
        during CUDA graph capture it gets the id -1 instead, and the call never waits for the GPU.
        """
        latents = self._as_latents(latents)
        ids = lookup(latents.reshape(-1, self.dim), self.handle, backend)
        if check and has_negative(ids):
            raise ValueError(f"latents hold NaN, infinity or a value beyond {MAX_MAGNITUDE}")
        return ids.view(latents.shape[:-1])

    def nearest(self, latents: Array, k: int, backend: Backend = "auto") -> Neighbours:
        """The `k` distinct codes nearest to each of [..., D] latents, which are taken as float32.

        A latent with NaN or infinity gets the ids -1 and the distances NaN.
        """
        latents = self._as_latents(latents)
        k = as_integer(k, "k", 1, min(MAX_K, self.distinct))
        ids, squares = nearest(latents.reshape(-1, self.dim).float(), self.handle, k, backend)
        shape = *latents.shape[:-1], k
        return Neighbours(ids.reshape(shape), squares.reshape(shape))

    def __repr__(self) -> str:
        return f"Codebook({self.size}x{self.dim}, metric={self.metric!r})"

    def _as_latents(self, latents: Array) -> Tensor:
        latents = as_floats(latents, "latents")
        if latents.dim() == 0 or latents.shape[-1] != self.dim:
            raise ValueError(
                f"latents must have shape [..., {self.dim}] to fit the codebook, "
                f"not {list(latents.shape)}"
            )
        return latents

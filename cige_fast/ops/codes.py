"""A codebook's vectors, as the lookup and nearest-k ops read them."""

from typing import Any, Literal

import torch

from cige_fast.base.checks import Array, as_floats
from cige_fast.ops import code_geometry
from cige_fast.ops.backend import Prepared, buffer, choose, cpp, kernels, survive_forks

MAX_CODES = 2**24
MAX_DIM = 2**14
MAX_MAGNITUDE = 1e100
_ORDERING_AXES = 16  # the leading principal axes, along which neighbours are found


class PreparedCodes(Prepared):
    """The distinct codes of a [K, D] codebook in float64, with neighbours close together.

    `codes[i]` has the id `ids[i]`, and `centre` is the mean of all K. None of them may be changed.
    """

    def __init__(self, vectors: Array, metric: Literal["l2", "cosine"] = "l2") -> None:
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
        self.centre = codes.mean(0)
        centred = codes[ids] - self.centre
        self._axes = code_geometry.principal_axes(centred)
        self.ids = ids[code_geometry.kd_order(centred @ self._axes[:, :_ORDERING_AXES])]
        self.codes = codes[self.ids]
        self.for_backend(choose("auto", given.device), given.device)

    def for_backend(self, backend: str, device: torch.device) -> Any:
        """The codes as that back end searches them, made at first use."""
        cosine = self.metric == "cosine"

        def for_cpp() -> Any:
            parts = self.codes, self.ids, self.centre, self._axes
            return cpp().Codes(*map(buffer, parts), cosine)

        def for_triton() -> Any:
            module = kernels("lookup")
            tiles = module.default_tiles(self.dim, kernels("launch").shared_memory(device))
            return module.Codes(self.codes, self.ids, cosine, device, tiles)

        if backend == "reference":
            return None
        return self.layout("cpp", for_cpp) if backend == "cpp" else self.layout(device, for_triton)

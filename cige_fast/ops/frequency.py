"""Look-up of block keys in the document-frequency table."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cige_fast.ops.backend import Prepared, cpp, kernels


class FrequencyTable(Prepared):
    """Ascending int64 keys with their int32 counts, on the CPU. Any other key counts 0.

    The C++ table points into this memory, so it is kept as arrays and not as tensors: PyTorch
    moves a tensor's memory when the tensor is sent to another process. The tensors are copied,
    unless `adopt` says that nothing else will ever use them.
    """

    def __init__(self, keys: Tensor, counts: Tensor, adopt: bool = False) -> None:
        super().__init__()
        self._keys = np.array(keys.numpy(), copy=not adopt)
        self._counts = np.array(counts.numpy(), copy=not adopt)

    @property
    def keys(self) -> Tensor:
        """A view of the keys, which must not be changed."""
        return torch.from_numpy(self._keys)

    @property
    def counts(self) -> Tensor:
        """A view of the counts, which must not be changed."""
        return torch.from_numpy(self._counts)

    def _directory(self) -> tuple[Tensor, int]:
        """Where the keys with each value of the top bits start, and the number of those bits."""
        bits = max(1, len(self.keys).bit_length())
        starts = torch.arange(-(1 << bits - 1), 1 << bits - 1) << 64 - bits
        directory = torch.searchsorted(self.keys, starts, out_int32=True)
        return torch.cat([directory, directory.new_tensor([len(self.keys)])]), bits

    def for_cpp(self) -> Any:
        """The table as the C++ ops read it."""
        return self.layout("cpp", lambda: cpp().Table(self._keys, self._counts))

    def for_triton(self, device: torch.device) -> Any:
        """The table as the Triton kernels read it, on that device."""

        def make() -> Any:
            directory, bits = self._directory()
            parts = (part.to(device) for part in (self.keys, self.counts, directory))
            return kernels("frequency").Table(*parts, bits)

        return self.layout(device, make)


def reference(keys: Tensor, table: FrequencyTable) -> Tensor:
    """The count of each of those keys."""
    if not len(table.keys):
        return keys.new_zeros(keys.shape, dtype=torch.int32)
    wanted = keys.cpu().contiguous()
    places = torch.searchsorted(table.keys, wanted).clamp_max(len(table.keys) - 1)
    return (table.counts[places] * (table.keys[places] == wanted)).to(keys.device)

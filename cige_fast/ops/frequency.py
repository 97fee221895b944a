"""Look-up of block keys in the document-frequency table."""

from typing import Any

import torch
from torch import Tensor

from cige_fast.ops.backend import Prepared, buffer, cpp, kernels


class FrequencyTable(Prepared):
    """Ascending int64 keys with their int32 counts, on the CPU. Any other key counts 0."""

    def __init__(self, keys: Tensor, counts: Tensor) -> None:
        super().__init__()
        self.keys, self.counts = keys, counts

    def _directory(self) -> tuple[Tensor, int]:
        """Where the keys with each value of the top bits start, and the number of those bits."""
        bits = max(1, len(self.keys).bit_length())
        starts = torch.arange(-(1 << bits - 1), 1 << bits - 1) << 64 - bits
        directory = torch.searchsorted(self.keys, starts, out_int32=True)
        return torch.cat([directory, directory.new_tensor([len(self.keys)])]), bits

    def for_cpp(self) -> Any:
        return self.layout("cpp", lambda: cpp().Table(buffer(self.keys), buffer(self.counts)))

    def for_triton(self, device: torch.device) -> Any:
        def make() -> Any:
            directory, bits = self._directory()
            parts = (part.to(device) for part in (self.keys, self.counts, directory))
            return kernels("frequency").Table(*parts, bits)

        return self.layout(device, make)


def reference(keys: Tensor, table: FrequencyTable) -> Tensor:
    if not len(table.keys):
        return keys.new_zeros(keys.shape, dtype=torch.int32)
    wanted = keys.cpu().contiguous()
    places = torch.searchsorted(table.keys, wanted).clamp_max(len(table.keys) - 1)
    return (table.counts[places] * (table.keys[places] == wanted)).to(keys.device)

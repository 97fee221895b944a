"""Look-up of block keys in the document-frequency table."""

from typing import Any

import torch
from torch import Tensor

from cige_fast.ops.backend import Prepared, buffer, choose, cpp, kernels, register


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


def _empty(keys: Tensor, handle: str, backend: str) -> Tensor:
    return keys.new_empty(keys.shape, dtype=torch.int32)


def _frequency(keys: Tensor, handle: str, backend: str) -> Tensor:
    """int64 keys -> their int32 counts in the table with that handle."""
    table, backend = FrequencyTable.find(handle), choose(backend, keys.device)
    if not keys.numel():
        return _empty(keys, handle, backend)
    if backend == "reference":
        return reference(keys, table)
    if backend == "triton":
        return kernels("frequency").frequency(keys, table.for_triton(keys.device))
    counts = table.for_cpp().frequency(buffer(keys.flatten()), torch.get_num_threads())
    return torch.from_numpy(counts).view(keys.shape).to(keys.device)


frequency = register("frequency", _frequency, _empty)

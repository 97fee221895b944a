import pytest
import torch

from cige_fast.ops.frequency import FrequencyTable, frequency


@pytest.mark.parametrize("size", [0, 1, 2, 700])
@pytest.mark.parametrize("spread", [2**63 - 1, 500], ids=["even", "one bucket"])
def test_counts(on, size, spread):
    keys = torch.randint(-spread, spread, (size,), generator=torch.Generator().manual_seed(0))
    keys[1:3] = torch.tensor([-(2**63), 2**63 - 1])[: max(0, size - 1)]
    keys = keys.unique()
    table = FrequencyTable(keys, torch.arange(len(keys), dtype=torch.int32) + 2)
    stored = dict(zip(keys.tolist(), table.counts.tolist(), strict=True))
    wanted = torch.cat([keys, keys ^ 1, keys ^ 2**40, torch.tensor([0, -1, 2**63 - 1, -(2**63)])])
    counts = frequency(on(wanted), table.handle, on.backend)
    assert counts.tolist() == [stored.get(key, 0) for key in wanted.tolist()]

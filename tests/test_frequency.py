import pytest
import torch

import cige_fast as cige
from cige_fast.ops import block_hash
from tests.inputs import token_grids


@pytest.mark.parametrize("size", [0, 1, 2, 40])
@pytest.mark.parametrize("crowd", [0, 300], ids=["even", "crowded buckets"])
def test_only_a_blocks_own_key_gives_its_count(on, size, crowd):
    ours, theirs = token_grids(2, 6, 6, 4), token_grids(2, 6, 6, 4, seed=1)
    present = block_hash.reference(ours, 2).unique()[:size]
    neighbours = (present[:3, None] + torch.arange(-crowd, crowd)).flatten()
    extremes = torch.tensor([-(2**63), 2**63 - 1])[: max(0, size - 1)]
    keys = torch.cat([present, neighbours, extremes]).unique()

    def index(keys):
        return cige.Index(keys, (keys % 97 + 2).int(), 2, 100)

    found = cige.score_tokens(on(ours), on(theirs), index(keys), 0.9, backend=on.backend)
    expected = cige.score_tokens(ours, theirs, index(present), 0.9, backend="reference")
    assert expected.max() > 0
    torch.testing.assert_close(found.cpu(), expected)

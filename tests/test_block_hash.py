import pytest

from cige_fast.ops.block_hash import block_hash
from tests import oracle
from tests.inputs import token_grids


def documented_key(block):
    key = 0x243F6A8885A308D3
    for token in block:
        key = (key ^ token) * 0x5851F42D4C957F2D % 2**64
        key ^= key >> 32
    return key - 2**64 * (key >= 2**63)


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_keys_follow_the_file_format(on, n):
    grids = token_grids(3, 9, 21, 2**31)
    keys = block_hash(on(grids), n, on.backend)
    assert keys.shape == (3, 10 - n, 22 - n)
    expected = [documented_key(block) for grid in grids for block in oracle.blocks_of(grid, n)]
    assert keys.flatten().tolist() == expected

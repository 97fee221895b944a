import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cige_fast as cige
from cige_fast.ops.credit import credit
from cige_fast.ops.score import ScoreSettings
from tests import oracle
from tests.inputs import token_grids


def credits(generated, reference, index, threshold, form, backend):
    settings = ScoreSettings(index.documents, index.id_limit, index.n, threshold, form)
    return credit(generated, reference, index.table, settings, backend).cpu()


@pytest.mark.parametrize("form, tf", [(0, float), (1, math.log1p), (2, bool)])
def test_with_exact_matching_it_is_the_fall_of_the_cosine_without_each_block(on, form, tf):
    corpus = token_grids(30, 4, 4, 3, seed=1)
    grid, other = torch.randint(3, (2, 6, 7), generator=torch.Generator().manual_seed(0))
    counts = oracle.corpus_counts(corpus, 2)
    blocks = oracle.blocks_of(grid, 2)
    wanted = oracle.blocks_of(other, 2)

    def cosine(blocks):
        a, b = (
            np.array(
                [
                    tf(Counter(side)[k]) * math.log(30 / max(1, counts[k]))
                    for k in {*blocks, *wanted}
                ]
            )
            for side in (blocks, wanted)
        )
        return a @ b / np.linalg.norm(a) / np.linalg.norm(b)

    expected = torch.zeros(6, 7)
    for number in range(len(blocks)):
        y, x = divmod(number, 6)
        expected[y : y + 2, x : x + 2] += cosine(blocks) - cosine(
            blocks[:number] + blocks[number + 1 :]
        )
    index = cige.Index.build([corpus])
    found = credits(on(grid[None]), on(other[None, None]), index, 4, form, on.backend)
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(found[0], expected, atol=1e-6, rtol=1e-4)


def test_property(on):
    @settings(max_examples=30 if on.backend == "cpp" else 3)
    @given(
        n=st.integers(1, 2 if on.interpreted else 4),
        threshold=st.integers(0, 15),
        form=st.integers(0, 2),
        height=st.integers(4, 14 if on.interpreted else 40),
        width=st.integers(4, 13),
        each=st.integers(1, 2),
        vocabulary=st.sampled_from([1, 3, 20, 2**31]),
    )
    def check(n, threshold, form, height, width, each, vocabulary):
        index = cige.Index.build([token_grids(9, 5, 5, vocabulary, seed=2)], n)
        ours = token_grids(2, height, width, vocabulary)
        theirs = token_grids(2 * each, 5, 6, vocabulary, seed=1).view(2, each, 5, 6)
        theirs[:, 0, :4, :4] = ours[:, :4, :4]
        rest = index, 1 + threshold % (n * n), form
        torch.testing.assert_close(
            credits(on(ours), on(theirs), *rest, on.backend),
            credits(ours, theirs, *rest, "reference"),
            atol=2e-6,
            rtol=1e-4,
        )

    check()


def test_a_bad_id_spoils_only_its_sample(on):
    grids = token_grids(2, 5, 5, 4)
    index = cige.Index.build([token_grids(9, 5, 5, 40)])
    broken = grids.clone()
    broken[0, 2, 2] = -1
    found = credits(on(broken), on(grids[:, None]), index, 2, 0, on.backend)
    assert found[0].isnan().all() and found[1].isfinite().all()

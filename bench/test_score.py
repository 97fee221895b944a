"""The scoring of token grids beside CIDEr and numba, and its growth with the grids."""

import functools

import numpy as np
import pytest
import torch

import cige_fast as cige
from bench import cpu_peers

score_counts = functools.partial(cige.score_tokens, tf="count")  # as the peers compute it


@pytest.fixture(scope="module")
def tokens(reward, pairs):
    """The token grids of the blurred photos, and of their originals."""
    return reward.tokenize(pairs[0]), reward.tokenize(pairs[1])


def agrees(generated, reference, index, count=4):
    """A check of the first `count` scores against the reference back end's."""
    expected = score_counts(generated[:count], reference[:count], index, backend="reference")

    def check(scores):
        np.testing.assert_allclose(scores[:count], expected, atol=1e-5)

    return check


@pytest.mark.parametrize("name", ["cige_fast", "CIDEr"])
def test_against_cider(measure, reward, tokens, one_thread, name):
    work = "token scoring, n = 2, 256 pairs, one thread"  # CIDEr is pure Python
    ours = functools.partial(score_counts, *tokens, reward.index)

    def correlates(scores):  # another metric, but it must see what ours sees
        assert np.corrcoef(scores, ours())[0, 1] > 0.5

    if name == "cige_fast":
        measure(work, name, ours, agrees(*tokens, reward.index))
    else:
        measure(work, name, cpu_peers.cider(*tokens), correlates)


@pytest.mark.parametrize("name", ["cige_fast", "numba, all pairs", "numba, posting lists"])
@pytest.mark.parametrize("n", [2, 3])
def test_against_numba(measure, reward, tokens, n, name):
    index = reward.index if n == 2 else cige.Index.build([tokens[1]], n, reward.tokenizer)
    if name == "cige_fast":
        call = functools.partial(score_counts, *tokens, index)
    else:
        scorer = cpu_peers.numba_scorer(index, by_postings="posting" in name)
        call = functools.partial(scorer, *(grids.numpy() for grids in tokens))
    measure(f"token scoring, n = {n}, 256 pairs", name, call, agrees(*tokens, index))


@pytest.mark.parametrize(
    "name", ["32×32", "32×32, flat", "32×32, one pair", "128×128", "128×128, flat"]
)
def test_growth(measure, reward, tokens, name):
    if "128" in name:  # mosaics of 16 photos, so that the content is the same
        tokens = [
            grids.view(16, 4, 4, 32, 32).transpose(2, 3).reshape(16, 128, 128) for grids in tokens
        ]
    if "flat" in name:
        tokens = [torch.full_like(grids, int(tokens[1].flatten().mode()[0])) for grids in tokens]
    if "one pair" in name:
        tokens = [grids[:1] for grids in tokens]
    count, side, _ = tokens[0].shape

    def check(scores):
        agrees(*tokens, reward.index, 1)(scores)
        return {"blocks": 2 * count * (side - 1) ** 2}

    measure("growth", name, lambda: score_counts(*tokens, reward.index), check)

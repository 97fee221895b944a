"""Building a large index, and scoring against it."""

import functools
import json
import subprocess
import sys
from collections import Counter

import pytest
import torch

import cige_fast as cige
from bench import large_index, workloads

COUNTER_BATCHES = 10  # a Counter only slows down as it grows, so few grids favour it


@pytest.fixture(scope="module")
def large(rows, tmp_path_factory):
    """An index of a million grids, built by another process so that its memory can be measured."""
    path = tmp_path_factory.mktemp("index") / "large.safetensors"
    figures = json.loads(subprocess.check_output([sys.executable, "-m", "bench.large_index", path]))
    assert figures["keys"] >= large_index.REPEATED * large_index.BATCH * 960
    rows.append({"work": "index build", "name": "Index.build", **figures})
    return cige.Index.load(path)


def test_counter(measure):
    def count():
        counter = Counter()
        for batch in large_index.batches(COUNTER_BATCHES):
            ids = batch.astype("int64")
            keys = (
                ids[:, :-1, :-1] << 48
                | ids[:, :-1, 1:] << 32
                | ids[:, 1:, :-1] << 16
                | ids[:, 1:, 1:]
            )
            for grid in keys.reshape(len(keys), -1):
                counter.update(set(grid.tolist()))
        return counter

    def check(counter):
        assert len(counter) > 960 * COUNTER_BATCHES * large_index.BATCH
        return {"grids": COUNTER_BATCHES * large_index.BATCH}

    measure("index build", "Counter", count, check)


@pytest.mark.parametrize("name", ["bundled", "large"])
@pytest.mark.parametrize(
    "work",
    [
        "32 pairs of images",
        "256 pairs of token grids",
        "256 pairs of token grids, all in that index",
    ],
)
def test_scoring_against(measure, reward, pairs, large, work, name):
    index = large if name == "large" else reward.index
    if "all in" in work:
        inputs = torch.from_numpy(next(large_index.batches(1))[:512]).long().chunk(2)
    else:
        inputs = [reward.tokenize(images) for images in pairs]
    expected = cige.score_tokens(
        inputs[0][:2], inputs[1][:2], index, tf=reward.tf, backend="reference"
    )
    if "images" in work:
        against_index = workloads.paper_reward(reward.tokenizer, index=index)
        call = functools.partial(against_index, pairs[0][:32], pairs[1][:32])
    else:
        call = functools.partial(cige.score_tokens, *inputs, index, tf=reward.tf)

    def check(scores):
        torch.testing.assert_close(scores[:2], expected)

    measure(f"against an index, {work}", name, call, check)

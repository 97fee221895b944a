import json
import math
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cige_fast as cige
from cige_fast.ops.backend import kernels
from cige_fast.ops.block_hash import block_hash
from tests import oracle
from tests.inputs import token_grids

CASES = json.loads((Path(__file__).parent / "data" / "conformance.json").read_text())
INDEX = cige.Index.build([token_grids(9, 6, 6, 5)])


def assert_agrees(on, generated, references, corpus, n, beta, tf="count"):
    index = cige.Index.build([grid[None] for grid in corpus], n)
    score = cige.score_tokens(
        on(generated[None]), on(references[None]), index, beta, tf, on.backend
    )
    assert score.dtype == torch.float32
    assert score.item() == pytest.approx(
        oracle.cige(generated, references, corpus, n, beta, tf), abs=2e-6
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_conformance(on, case):
    index = cige.Index.build([torch.tensor([grid]) for grid in case["corpus"]], case["n"])
    grids = on([case["generated"]]), on([case["references"]])
    score = cige.score_tokens(*grids, index, case["beta"], case["tf"], on.backend)
    assert score.item() == pytest.approx(case["score"], abs=1e-6)


def test_the_oracle_conforms():
    for case in CASES:
        arguments = (
            case[name] for name in ("generated", "references", "corpus", "n", "beta", "tf")
        )
        assert oracle.cige(*arguments) == pytest.approx(case["score"], abs=1e-12)


def test_property(on):
    @settings(max_examples=8 if on.interpreted else 150)
    @given(st.data(), st.integers(1, 4), st.floats(0, 0.999), st.integers(0, 1000))
    def check(data, n, beta, seed):
        sides = st.integers(n, 12 if on.interpreted else 20 if on.backend == "reference" else 45)
        vocabulary = data.draw(st.sampled_from([1, 2, 3, 20, 500]))
        factor = 1 if on.interpreted else data.draw(st.sampled_from([1, 521, 2**22]))
        generated = token_grids(1, data.draw(sides), data.draw(sides), vocabulary, seed)[0] * factor
        shape = data.draw(st.integers(1, 2)), data.draw(sides), data.draw(sides)
        references = token_grids(*shape, vocabulary, seed + 1) * factor
        corpus = [generated, *references, *token_grids(5, 8, 8, vocabulary, seed + 2) * factor]
        tf = data.draw(st.sampled_from(["count", "log", "binary"]))
        assert_agrees(on, generated, references, corpus, n, beta, tf)

    check()


@pytest.mark.parametrize("n, equal", [(n, t) for n in (1, 2, 3, 4) for t in range(1, n * n + 1)])
def test_every_threshold(on, n, equal):
    grids = token_grids(6, 7, 9, 2, seed=equal)
    assert_agrees(on, grids[0], grids[1:2], grids, n, (equal - 1) / n**2)


@pytest.mark.parametrize(
    "n, beta", [(1, 0), (2, 0), (2, 0.25), (2, 0.5), (2, 0.75), (3, 0.3), (4, 0.99)]
)
def test_large_grids(on, n, beta):
    if on.interpreted and (n, beta) != (2, 0.25):
        pytest.skip("slow in the interpreter")
    height, width = (15, 21) if on.interpreted else (37, 70)
    grids = token_grids(5, height, width, 30)
    reference = torch.where(grids[1] % 3 == 0, grids[1], grids[0]).roll(3, 1)[:-1]
    assert_agrees(on, grids[0], reference[None], grids, n, beta, "log")


def test_exact_matching_is_the_ordinary_tf_idf_cosine(on):
    grids = token_grids(8, 8, 8, 3)
    counts = oracle.corpus_counts(grids, 2)
    a, b = (
        {
            block: count / 49 * math.log(8 / counts[block])
            for block, count in Counter(oracle.blocks_of(grid, 2)).items()
        }
        for grid in grids[:2]
    )
    cosine = (
        sum(a[block] * b.get(block, 0) for block in a)
        / math.hypot(*a.values())
        / math.hypot(*b.values())
    )
    score = cige.score_tokens(
        on(grids[:1]), on(grids[1:2]), cige.Index.build([grids]), 0.75, "count", backend=on.backend
    )
    assert score.item() == pytest.approx(cosine, abs=1e-6)


def test_symmetric_and_independent_of_the_batch(on):
    a = on(token_grids(3, 6, 7, 5, seed=1))
    b = on(token_grids(3, 8, 5, 5, seed=2))
    scores = cige.score_tokens(a, b, INDEX, backend=on.backend)
    assert torch.allclose(cige.score_tokens(b, a, INDEX, backend=on.backend), scores, atol=1e-6)
    assert torch.equal(cige.score_tokens(a[1:2], b[1:2], INDEX, backend=on.backend), scores[1:2])


def test_triton_splits_a_batch_that_outgrows_its_scratch(monkeypatch):
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a = token_grids(3, 5, 5, 5, seed=1).to(device)
    b = token_grids(3, 5, 5, 5, seed=2).to(device)
    whole = cige.score_tokens(a, b, INDEX, backend="triton")
    sample_bytes = 2 * 34 * 128 * 4  # two records of 34 rows
    monkeypatch.setattr(kernels("score"), "SCRATCH_BYTES", 2 * sample_bytes)
    assert torch.equal(cige.score_tokens(a, b, INDEX, backend="triton"), whole)


def test_blocks_that_nearly_every_image_has_keep_their_small_weights(on):
    grids = torch.tensor([[[0, 1]], [[0, 0]]])
    keys, order = block_hash(grids[:1], 1, "reference").flatten().sort()
    counts = torch.tensor([10**9 - 1, 10**9 - 3], dtype=torch.int32)[order]
    score = cige.score_tokens(
        *on(grids).split(1), cige.Index(keys, counts, 1, 10**9), tf="count", backend=on.backend
    )
    assert score.item() == pytest.approx(10**-0.5, abs=1e-6)


@pytest.mark.parametrize("bad", [-1, 2**31, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("name", ["generated", "reference"])
def test_ids_out_of_range(on, name, bad):
    grids = {"generated": on(token_grids(2, 3, 3, 4)), "reference": on(token_grids(2, 3, 3, 4))}
    grids[name][1, -1, -1] = bad
    scores = cige.score_tokens(**grids, index=INDEX, backend=on.backend, check=False)
    assert scores.isnan().tolist() == [False, True]
    with pytest.raises(ValueError, match=f"{name} holds the token id {bad}"):
        cige.score_tokens(**grids, index=INDEX, backend=on.backend)


def test_types_strides_and_empty_batches(on):
    a = token_grids(2, 6, 6, 5, seed=1)
    b = token_grids(2, 6, 6, 5, seed=2)
    expected = cige.score_tokens(a, b, INDEX, backend="reference")
    odd = on(a).short().mT.contiguous().mT
    assert torch.allclose(
        cige.score_tokens(odd, b.numpy().astype(">u4"), INDEX, backend=on.backend).cpu(), expected
    )
    assert cige.score_tokens(on(a[:0]), on(b[:0]), INDEX, backend=on.backend).shape == (0,)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"beta": 1}, ValueError, "beta"),
        ({"beta": -0.1}, ValueError, "beta"),
        ({"beta": math.nan}, ValueError, "beta"),
        ({"beta": "0.25"}, TypeError, "beta"),
        ({"tf": "sqrt"}, ValueError, "tf"),
        ({"index": "index.safetensors"}, TypeError, "index"),
        ({"generated": torch.zeros(2, 4, 4)}, TypeError, "generated must hold integer"),
        ({"generated": torch.zeros(4, 4).long()}, ValueError, "generated must have shape"),
        ({"generated": torch.zeros(3, 4, 4).long()}, ValueError, "unequal batch sizes"),
        ({"reference": torch.zeros(2, 1, 4).long()}, ValueError, "smaller than a block"),
        ({"reference": torch.zeros(2, 0, 4, 4).long()}, ValueError, "no grid"),
        ({"reference": torch.zeros(1, 1, 1).long().expand(2, 9999, 9999)}, ValueError, "limit"),
    ],
)
def test_bad_input(change, error, message):
    grids = token_grids(2, 4, 4, 3)
    with pytest.raises(error, match=message):
        cige.score_tokens(**{"generated": grids, "reference": grids, "index": INDEX, **change})

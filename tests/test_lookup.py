import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cige_fast as cige
from cige_fast.data.images import Pixels
from cige_fast.ops.backend import cpp, kernels
from cige_fast.tokenizers.loading import SHIPPED
from tests import oracle
from tests.inputs import HARD, codes_and_latents


def assert_exact(on, codes, latents, metric="l2"):
    ids = cige.Codebook(codes, metric).lookup(on(latents), on.backend)
    assert ids.dtype == torch.int64 and ids.device.type == on.device.type
    assert not oracle.inexact(ids, on(latents), codes, metric).any()


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize(
    "size, dim", [(8192, 64), (16384, 4), (16384, 8), (16384, 256), (1000, 3), (1, 1), (129, 300)]
)
def test_shapes(on, size, dim, metric):
    size = min(size, 1100) if on.interpreted else size
    assert_exact(
        on, *codes_and_latents("gaussian", size, dim, 13 if on.interpreted else 203), metric
    )


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("dim", [5, 64])
@pytest.mark.parametrize("kind", ["low rank", *HARD])
def test_hard_inputs(on, kind, dim, metric):
    size = 140 if on.interpreted else 3000
    count = 8 if on.interpreted else 300
    assert_exact(on, *codes_and_latents(kind, size, dim, count), metric)


def test_property(on):
    @settings(max_examples=5 if on.interpreted else 60)
    @given(
        st.sampled_from(["gaussian", "low rank", *HARD]),
        st.integers(1, 300 if on.interpreted else 2500),
        st.sampled_from([1, 2, 7, 33]) if on.backend == "triton" else st.integers(1, 70),
        st.sampled_from(["l2", "cosine"]),
        st.integers(0, 1000),
    )
    def check(kind, size, dim, metric, seed):
        assert_exact(
            on, *codes_and_latents(kind, size, dim, 7 if on.interpreted else 101, seed), metric
        )

    check()


@pytest.mark.parametrize("name", SHIPPED)
def test_real_latents(on, photos, name):
    tokenizer = cige.load_tokenizer(name)
    pixels = Pixels(torch.from_numpy(photos).permute(0, 3, 1, 2), 0, 255)
    # An odd step meets both kinds of the perceptual tokenizer's cells.
    latents = tokenizer.latents(pixels).flatten(0, 2)[:: 257 if on.interpreted else 1]
    assert_exact(on, tokenizer.weights["codebook"], latents, tokenizer.codebook.metric)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_types_and_strides(on, dtype):
    codes, latents = codes_and_latents("gaussian", 200, 64, 12)
    codes = (codes.double() / 3).to(dtype)
    latents = (latents.double() / 3).to(dtype)
    assert_exact(on, codes, latents.T.contiguous().T)
    assert_exact(on, codes.float(), latents)


@pytest.mark.parametrize("kind", ["low rank", "lattice", "nearly equal"])
def test_a_token_does_not_depend_on_its_batch(on, kind):
    count = 6 if on.interpreted else 400
    codes, latents = codes_and_latents(kind, 140 if on.interpreted else 4000, 64, count)
    codebook = cige.Codebook(codes)
    latents = on(latents)
    ids = codebook.lookup(latents, on.backend)
    assert torch.equal(codebook.lookup(latents.flip(0), on.backend).flip(0), ids)
    assert torch.equal(torch.stack([codebook.lookup(one, on.backend) for one in latents]), ids)


def test_zero_vectors_stay_zero_under_cosine(on):
    codebook = cige.Codebook(torch.tensor([[2.0, 0], [0, 0], [-0.0, 0], [4, 0]]), "cosine")
    latents = on([[0.0, 0], [9, 1], [-1, 0]])
    assert codebook.lookup(latents, on.backend).tolist() == [1, 0, 1]


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_latents_that_are_not_finite(on, bad, metric):
    codebook = cige.Codebook(torch.eye(5), metric)
    latents = torch.eye(5)
    latents[2, 1] = bad
    assert codebook.lookup(on(latents), on.backend, check=False).tolist() == [0, 1, -1, 3, 4]
    with pytest.raises(ValueError, match="NaN"):
        codebook.lookup(on(latents), on.backend)


def test_leading_dimensions_and_empty_batches(on):
    codebook = cige.Codebook(np.eye(5))
    assert codebook.lookup(on(torch.eye(5).expand(2, 1, 5, 5)), on.backend).shape == (2, 1, 5)
    assert codebook.lookup(on(torch.empty(0, 3, 5)), on.backend).shape == (0, 3)


def test_the_vectors_are_copied_and_the_codebook_can_be_too():
    vectors = torch.eye(3, dtype=torch.float64, requires_grad=True)
    codebook = cige.Codebook(vectors)
    vectors.data.zero_()
    for each in codebook, copy.deepcopy(codebook), pickle.loads(pickle.dumps(codebook)):
        assert each.lookup(torch.eye(3)).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: cige.Codebook(torch.ones(3)), ValueError, r"\[K, D\]"),
        (lambda: cige.Codebook(torch.ones(0, 3)), ValueError, r"\[K, D\]"),
        (lambda: cige.Codebook(torch.ones(2, 3).long()), TypeError, "vectors must be float"),
        (lambda: cige.Codebook(torch.ones(2, 3) / 0), ValueError, "infinity"),
        (lambda: cige.Codebook(torch.eye(3), "dot"), ValueError, "metric"),
        (lambda: cige.Codebook(torch.eye(3)).lookup(torch.ones(3, 2)), ValueError, "latents"),
        (lambda: cige.Codebook(torch.eye(3)).lookup([1, 2, 3]), TypeError, "latents"),
        (lambda: cige.Codebook(torch.eye(3)).lookup(torch.eye(3), "cuda"), ValueError, "backend"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "kind, strategy",
    [("low rank", "tree"), ("gaussian", "bytes"), ("two tight clusters", "floats")],
)
def test_each_cpp_strategy_is_chosen_for_its_kind(kind, strategy):
    if strategy == "bytes" and cpp().variant() == "portable":
        pytest.skip("bytes are no faster without a dot-product instruction")
    codebook = cige.Codebook(codes_and_latents(kind, 8192, 64, 1)[0])
    assert codebook.for_backend("cpp", torch.device("cpu")).strategy == strategy


@pytest.mark.parametrize("kind", ["between two codes", "low rank", "two tight clusters"])
def test_triton_bound_holds_when_products_truncate(kind, monkeypatch):
    """Tensor cores align each addend to the largest and cut it off; the interpreter rounds."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    if not kernels("launch").INTERPRETED:
        pytest.skip("the hardware does it itself")

    def truncating_dot(self, a, b, total, *_):
        sums = total.data.astype(np.float64)
        for start in range(0, a.data.shape[1], 8):
            terms = (
                a.data[:, None, start : start + 8].astype(np.float64) * b.data[start : start + 8].T
            )
            terms = np.concatenate([terms, sums[..., None]], 2)
            step = np.ldexp(1.0, np.frexp(np.abs(terms).max(2, keepdims=True))[1] - 25)
            fraction, exponent = np.frexp((np.trunc(terms / step) * step).sum(2))
            sums = np.ldexp(np.trunc(fraction * 2**24), exponent - 24)
        return interpreter.TensorHandle(sums.astype(np.float32), total.dtype.scalar)

    doubtful = []
    module = kernels("lookup")
    launch = module.launch

    def spy(kernel, programs, *args, **constants):
        if kernel is module._decide:
            doubtful.append((args[3][:32] >= 0).sum(1).max() > 1)
        launch(kernel, programs, *args, **constants)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", truncating_dot)
    monkeypatch.setattr(module, "launch", spy)
    codes, latents = codes_and_latents(kind, 300, 64, 32)
    assert not oracle.inexact(cige.Codebook(codes).lookup(latents, "triton"), latents, codes).any()
    assert doubtful[0] or kind == "low rank"

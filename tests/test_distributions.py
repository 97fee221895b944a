"""The metrics of features."""

import importlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cige_fast.metrics import Statistics, frechet_distance, inception_score, precision_recall

linalg = pytest.importorskip("scipy.linalg")
manifolds = importlib.import_module("cige_fast.metrics.precision_recall")


def by_square_root(a, b):
    first, second = np.cov(a.T), np.cov(b.T)
    shared = np.trace(linalg.sqrtm(first @ second)).real
    return np.square(a.mean(0) - b.mean(0)).sum() + np.trace(first + second) - 2 * shared


@settings(max_examples=30)
@given(
    st.integers(2, 5),
    st.integers(8, 60),
    st.integers(8, 60),
    st.integers(5, 40),
    st.integers(0, 99),
)
def test_frechet_distance_is_the_same_in_any_larger_space(rank, count, other_count, width, seed):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(count, rank)), rng.normal(1, 2, (other_count, rank))
    basis = np.linalg.qr(rng.normal(size=(width, rank)))[0].T
    assert frechet_distance(a @ basis + 100, b @ basis + 100) == pytest.approx(
        by_square_root(a, b), rel=2e-5
    )
    assert 0 <= frechet_distance(a @ basis, a @ basis) < 1e-9


def test_frechet_distance_of_orthogonal_and_of_constant_sets():
    line = torch.tensor([[1.0, 0, 0], [-1, 0, 0]]).repeat(3, 1)
    assert frechet_distance(line, 2 * line.roll(1, 1)) == pytest.approx(1.2 + 4.8)
    assert frechet_distance(torch.ones(5, 3), line.half()) == pytest.approx(3 + 1.2)


def test_statistics_are_stored_as_other_tools_store_them(tmp_path):
    a, b = np.random.default_rng(0).normal(size=(2, 6, 10))
    Statistics.of(a, "net").save(tmp_path / "ours.npz")
    np.savez(tmp_path / "theirs.npz", mu=a.mean(0).astype("f4"), sigma=np.cov(a.T).astype("f4"))
    np.testing.assert_allclose(np.load(tmp_path / "ours.npz")["sigma"], np.cov(a.T), atol=1e-12)
    for name in "ours.npz", "theirs.npz":
        found = Statistics.of(b).distance(Statistics.load(tmp_path / name))
        assert found == pytest.approx(frechet_distance(a, b), rel=1e-4)
    for arrays in {"mu": a[0]}, {"mu": a[0], "sigma": -np.eye(10)}, {"mu": [print], "sigma": a}:
        np.savez(tmp_path / "bad.npz", **arrays)
        with pytest.raises(ValueError, match="bad.npz"):
            Statistics.load(tmp_path / "bad.npz")


@settings(max_examples=40)
@given(
    st.sampled_from(["plain", "lattice", "repeats", "clusters", "same"]),
    st.integers(4, 90),
    st.integers(4, 90),
    st.integers(1, 9),
    st.integers(1, 3),
    st.integers(0, 99),
)
def test_precision_and_recall_equal_the_whole_matrix(kind, count, other_count, width, k, seed):
    a, b = torch.randn(
        count + other_count, width, generator=torch.Generator().manual_seed(seed)
    ).split([count, other_count])
    match kind:
        case "lattice":
            a, b = a.round(), (2 * b).round()
        case "repeats":
            a = torch.cat([a, b])[torch.arange(count) % 3 * 2]
        case "clusters":  # float32 products cannot tell neighbours apart
            a[::2] += 1e4
            b[::2] += 1e4
        case "same":
            b = a

    def share(points, balls):
        def squares(x):
            return (x.double()[:, None] - balls).square().sum(2)

        return (squares(points) <= squares(balls).kthvalue(k + 1)[0]).any(1).double().mean().item()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifolds, "TILE", 32)
        assert precision_recall(a, b, k) == pytest.approx((share(a, b), share(b, a)))


def test_inception_score_counts_confident_classes():
    assert inception_score(1e3 * torch.eye(4).repeat(5, 1), splits=1) == pytest.approx((4, 0))
    assert inception_score(torch.zeros(20, 4)) == pytest.approx((1, 0))


@pytest.mark.parametrize("metric", [frechet_distance, precision_recall])
def test_errors(metric):
    good = torch.rand(5, 3)
    for bad, message in (
        (good[:1], "has 1 image,"),
        (good[:, :2], "lengths"),
        (good / 0, "infinity"),
        (good[0], "shape"),
    ):
        with pytest.raises(ValueError, match=message):
            metric(good, bad)

"""The nearest-code lookup beside its peers."""

import functools
import math

import pytest

import cige_fast as cige
from bench import workloads
from bench.cpu_peers import LOOKUPS
from tests.inputs import HARD, codes_and_latents

MOST_CHECKED = 4096  # latents
FAST = ["cige_fast", "FAISS", "chunked BLAS", "torch.cdist"]
GAUSSIAN = [(8192, 64, 16), *((16384, dim, images) for dim in (4, 8, 256) for images in (1, 256))]
gaussian = functools.lru_cache(1)(functools.partial(codes_and_latents, "gaussian"))


def compare(measure, work, name, codes, latents, peers_can_fail=False):
    """Times the lookup of that name, and records the share of its codes that are wrong."""

    def check(ids):
        some = slice(None, None, math.ceil(len(latents) / MOST_CHECKED))
        exact = cige.Codebook(codes).lookup(latents[some], "reference")
        wrong = workloads.share_wrong(ids[some], exact, latents[some], codes)
        if name == "cige_fast":
            assert wrong == 0
        elif not peers_can_fail:
            assert wrong <= 0.05
        return {"wrong": wrong}

    lookup = LOOKUPS[name](codes, latents[:2048])
    measure(work, name, lambda: lookup(latents), check)


@pytest.mark.parametrize("name", LOOKUPS)
def test_trained(measure, reward, pairs, name):
    codes, latents = workloads.latents(reward.tokenizer, pairs[1][:16])
    compare(measure, "lookup, trained 8192×64, 16 images", name, codes, latents)


@pytest.fixture(scope="module", params=["pixel", "feature"])
def kmeans(request, pairs):
    """The kind of vectors, and a codebook that was fitted to them with its latents."""
    vectors = {"pixel": workloads.grey_patches, "feature": workloads.hidden_features}[request.param]
    return request.param, workloads.kmeans_codebook(vectors(pairs[1]), 16 * 1024)


@pytest.mark.parametrize("name", FAST)
def test_other_trained_codebooks(measure, kmeans, name):
    kind, (codes, latents) = kmeans
    compare(measure, f"lookup, {kind} k-means 8192×64, 16 images", name, codes, latents)


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("size, dim, images", GAUSSIAN)
def test_gaussian(measure, size, dim, images, name):
    amount = "1 image" if images == 1 else f"{images} images"
    work = f"lookup, Gaussian {size}×{dim}, {amount}"
    compare(measure, work, name, *gaussian(size, dim, images * 1024))


@pytest.mark.parametrize("name", ["cige_fast", "chunked BLAS"])
@pytest.mark.parametrize("kind", [*HARD, "trained codes, Gaussian latents"])
def test_hard(measure, reward, kind, name):
    codes, latents = codes_and_latents(kind if kind in HARD else "gaussian", 8192, 64, 2048)
    if kind not in HARD:
        codes = reward.tokenizer.weights["codebook"]
    compare(measure, f"hard lookup, {kind}", name, codes, latents, peers_can_fail=True)


@pytest.mark.parametrize("size, dim", [(8192, 64), (16384, 256)])
def test_preparation(measure, size, dim):
    codes = gaussian(size, dim, 1)[0]

    def check(codebook):
        assert codebook.lookup(codes[:9]).tolist() == list(range(9))

    measure("Codebook()", f"{size}×{dim}", lambda: cige.Codebook(codes), check)

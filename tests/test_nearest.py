import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cige_fast as cige
from cige_fast.data.images import Pixels
from cige_fast.tokenizers.loading import SHIPPED
from tests.inputs import HARD, codes_and_latents


def assert_nearest(on, codes, latents, k, metric="l2"):
    codebook = cige.Codebook(codes, metric)
    k = min(k, codebook.distinct)
    ids, squares = (part.cpu() for part in codebook.nearest(on(latents), k, on.backend))
    latents = latents.double()
    codes = codes.double()
    if metric == "cosine":
        latents, codes = (
            torch.nan_to_num(x / x.norm(dim=1, keepdim=True)) for x in (latents, codes)
        )
    distances = torch.cdist(latents, codes, 2, "donot_use_mm_for_euclid_dist").square()
    groups = codes.unique(dim=0, return_inverse=True)[1]
    repeated = (groups[:, None] == groups).tril(-1).any(1)
    best = distances.masked_fill(repeated, torch.inf).sort(1)[0][:, :k]
    found = distances.gather(1, ids)
    assert not repeated[ids].any() and (ids.sort(1)[0].diff(dim=1) > 0).all()
    torch.testing.assert_close(found, best, rtol=1e-9, atol=1e-28 * (metric == "cosine"))
    torch.testing.assert_close(squares, found.float(), rtol=1e-6, atol=1e-28)


def test_property(on):
    @settings(max_examples=30 if on.backend == "cpp" else 6)
    @given(
        st.sampled_from(["gaussian", "low rank", *HARD]),
        st.integers(1, 100 if on.interpreted else 2500),
        st.sampled_from([2, 33]) if on.backend == "triton" else st.integers(1, 70),
        st.sampled_from([1, 2, 5, 16, 32]),
        st.sampled_from(["l2", "cosine"]),
    )
    def check(kind, size, dim, k, metric):
        assert_nearest(on, *codes_and_latents(kind, size, dim, 37), k, metric)

    check()


@pytest.mark.parametrize("name", SHIPPED)
def test_real_latents(on, photos, name):
    tokenizer = cige.load_tokenizer(name)
    pixels = Pixels(torch.from_numpy(photos).permute(0, 3, 1, 2), 0, 255)
    latents = tokenizer.latents(pixels).flatten(0, 2)[::37]
    codes = tokenizer.weights["codebook"]
    if on.interpreted:
        latents = latents[:32]
        codes = codes[:: max(1, len(codes) // 128)]
    assert_nearest(on, codes, latents, 16, tokenizer.codebook.metric)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_broken_latent_is_flagged_alone(on, bad):
    codes, latents = codes_and_latents("gaussian", 20, 2, 3)
    latents[1, 0] = bad
    codebook = cige.Codebook(codes)
    ids, squares = codebook.nearest(on(latents), 4, on.backend)
    assert (ids[1] == -1).all() and squares[1].isnan().all()
    assert ids[::2, 0].tolist() == codebook.lookup(latents[::2]).tolist()
    assert codebook.nearest(on(latents[:0]), 4, on.backend)[0].shape == (0, 4)


@pytest.mark.parametrize("offset", [0, 2], ids=["all around", "to one side"])
def test_a_codebook_in_two_halves(on, offset):
    torch.manual_seed(0)
    codes = torch.block_diag(torch.randn(40, 3) + offset, torch.randn(50, 3) + offset)
    codes = torch.cat([codes, codes[:5]])[torch.randperm(95)]
    latents = torch.randn(24 if on.interpreted else 500, 6)
    latents[0::3, :3] = 0
    latents[1::3, 3:] = 0
    latents[3, 4] = torch.nan
    latents[4] = 0
    codebook = cige.Codebook(codes, "cosine")
    if on.backend == "cpp":
        assert codebook.for_backend("cpp", on.device).strategy == "halves"
    expected = codebook.nearest(latents, 16, "reference")
    found = codebook.nearest(on(latents), 16, on.backend)
    torch.testing.assert_close(
        found.squared_distances.cpu(), expected.squared_distances, equal_nan=True
    )
    # Codes at right angles are equally far, so the ids are held to their cosines.
    for ids in found.ids[:, 0].cpu(), codebook.lookup(on(latents), on.backend, check=False).cpu():
        cosines = torch.cosine_similarity(latents, codes[ids])
        best = torch.cosine_similarity(latents, codes[expected.ids[:, 0]])
        torch.testing.assert_close(cosines, best, equal_nan=True)
        assert ids[3] == -1

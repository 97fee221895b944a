"""The two ops that only `reward_loss` uses: the nearest codes, and each token's credit."""

import faiss
import numpy as np
import pytest
import torch

from bench import workloads
from cige_fast.ops.credit import credit
from cige_fast.scoring import score_settings

K = 16


@pytest.mark.parametrize("name", ["cige_fast", "FAISS", "chunked BLAS"])
def test_nearest(measure, reward, pairs, name):
    tokenizer = reward.tokenizer
    codes, latents = workloads.latents(tokenizer, pairs[0][:16])
    squares = codes.square().sum(1)
    index = faiss.IndexFlatL2(64)
    index.add(codes.numpy())

    def blas():
        parts = (torch.addmm(squares, part, codes.T, alpha=-2) for part in latents.split(128))
        return torch.cat([part.topk(K, largest=False)[1] for part in parts])

    call = {
        "cige_fast": lambda: tokenizer.codebook.nearest(latents, K).ids,
        "FAISS": lambda: index.search(latents.numpy(), K)[1],
        "chunked BLAS": blas,
    }[name]
    expected = tokenizer.codebook.nearest(latents[::64], K, "reference").ids.numpy()

    def check(ids):
        wrong = (np.asarray(ids)[::64] != expected).mean()
        assert wrong <= (0 if name == "cige_fast" else 0.01)
        return {"wrong": wrong}

    measure(f"nearest {K} codes, trained 8192×64, 16 images", name, call, check)


def test_credit(measure, reward, pairs):
    ours = reward.tokenize(pairs[0])
    theirs = reward.tokenize(pairs[1])[:, None]
    table = reward.index.table
    settings = score_settings(reward.index, reward.beta, reward.tf)

    def call():
        return credit(ours, theirs, table, settings, "auto")

    def check(found):
        expected = credit(ours[:2], theirs[:2], table, settings, "reference")
        torch.testing.assert_close(found[:2], expected)

    measure("token scoring, n = 2, 256 pairs", "cige_fast, with each token's credit", call, check)

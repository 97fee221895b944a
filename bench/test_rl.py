import faiss
import numpy as np
import pytest
import torch

from cige_fast.data.images import Pixels
from cige_fast.ops.credit import credit
from cige_fast.rl import reward_loss
from cige_fast.scoring import score_settings

K = 16


@pytest.mark.parametrize("name", ["cige_fast", "FAISS", "chunked BLAS"])
def test_nearest(measure, reward, pairs, name):
    tokenizer = reward.tokenizer
    pixels = Pixels(pairs[0][:16])
    latents, codes = tokenizer.latents(pixels).view(-1, 64), tokenizer.weights["codebook"]
    index, squares = faiss.IndexFlatL2(64), codes.square().sum(1)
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
    ours, theirs = reward.tokenize(pairs[0]), reward.tokenize(pairs[1])[:, None]
    settings = reward.index.table, score_settings(reward.index, 0.25, "count")

    def check(found):
        torch.testing.assert_close(found[:2], credit(ours[:2], theirs[:2], *settings, "reference"))

    work = "token scoring, n = 2, 256 pairs"
    measure(
        work,
        "cige_fast, with each token's credit",
        lambda: credit(ours, theirs, *settings, "auto"),
        check,
    )


def test_reward_loss(measure, reward, pairs):
    generated, reference = (part[:32] for part in pairs)

    def call():
        pixels = generated.clone().requires_grad_()
        loss = reward_loss(reward, pixels, reference)
        return loss, *torch.autograd.grad(loss, pixels)

    def check(found):
        assert found[0].item() == pytest.approx(
            -reward(generated, reference).mean().item(), abs=1e-4
        )
        assert found[1].any()

    measure("images to rewards, 32 pairs", "cige_fast, `reward_loss` and its gradient", call, check)

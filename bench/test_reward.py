"""The whole reward with the VQ-VAE, its encoder and its memory."""

import subprocess
import sys

import numpy as np
import pytest

from bench import cpu_peers, workloads
from bench.torch_peers import eager_encoder
from cige_fast.data.images import Pixels


def close_to(expected, tolerance):
    """A check of a call's values. A token that rounding flips moves a score by about 0.001."""
    return lambda scores: np.testing.assert_allclose(scores, expected, atol=tolerance)


@pytest.mark.parametrize(
    "name",
    [
        "cige_fast",
        "cige_fast, bf16",
        "cige_fast, tokenised references",
        "cige_fast, one at a time",
        "eager + FAISS + NumPy",
    ],
)
def test_images_to_rewards(measure, reward, pairs, name):
    generated, reference = (images[:32] for images in pairs)
    encode = cpu_peers.in_chunks(eager_encoder(reward.tokenizer, "cpu"), 4)
    tokens = reward.tokenize(reference)
    rough = workloads.paper_reward(precision="bf16")
    lookup = cpu_peers.faiss_lookup(*workloads.latents(reward.tokenizer, reference[:2]))

    def peer_tokens(images):
        return lookup(encode(images).flatten(0, 2)).view(-1, 32, 32).numpy()

    def peer():
        return cpu_peers.numpy_scores(peer_tokens(generated), peer_tokens(reference), reward.index)

    call = {
        "cige_fast": lambda: reward(generated, reference),
        "cige_fast, bf16": lambda: rough(generated, reference),
        "cige_fast, tokenised references": lambda: reward(generated, tokens),
        "cige_fast, one at a time": lambda: [
            reward(a[None], b[None]).item() for a, b in zip(generated, reference, strict=True)
        ],
        "eager + FAISS + NumPy": peer,
    }[name]
    tolerance = 0.1 if "bf16" in name else 5e-3
    measure("images to rewards, 32 pairs", name, call, close_to(peer(), tolerance))


@pytest.mark.parametrize("name", ["cige_fast", "eager"])
def test_encoder(measure, reward, pairs, name):
    eager = eager_encoder(reward.tokenizer, "cpu")
    images = pairs[1][:32].split(8 if name == "cige_fast" else 4)
    encode = eager if name == "eager" else lambda part: reward.tokenizer.latents(Pixels(part))

    def call():
        for part in images:
            latents = encode(part)
        return latents

    measure("encoder, 32 images", name, call, close_to(eager(images[-1]), 1e-3))


MEMORY = """
import torch
from bench.workloads import paper_reward, peak_memory
reward = paper_reward()
images = torch.rand(2, 2048, 3, 256, 256)
before = peak_memory()
assert reward(*images).shape == (2048,)
print(peak_memory() - before)
"""


def test_memory(rows):
    extra = int(subprocess.check_output([sys.executable, "-c", MEMORY]))
    rows.append({"work": "memory", "name": "2,048 pairs", "bytes": extra})

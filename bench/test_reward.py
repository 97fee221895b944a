import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import cige_fast as cige
from bench import cpu_peers, workloads
from bench.torch_peers import eager_encoder
from cige_fast import cli
from cige_fast.data import damage
from cige_fast.data.files import read_image
from cige_fast.data.images import Pixels


def close_to(expected, tolerance=5e-3):
    """A token that rounding flips moves a score by about 0.001."""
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
    encode, tokens, rough = (
        eager_encoder(reward.tokenizer, "cpu"),
        reward.tokenize(reference),
        cige.Reward(precision="bf16"),
    )
    lookup = cpu_peers.faiss_lookup(*workloads.latents(reward.tokenizer, reference[:2]))

    def peer():
        grids = (
            lookup(cpu_peers.in_chunks(encode, 4)(x).flatten(0, 2)).view(-1, 32, 32).numpy()
            for x in (generated, reference)
        )
        return cpu_peers.numpy_scores(*grids, reward.index)

    call = {
        "cige_fast": lambda: reward(generated, reference),
        "cige_fast, bf16": lambda: rough(generated, reference),
        "cige_fast, tokenised references": lambda: reward(generated, tokens),
        "cige_fast, one at a time": lambda: [
            reward(a[None], b[None]).item() for a, b in zip(generated, reference, strict=True)
        ],
        "eager + FAISS + NumPy": peer,
    }[name]
    measure(
        "images to rewards, 32 pairs", name, call, close_to(peer(), 0.1 if "bf16" in name else 5e-3)
    )


@pytest.mark.parametrize("name", ["cige_fast", "eager"])
def test_encoder(measure, reward, pairs, name):
    eager, images = (
        eager_encoder(reward.tokenizer, "cpu"),
        pairs[1][:32].split(8 if name == "cige_fast" else 4),
    )
    encode = eager if name == "eager" else lambda part: reward.tokenizer.latents(Pixels(part))

    def call():
        for part in images:
            latents = encode(part)
        return latents

    measure("encoder, 32 images", name, call, close_to(eager(images[-1]), 1e-3))


@pytest.fixture(scope="module")
def jpegs(folder, tmp_path_factory):
    """Two folders of 1,000 JPEGs, and beside each its decoded pixels."""
    root, clean = tmp_path_factory.mktemp("jpegs"), workloads.photos(folder, 1000)
    for name, photos in ("generated", damage.blur(clean, 2)), ("reference", clean):
        (root / name).mkdir()
        for number, photo in enumerate(photos):
            Image.fromarray(photo).save(root / name / f"{number:04}.jpg", quality=90)
        np.save(
            root / f"{name}.npy", [read_image(path) for path in sorted((root / name).iterdir())]
        )
    return [str(root / "generated"), str(root / "reference")]


IN_MEMORY = """
import sys, numpy, cige_fast
print(float(cige_fast.Reward()(*(numpy.load(name + ".npy", "c") for name in sys.argv[1:])).mean()))
"""


@pytest.mark.parametrize("name", ["cige score", "Reward"])
@pytest.mark.parametrize("start", ["Python running", "new process"])
def test_command(measure, reward, jpegs, capsys, start, name):
    pixels = [np.load(f"{folder}.npy") for folder in jpegs]

    def call():
        if start == "new process":
            arguments = (
                ["-c", IN_MEMORY] if name == "Reward" else ["-m", "cige_fast", "score", "--json"]
            )
            return json.loads(subprocess.check_output([sys.executable, *arguments, *jpegs]))
        if name == "Reward":
            return float(reward(*pixels).mean())
        cli.main(["score", "--json", *jpegs])
        return json.loads(capsys.readouterr().out)

    def check(result):
        mean = result if name == "Reward" else result["mean"]
        assert mean == pytest.approx(float(reward(*pixels).mean()), abs=1e-6)

    measure(f"1,000 pairs of JPEGs, {start}", name, call, check)


MEMORY = """
import torch, cige_fast
from bench.workloads import peak_memory
reward, images = cige_fast.Reward(), torch.rand(2, 2048, 3, 256, 256)
before = peak_memory()
assert reward(*images).shape == (2048,)
print(peak_memory() - before)
"""


def test_memory(rows):
    extra = int(subprocess.check_output([sys.executable, "-c", MEMORY]))
    rows.append({"work": "memory", "name": "2,048 pairs", "bytes": extra})

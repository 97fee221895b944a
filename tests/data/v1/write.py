"""Writes this folder's indexes, banks, tokenizers and statistics, with their scores.

Run it with release 0.2.0 (commit ee2c99d) as `cige_fast`. The tests import only `pictures`.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import cige_fast as cige

HERE = Path(__file__).parent


def pictures(side):
    """Eight overlapping crops, as uint8 [8, side, side, 3]. None needs resizing to be scored."""
    picture = np.asarray(Image.open(HERE.parent / "cases/picture.png").convert("RGB"))
    tiled = np.tile(picture, (3, 3, 1))
    return np.stack([tiled[8 * n : 8 * n + side, 16 * n : 16 * n + side] for n in range(8)])


def run(*arguments):
    from cige_fast.cli import main

    assert main([*map(str, arguments), "--device", "cpu"]) == 0


def write_inputs(folder):
    """Forty small pictures, and a tiny backbone."""
    import transformers

    (folder / "photos").mkdir()
    for number in range(40):
        pixels = np.roll(pictures(32)[number % 8], number, axis=0)
        Image.fromarray(pixels // (1 + number % 2)).save(folder / f"photos/{number}.png")
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8
    )
    transformers.Dinov2Model(config).save_pretrained(folder / "model")
    processor = {"image_processor_type": "BitImageProcessor"}
    processor |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "model/preprocessor_config.json").write_text(json.dumps(processor))


def write_files(inputs):
    from cige_fast.tokenizers.vqvae import VQVAE

    large = pictures(256)
    tokenizer = cige.load_tokenizer()
    tokens = tokenizer(large)
    cige.Index.build([tokens[:3]], tokenizer=tokenizer).save(HERE / "index.safetensors")
    cige.Index.build([tokens[:3]]).save(HERE / "unbound-index.safetensors")
    cige.Bank.build({"a cat ": large[1], 7: list(large[2:4])}).save(HERE / "bank.safetensors")
    cige.Bank(["a cat ", 7, 7], tokens[1:4]).save(HERE / "unbound-bank.safetensors")
    small = cige.Bank.build({"a cat ": pictures(64)[1], 7: list(pictures(64)[2:4])}, size=64)
    small.save(HERE / "bank-64.safetensors")

    # Coarse weights keep the file small once it is compressed.
    weights = {name: (part * 32).round() / 32 for name, part in tokenizer.weights.items()}
    weights["codebook"] = weights["codebook"][tokens.unique()[::8]]
    trained = VQVAE(weights)
    trained.save(HERE / "trained")
    cige.Index.build([trained(large[:3])], 2, trained).save(HERE / "trained/index.safetensors")

    photos = inputs / "photos"
    model = inputs / "model"
    fitting = "--backbone", model, "--codebook-size", 8, "--size", 32
    run("tokenizer", "fit", photos, "-o", HERE / "fitted", *fitting)
    run("stats", photos, "-o", HERE / "statistics.npz", "--backbone", model, "--backbone-size", 32)


def scores():
    from cige_fast.metrics import Statistics

    found = {}
    for name, side, options in [
        ("index.safetensors", 256, {"index": HERE / "index.safetensors"}),
        ("unbound-index.safetensors", 256, {"index": HERE / "unbound-index.safetensors"}),
        ("trained", 256, {"tokenizer": HERE / "trained"}),
        ("fitted", 32, {"tokenizer": HERE / "fitted"}),
    ]:
        reward = cige.Reward(**options)
        found[name] = {
            "scores": reward(pictures(side)[:2], pictures(side)[2:4]).tolist(),
            "tokenizer": reward.tokenizer.hash,
            "index": reward.index.hash,
        }
    for name, side in ("bank", 256), ("unbound-bank", 256), ("bank-64", 64):
        references = cige.Bank.load(HERE / f"{name}.safetensors")[["a cat ", 7]]
        against = cige.Reward(size=side)(pictures(side)[:2], references)
        found[f"{name}.safetensors"] = {"scores": against.tolist()}
    stored = Statistics.load(HERE / "statistics.npz")
    half = Statistics.of(stored.features[:20])
    found["statistics.npz"] = {"distance": half.distance(stored), "backbone": stored.backbone}
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_inputs(Path(temporary))
        write_files(Path(temporary))
    (HERE / "scores.json").write_text(json.dumps(scores(), indent=1) + "\n")

"""Files that release 0.2.0 wrote open whole, and give the scores that it gave."""

import json
from pathlib import Path

import pytest
from PIL import Image

import cige_fast as cige
from cige_fast.metrics import Statistics
from tests.data.v1.write import pictures

OLD = Path(__file__).parent / "data/v1"
RECORDED = json.loads((OLD / "scores.json").read_text())


def as_recorded(name):
    return pytest.approx(RECORDED[name]["scores"], abs=1e-6)


@pytest.mark.parametrize(
    "name, argument, side",
    [
        ("index.safetensors", "index", 256),
        ("unbound-index.safetensors", "index", 256),
        ("trained", "tokenizer", 256),
        ("fitted", "tokenizer", 32),
    ],
)
def test_indexes_and_tokenizers(name, argument, side):
    if name == "fitted":
        pytest.importorskip("transformers")
    reward = cige.Reward(**{argument: OLD / name}, tf="count")
    assert reward.tokenizer.hash == RECORDED[name]["tokenizer"]
    assert reward.index.hash == RECORDED[name]["index"]
    assert reward(pictures(side)[:2], pictures(side)[2:4]).tolist() == as_recorded(name)


@pytest.mark.parametrize("stem, side", [("bank", 256), ("unbound-bank", 256), ("bank-64", 64)])
def test_banks(stem, side, command, tmp_path):
    path = OLD / f"{stem}.safetensors"
    bank = cige.Bank.load(path)
    reward = cige.Reward(bank.shipped_tokenizer, tf="count", size=bank.size)
    assert reward(pictures(side)[:2], bank[["a cat ", 7]]).tolist() == as_recorded(path.name)

    for number in range(2):
        Image.fromarray(pictures(side)[number]).save(tmp_path / f"{number}.png")
    (tmp_path / "samples.csv").write_text("image,prompt\n0.png,a cat\n1.png,7")
    result = command("score", tmp_path / "samples.csv", path, "--tf", "count", "--json")
    assert list(result["scores"].values()) == as_recorded(path.name)


def test_statistics():
    stored = Statistics.load(OLD / "statistics.npz")
    recorded = RECORDED["statistics.npz"]
    assert stored.backbone == recorded["backbone"] and len(stored.features) == 40
    distance = Statistics.of(stored.features[:20]).distance(stored)
    assert distance == pytest.approx(recorded["distance"], rel=1e-4)


@pytest.mark.parametrize("kind, name", [(cige.Index, "index"), (cige.Bank, "bank")])
def test_only_old_files_with_no_tokenizer_bring_vqvae(kind, name, tmp_path):
    kind.load(OLD / f"unbound-{name}.safetensors").save(tmp_path / "again")
    assert kind.load(tmp_path / "again").shipped_tokenizer == "vqvae"
    tokens = cige.Bank.load(OLD / "bank.safetensors").tokens
    new = cige.Index.build([tokens]) if name == "index" else cige.Bank(range(3), tokens)
    new.save(tmp_path / "new")
    assert kind.load(tmp_path / "new").shipped_tokenizer is None


def test_any_other_mismatch_says_what_to_pass(reward):
    with pytest.raises(ValueError, match='pass tokenizer="vqvae"'):
        cige.Reward("perceptual", OLD / "index.safetensors")
    with pytest.raises(ValueError, match=f"{RECORDED['trained']['tokenizer'][:12]}.*pass that"):
        cige.Reward(index=OLD / "trained/index.safetensors")
    references = cige.Bank.load(OLD / "bank-64.safetensors")[[7]]
    with pytest.raises(ValueError, match="vqvae.*64"):
        reward(pictures(64)[:1], references)

import json
import subprocess
import sys

import pytest
import torch
from PIL import Image

import cige_fast as cige
from cige_fast import damage
from cige_fast.cli import main


@pytest.fixture
def folders(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, pixels, extension in (
        ("generated", damage.blur(photos, 2), "png"),
        ("reference", photos, "BMP"),
    ):
        (tmp_path / name).mkdir()
        for number in range(20):
            Image.fromarray(pixels[number % 4]).save(tmp_path / name / f"{number:02}.{extension}")
    return "generated", "reference"


def test_score_prints_one_object(folders, reward, photos):
    command = [sys.executable, "-m", "cige_fast", "score", *folders, "--json", "--device", "cpu"]
    result = json.loads(subprocess.check_output(command))
    expected = reward(damage.blur(photos, 2), photos).repeat(5)
    assert result["scores"] == {
        f"{number:02}": score for number, score in enumerate(expected.tolist())
    }
    assert result["mean"] == pytest.approx(expected.mean().item())
    assert (result["count"], result["signature"]) == (20, reward.signature)


def test_score_of_two_files_with_options(folders, capsys):
    assert (
        main(["score", "reference/00.BMP", "reference/04.BMP", "--tf", "log", "--size", "64"]) == 0
    )
    output = capsys.readouterr().out
    assert output.startswith("CIGE 1.0000") and "tf:log|resize:64x64" in output


def test_an_unreadable_image_is_named(folders, tmp_path, capsys):
    (tmp_path / "generated" / "17.png").write_bytes(b"")
    assert main(["score", *folders, "--json"]) == 1
    printed = capsys.readouterr()
    assert "17.png" in printed.err and not printed.out


def test_index_build(folders, reward, photos, tmp_path, capsys):
    for _ in range(2):  # it may replace an index
        assert (
            main(["index", "build", "reference", "-o", "new/index", "-n", "3", "--device", "cpu"])
            == 0
        )
    expected = cige.Index.build([reward.tokenize(photos)] * 5, 3, reward.tokenizer)
    assert cige.Index.load("new/index").hash == expected.hash
    assert main(["score", *folders, "--index", "new/index"]) == 0
    assert "n:3" in capsys.readouterr().out
    photo = (tmp_path / "reference" / "00.BMP").read_bytes()
    assert main(["index", "build", "reference", "-o", "reference/00.BMP"]) == 1
    assert (tmp_path / "reference" / "00.BMP").read_bytes() == photo


def test_demo(capsys):
    assert main(["demo", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert "back end: cpp" in output and "pairs/s" in output


def test_tokenizer_train(folders, photos, capsys):
    from transformers import ResNetConfig, ResNetForImageClassification

    ResNetForImageClassification(
        ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    ).save_pretrained("resnet")
    command = "tokenizer train reference -o mine --steps 150 --batch-size 4 --codebook-size 64 --perceptual-model resnet"
    assert main(command.split()) == 0
    reward = cige.Reward("mine")
    assert 8 < len(reward.tokenize(photos).unique()) <= 64 and reward.index.documents == 160
    assert (reward(photos, photos) > reward(photos[::-1], photos)).all()
    assert main(command.split()) == 1 and "exists" in capsys.readouterr().err


def test_the_folded_encoder_equals_the_trained_one():
    from cige_fast.images import Pixels
    from cige_fast.tokenizers.networks import Encoder
    from cige_fast.tokenizers.vqvae import VQVAE

    torch.manual_seed(0)
    encoder, images = Encoder(), torch.rand(2, 3, 32, 48)
    for _ in range(30):
        encoder(images)  # moves the normalisations' statistics
    tokenizer = VQVAE({**encoder.folded(), "codebook": torch.eye(64)})
    expected = encoder.eval()(images).permute(0, 2, 3, 1)
    assert torch.allclose(tokenizer.latents(Pixels(images)), expected, atol=1e-4)

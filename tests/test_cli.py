import json
import signal
import subprocess
import sys

import pytest
import torch
from PIL import Image

import cige_fast as cige
from cige_fast.cli import main
from cige_fast.data import damage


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


def printed(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_bank_build(folders, reward, photos, tmp_path):
    (tmp_path / "prompts.csv").write_text(
        'prompt,image\n"a cat, asleep",reference/01.BMP\n"a cat, asleep",reference/02.BMP'
    )
    for source, options, key, count in [
        ("reference", [], "01", 1),
        ("prompts.csv", [], "a cat, asleep", 2),
        (".", ["--by-folder"], "reference", 20),
    ]:
        assert main(["bank", "build", source, "-o", "bank", *options]) == 0
        tokens = cige.Bank.load("bank")[[key]].items
        assert len(tokens) == count and (tokens == reward.tokenize(photos[1:2])).all((1, 2)).any()


KILLED = """
import os, signal, sys
from cige_fast.cli import main
from cige_fast.index import build, resumable
resumable.RUN_IMAGES, write, calls = 6, build.write_run, []
def write_then_die(*arguments):
    calls.append(write(*arguments))
    if len(calls) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
build.write_run = write_then_die
main(sys.argv[1:])
"""


def test_index_build_resumes_after_a_kill(folders, photos, tmp_path, capsys, monkeypatch):
    command = ["index", "build", "reference", "-o"]
    assert (
        subprocess.run([sys.executable, "-c", KILLED, *command, "resumed"]).returncode
        == -signal.SIGKILL
    )
    Image.fromarray(photos[0, ::-1]).save("reference/07.BMP")  # so the second run is stale
    assert main([*command, "whole"]) == 0
    monkeypatch.setattr("cige_fast.index.resumable.RUN_IMAGES", 6)
    assert main([*command, "resumed"]) == 0 and "1 of 4 runs are done" in capsys.readouterr().err
    facts = printed(capsys, "index", "info", "resumed")
    assert facts == printed(capsys, "index", "info", "whole") and facts["images"] == 20
    assert not list(tmp_path.glob(".*"))


def test_five_images_over_two_ranks(folders, tmp_path, torchrun, capsys):
    for path in tmp_path.glob("*/*"):
        if int(path.stem) >= 5:
            path.unlink()
    for kind, load in (
        ("index", lambda path: cige.Index.load(path).hash),
        ("bank", lambda path: cige.Bank.load(path).tokens.tolist()),
    ):
        assert (
            torchrun("-m", "cige_fast", kind, "build", "reference", "-o", f"{kind}2").returncode
            == 0
        )
        assert main([kind, "build", "reference", "-o", f"{kind}1"]) == 0
        assert load(f"{kind}2") == load(f"{kind}1")
    assert json.loads(torchrun("-m", "cige_fast", "score", *folders, "--json").stdout) == printed(
        capsys, "score", *folders
    )


def test_demo(capsys):
    assert main(["demo", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert "back end: cpp" in output and "pairs/s" in output


def test_tokenizer_train(folders, photos, capsys):
    from transformers import ResNetConfig, ResNetForImageClassification

    ResNetForImageClassification(
        ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    ).save_pretrained("resnet")
    command = "tokenizer train reference -o mine --perceptual-model resnet"
    command += " --steps 150 --batch-size 4 --codebook-size 64"
    assert main(command.split()) == 0
    reward = cige.Reward("mine")
    assert 8 < len(reward.tokenize(photos).unique()) <= 64 and reward.index.documents == 160
    assert (reward(photos, photos) > reward(photos[::-1], photos)).all()
    assert main(command.split()) == 1 and "exists" in capsys.readouterr().err


def test_the_folded_encoder_equals_the_trained_one():
    from cige_fast.data.images import Pixels
    from cige_fast.tokenizers.vqvae import VQVAE
    from cige_fast.training.networks import Encoder

    torch.manual_seed(0)
    encoder, images = Encoder(), torch.rand(2, 3, 32, 48)
    for _ in range(30):
        encoder(images)  # moves the normalisations' statistics
    tokenizer = VQVAE({**encoder.folded(), "codebook": torch.eye(64)})
    expected = encoder.eval()(images).permute(0, 2, 3, 1)
    assert torch.allclose(tokenizer.latents(Pixels(images)), expected, atol=1e-4)

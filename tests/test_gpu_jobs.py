"""Whole jobs on a GPU, with small random models: training, the metrics and a physical scorer.

Other tests cover the same commands on the CPU. With CIGE_TEST_JOBS=1 these run there too.
"""

import json
import math
import os

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import cige_fast as cige
from cige_fast.cli import main
from cige_fast.cli import tokenizer as tokenizer_command
from cige_fast.data import damage
from cige_fast.training.perceptual import distillation
from tests import people
from tests.small_models import UNET
from tests.test_distil import pooled_colours

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.skipif(
    DEVICE == "cpu" and not os.environ.get("CIGE_TEST_JOBS"), reason="needs a CUDA GPU"
)


def need(*packages):
    for package in packages:
        pytest.importorskip(package)


def write_images(folder, images):
    folder.mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number:02}.png")
    return folder


def gpu_allocations():
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


@pytest.fixture
def run(capsys):
    """Runs `cige`, and checks that a GPU did work if it was asked to. Gives the command's JSON."""

    def run_on(*arguments, device=DEVICE):
        capsys.readouterr()
        before = gpu_allocations() if device == "cuda" else None
        status = main([*map(str, arguments), "--device", device])
        out, errors = capsys.readouterr()
        assert status == 0, errors
        assert before is None or gpu_allocations() > before + 10
        return json.loads(out) if "--json" in arguments else out

    return run_on


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_fine_tuning_with_the_default_reward(run, photos, tmp_path, precision):
    need("accelerate", "diffusers", "tensorboard")
    folder = write_images(tmp_path / "photos", photos[:, ::4, ::4])
    network = tmp_path / "unet.json"
    network.write_text(json.dumps(UNET))
    teacher = tmp_path / "teacher"
    student = tmp_path / "student"
    short = "--steps=4", "--batch-size=4", "--warmup=0"
    run("rl", "pretrain", folder, "--network", network, "-o", teacher, *short)
    run("rl", "distil", teacher, folder, "-o", student, *short)

    def tuned(name, *options):
        inputs = student, folder, "--teacher", teacher, "--mixed-precision", precision
        run("rl", "finetune", *inputs, "--size=64", "-o", tmp_path / name, *short, *options)
        weights = load_file(tmp_path / name / "unet" / "diffusion_pytorch_model.safetensors")
        return torch.cat([weights[key].flatten() for key in sorted(weights)])

    rewarded = tuned("rewarded", "--reward-weight=1", "--reward-sigma=80")
    control = tuned("control", "--reward-weight=0")
    assert rewarded.isfinite().all()
    # A GPU's runs need not repeat exactly, so the reward must do more than a rerun does.
    rerun = tuned("rerun", "--reward-weight=0")
    assert (rewarded - control).norm() > 2 * (rerun - control).norm()
    run("rl", "sample", tmp_path / "rewarded", "-o", tmp_path / "samples", "--count=2")
    assert len(list((tmp_path / "samples").iterdir())) == 2


def test_distilling_a_tokenizer(run, photos, tmp_path, monkeypatch):
    folder = write_images(tmp_path / "photos", photos)
    monkeypatch.setattr(distillation, "WARM_UP_STEPS", 1)
    monkeypatch.setattr(distillation, "SMALL_CROPS", distillation.Crops(64, 8))
    monkeypatch.setattr(distillation, "LARGE_CROPS", distillation.Crops(96, 4))
    monkeypatch.setattr(tokenizer_command, "load_pyramid", lambda *_: pooled_colours)
    small = "--steps=20", "--codebook-size=32", "--fitting-pictures=16", "--index-pictures=16"
    run("tokenizer", "distil", folder, "-o", tmp_path / "made", *small)
    reward = cige.Reward(tmp_path / "made", device=DEVICE)
    assert reward.matrix(photos, photos).argmax(1).tolist() == [0, 1, 2, 3]


def test_the_metrics_agree_with_the_cpu(run, photos, small_model, tmp_path):
    need("scipy", "transformers")
    real = np.concatenate([photos, photos[:2, ::-1]])
    generated = write_images(tmp_path / "generated", damage.blur(real, 1))
    reference = write_images(tmp_path / "real", real)
    captions = tmp_path / "captions.jsonl"
    rows = [{"file_name": f"{number:02}.png", "text": "two dogs"} for number in range(len(real))]
    captions.write_text("\n".join(map(json.dumps, rows)))
    arguments = (
        "eval",
        generated,
        reference,
        "--metrics=cige,psnr,ssim,fid,is,precision,recall,clipscore,soa,counting",
        f"--captions={captions}",
        f"--backbone={small_model('vit')}",
        f"--clip={small_model('clip')}",
        f"--detector={small_model('detr')}",
        "--json",
    )

    def values(device):
        figures = run(*arguments, device=device)["metrics"]
        return {name: figure["value"] for name, figure in figures.items()}

    found = values(DEVICE)
    assert len(found) >= 10 and all(map(math.isfinite, found.values()))
    assert found == pytest.approx(values("cpu"), rel=1e-2, abs=1e-4)


@pytest.mark.parametrize(
    "model, options",
    [("dinov2", ()), ("resnet", ("--epochs=6", "--learning-rate=0.02", "--batch-size=4"))],
    ids=["frozen", "tuned"],
)
def test_a_physical_scorer_learns_and_agrees_with_the_cpu(
    run, small_model, tmp_path, model, options
):
    need("scipy", "sklearn", "transformers")
    rng = np.random.default_rng(0)
    pictures = []
    rows = []
    for number in range(40):
        label = number % 2
        picture = people.picture(people.part_map(number // 4, None, rng, 40), rng)
        pictures.append(picture if label else picture // 4)  # a small model can see darkness
        rows.append({"image": f"images/{number:02}.png", "label": label, "group": number // 4})
    images = write_images(tmp_path / "images", pictures)
    labels = tmp_path / "labels.jsonl"
    labels.write_text("\n".join(map(json.dumps, rows)))
    scorer = tmp_path / "scorer"
    chosen = f"--model={small_model(model)}", "--size=32", *options
    report = run("physical", "train", labels, "-o", scorer, *chosen, "--json")
    assert report["test"]["auc"] > 0.9
    found = run("physical", "score", scorer, images, "--json")["scores"]
    expected = run("physical", "score", scorer, images, "--json", device="cpu")["scores"]
    assert found == pytest.approx(expected, abs=0.1)

"""The `cige rl` commands."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cige_fast.base import storage
from cige_fast.cli import main
from cige_fast.rl import checkpoint
from cige_fast.rl.data import Photos, Views
from cige_fast.rl.objectives import Finetuning
from tests.small_models import UNET

diffusers = pytest.importorskip("diffusers")
WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
SHORT = "--steps", 4, "--batch-size", 4, "--checkpoint-every", 1, "--warmup", 0


@pytest.fixture(scope="module")
def root(tmp_path_factory, photos):
    """Photos in two classes, and a teacher and a student that are conditioned on them."""
    root = tmp_path_factory.mktemp("rl")
    for number in range(6):
        for part in root / "photos" / ("cat", "dog")[number % 2], root / "heldout":
            part.mkdir(parents=True, exist_ok=True)
            Image.fromarray(photos[number % 4][:: 4 + number, ::4]).save(part / f"{number}.png")
    (root / "unet.json").write_text(json.dumps(UNET))
    for arguments in (
        (
            "pretrain",
            root / "photos",
            "--classes",
            "--network",
            root / "unet.json",
            "-o",
            root / "teacher",
        ),
        ("distil", root / "teacher", root / "photos", "-o", root / "student"),
    ):
        assert main(["rl", *map(str, (*arguments, *SHORT)), "--device", "cpu"]) == 0
    return root


def finetune(root, output, *options):
    inputs = root / "student", root / "photos", "--teacher", root / "teacher"
    return "rl", "finetune", *inputs, "--size", 32, "-o", output, *SHORT, "--samples", 4, *options


def weights(folder):
    return (folder / WEIGHTS).read_bytes()


def saved(folder):
    return storage.load(folder / checkpoint.FILE, checkpoint.KIND, checkpoint.FORMAT_VERSION)


def test_the_reward_changes_the_model_and_is_logged(root, tmp_path, command):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    command(*finetune(root, tmp_path / "a"))
    command(*finetune(root, tmp_path / "b", "--reward-weight", 0))
    assert (
        len({weights(folder) for folder in (tmp_path / "a", tmp_path / "b", root / "student")}) == 3
    )
    log = EventAccumulator(str(tmp_path / "a" / "logs")).Reload()
    assert {"loss", "cige", "entropy", "real_entropy"} <= set(log.Tags()["scalars"])
    assert [event.step for event in log.Scalars("cige")] == [0, 4]


def test_the_samples_are_the_pipelines(root, tmp_path, command):
    command(
        "rl",
        "sample",
        root / "student",
        "-o",
        tmp_path,
        "--count",
        3,
        "--steps",
        2,
        "--label",
        "dog",
        "--seed",
        7,
    )
    pipeline = diffusers.ConsistencyModelPipeline.from_pretrained(root / "student")
    [expected] = pipeline(1, 1, 2, generator=torch.Generator().manual_seed(9)).images
    files = sorted(tmp_path.iterdir())
    assert len(files) == 3
    assert np.abs(np.asarray(Image.open(files[2]), int) - np.asarray(expected)).max() <= 1


def test_a_preset_needs_no_teacher_and_yields_to_options(root, tmp_path, command, small_model):
    options = "--distance", "perceptual", "--perceptual-model", small_model("resnet"), "--size", 32
    command(
        "rl",
        "finetune",
        root / "student",
        root / "photos",
        "-o",
        tmp_path,
        "--preset",
        "imagenet64",
        "--steps",
        1,
        "--seed",
        3,
        *options,
    )
    run = saved(tmp_path)[1]["run"]
    assert (run["batch_size"], run["learning_rate"], run["teacher"], run["seed"]) == (
        32,
        8e-6,
        None,
        3,
    )
    assert run["baseline"] == "batch" and "tf:count" in run["reward"]


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_a_run_stopped_at_any_write_resumes_to_the_same_weights(
    root, tmp_path, command, monkeypatch, precision
):
    options = "--mixed-precision", precision, "--accumulation", 2, "--steps", 3
    command(*finetune(root, tmp_path / "whole", *options))
    fsync, allowed = os.fsync, iter(())

    def dying(file):
        if not next(allowed, False):
            raise KeyboardInterrupt
        fsync(file)

    monkeypatch.setattr(os, "fsync", dying)
    for attempt in itertools.count():  # each gets further, and the last through the model's files
        allowed = iter([True] * (attempt if precision == "no" else 1 + 9 * attempt))
        if main([*map(str, finetune(root, tmp_path / "cut", *options)), "--device", "cpu"]) == 0:
            break
        assert not (tmp_path / "cut" / "model_index.json").exists()
    assert attempt > 0 and weights(tmp_path / "cut") == weights(tmp_path / "whole")


def test_a_killed_run_resumes_to_the_same_weights(root, tmp_path, command):
    arguments = *finetune(root, tmp_path / "cut", "--steps", 20), "--device", "cpu"
    environment = {**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(
        [sys.executable, "-m", "cige_fast", *map(str, arguments)], env=environment
    ) as process:
        while not (tmp_path / "cut" / checkpoint.FILE).exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert 0 < saved(tmp_path / "cut")[1]["step"] < 20
    command(*arguments)
    command(*finetune(root, tmp_path / "whole", "--steps", 20))
    assert weights(tmp_path / "cut") == weights(tmp_path / "whole")


def test_two_processes_equal_one_that_accumulates(root, tmp_path, command, torchrun):
    assert (
        torchrun("-m", "cige_fast", *finetune(root, tmp_path / "two"), "--device", "cpu").returncode
        == 0
    )
    command(*finetune(root, tmp_path / "one", "--accumulation", 2))
    two, one = (saved(tmp_path / name)[0] for name in ("two", "one"))
    moments = [name for name in one if name.endswith("exp_avg")]
    two, one = (torch.cat([run[name].flatten() for name in moments]) for run in (two, one))
    assert (two - one).norm() < 1e-3 * one.norm()


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(
    root, tmp_path, command, monkeypatch
):
    def spoil(self, progress):
        self.model.unet.conv_in.bias.data *= torch.nan if progress >= 0.5 else 1

    with monkeypatch.context() as patch:
        patch.setattr(Finetuning, "after_step", spoil)
        command(
            *finetune(root, tmp_path), fails="not finite at step 3, and the checkpoint of step 2"
        )
    assert all(part.isfinite().all() for part in saved(tmp_path)[0].values())
    assert not (tmp_path / "unet").exists()
    command(*finetune(root, tmp_path, "--learning-rate", 1e-6))
    assert saved(tmp_path)[1]["step"] == 4


def test_mistakes_are_named_and_lose_nothing(root, tmp_path, command):
    photos, new, before = root / "photos", ("-o", tmp_path / "new"), weights(root / "student")
    shutil.copytree(photos / "cat", tmp_path / "other" / "fox")
    for arguments, message in (
        (finetune(root, root / "student"), "run whose initial model"),
        (
            ("rl", "distil", root / "teacher", photos, "-o", root / "student", *SHORT, "--seed", 1),
            "seed is 0, not 1",
        ),
        (finetune(root, photos), "holds no run"),
        (finetune(root, new[1], "--accumulation", 3), "does not divide"),
        (finetune(root, new[1], "--learning-rate", "nan"), "learning_rate"),
        (("rl", "finetune", root / "teacher", photos, *new), "distil a consistency model"),
        (("rl", "distil", root / "student", photos, *new), "must be an EDM teacher"),
        (("rl", "finetune", photos, photos, *new), "holds no finished model"),
        (("rl", "finetune", root / "student", root / "heldout", *new), "subfolder"),
        (("rl", "finetune", root / "student", tmp_path / "other", *new), "no class 'fox'"),
        (("rl", "pretrain", photos, "--size", 30, *new), "multiple of 8"),
        (("rl", "sample", root / "student", "--label", "fox", *new), "none is 'fox'"),
    ):
        command(*arguments, fails=message)
    assert weights(root / "student") == before
    with checkpoint.claimed(tmp_path / "busy"):
        command(*finetune(root, tmp_path / "busy"), fails="another run")


def test_each_epoch_shows_every_photo_once(root):
    photos = Photos(root / "photos")
    first, second = Views(photos, 16, 0.5, seed=1), Views(photos, 16, 0.5, seed=1)
    assert sorted(first[position][1] for position in range(6, 12)) == list(range(6))
    assert np.array_equal(first[9][0], second[9][0])
    assert photos.labels(2, None).tolist() == [0, 0, 0, 1, 1, 1]
    assert photos.labels(3, ["dog", "fox", "cat"]).tolist() == [2, 2, 2, 0, 0, 0]


def test_the_experiment_and_the_correlation_over_its_checkpoints(
    root, tmp_path, command, small_model
):
    shared = "--backbone", small_model("dinov2"), "--backbone-size", 32, "--size", 32, "--json"
    results = command(
        "rl", "experiment", root / "photos", "--heldout", root / "heldout", "-o", tmp_path,
        "--network", root / "unet.json", "--teacher-steps", 3, "--distil-steps", 4,
        "--finetune-steps", 2, "--seeds", 2, "--batch-size", 4, "--sample-count", 6, *shared,
    )  # fmt: skip
    assert results == json.loads((tmp_path / "results.json").read_text())
    ours, control = ([run["psnr"][0] for run in results["runs"][arm]] for arm in ("log", "control"))
    change = results["change_percent"]["log"]["psnr"]["by_sigma"][0]
    changes = 100 * (np.divide(ours, control) - 1)
    assert change["mean"] == pytest.approx(changes.mean())
    assert change["interval"][1] - change["mean"] == pytest.approx(
        12.706 * np.ptp(changes) / 2, rel=1e-3
    )
    assert Image.open(tmp_path / "samples.png").height == 16 + 4 * 16

    kept = sorted(Path(tmp_path, "student", "steps").iterdir())
    study = command(
        "study", "correlation", *kept, "--reference", root / "heldout", "--real", root / "photos",
        "--count", 6, "-o", tmp_path / "figure.png", *shared,
    )  # fmt: skip
    [student], last = results["runs"]["student"], study["checkpoints"][str(kept[-1])]
    assert last["cige"] == pytest.approx(np.mean(student["cige_count"]), abs=0.01)
    assert last["frechet_distance"] == pytest.approx(student["distance"], rel=0.01)

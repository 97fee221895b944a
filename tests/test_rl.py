"""The `cige rl` commands."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cige_fast as cige
from cige_fast.cli import main
from cige_fast.metrics import load_backbone
from cige_fast.rl import checkpoint
from cige_fast.rl.checkpoint import Checkpoint
from cige_fast.rl.data import Photos, Views
from cige_fast.rl.evaluation import Evaluation, samples
from cige_fast.rl.model import Denoiser
from cige_fast.rl.objectives import Finetuning
from cige_fast.rl.recipes import PIXEL_SHARES
from tests.small_models import UNET

diffusers = pytest.importorskip("diffusers")
WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
SHORT = "--steps", 4, "--batch-size", 4, "--checkpoint-every", 1, "--warmup", 0
# Release 0.2.0 wrote these models, and the same runs' checkpoints after two of their four steps.
OLD = Path(__file__).parent / "data" / "v1" / "rl"
OLD_NETWORK = "--network", OLD / "unet.json"
# Runs the command, and kills it in the middle of writing its second checkpoint.
KILLED = """
import itertools, os, signal, sys
from cige_fast.cli import main
writes = itertools.count(1)
os.fsync = lambda file: next(writes) == 2 and os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


def status_of(*arguments):
    return main([*map(str, arguments), "--device", "cpu"])


@pytest.fixture(scope="module")
def root(tmp_path_factory, photos):
    """Photos in two classes, and a teacher and a student that are conditioned on them."""
    root = tmp_path_factory.mktemp("rl")
    for number in range(6):
        for part in root / "photos" / ("cat", "dog")[number % 2], root / "heldout":
            part.mkdir(parents=True, exist_ok=True)
            Image.fromarray(photos[number % 4][:: 4 + number, ::4]).save(part / f"{number}.png")
    (root / "unet.json").write_text(json.dumps(UNET))
    pretrain = "pretrain", root / "photos", "--classes", "--network", root / "unet.json"
    assert status_of("rl", *pretrain, "-o", root / "teacher", *SHORT) == 0
    distil = "distil", root / "teacher", root / "photos"
    assert status_of("rl", *distil, "-o", root / "student", *SHORT) == 0
    return root


def finetune(root, output, *options):
    inputs = root / "student", root / "photos", "--teacher", root / "teacher"
    return "rl", "finetune", *inputs, "--size", 32, "-o", output, *SHORT, "--samples", 4, *options


def weights(folder):
    return (folder / WEIGHTS).read_bytes()


def test_the_reward_changes_the_model_and_is_logged(root, tmp_path, command):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    command(*finetune(root, tmp_path / "a"))
    command(*finetune(root, tmp_path / "b", "--reward-weight", 0))
    folders = tmp_path / "a", tmp_path / "b", root / "student"
    assert len({weights(folder) for folder in folders}) == 3
    log = EventAccumulator(str(tmp_path / "a" / "logs")).Reload()
    assert {"loss", "cige", "entropy", "real_entropy"} <= set(log.Tags()["scalars"])
    assert [event.step for event in log.Scalars("cige")] == [0, 4]
    assert checkpoint.shipped_tokenizer(tmp_path / "a") == "perceptual"
    assert "tf:log" in Checkpoint.read(tmp_path / "a").settings["reward"]


@pytest.mark.parametrize(
    "option, theirs",
    [
        (("--steps", 2), {"num_inference_steps": 2}),
        (("--levels", "22,0"), {"num_inference_steps": None, "timesteps": [22, 0]}),
        (("--levels", "0,22,39"), {"num_inference_steps": None, "timesteps": [22, 0]}),
    ],
)
def test_the_samples_are_the_pipelines(root, tmp_path, command, option, theirs):
    chosen = "--count", 3, "--label", "dog", "--seed", 7
    command("rl", "sample", root / "student", "-o", tmp_path, *chosen, *option)
    pipeline = diffusers.ConsistencyModelPipeline.from_pretrained(root / "student")
    [expected] = pipeline(1, 1, generator=torch.Generator().manual_seed(9), **theirs).images
    files = sorted(tmp_path.iterdir())
    assert len(files) == 3
    assert np.abs(np.asarray(Image.open(files[2]), int) - np.asarray(expected)).max() <= 1


def test_samples_are_numbered_through_their_batches(tmp_path, command):
    command("rl", "sample", OLD / "tuned", "-o", tmp_path, "--count", 34)
    assert sorted(int(file.stem) for file in tmp_path.iterdir()) == list(range(34))


def test_a_preset_needs_no_teacher_and_yields_to_options(root, tmp_path, command, small_model):
    inputs = root / "student", root / "photos", "-o", tmp_path, "--size", 32
    distance = "--distance", "perceptual", "--perceptual-model", small_model("resnet")
    state = torch.get_rng_state()
    options = "--preset", "imagenet64", "--steps", 1, "--seed", 3
    command("rl", "finetune", *inputs, *distance, *options)
    assert torch.equal(torch.get_rng_state(), state)
    run = Checkpoint.read(tmp_path).settings
    expected = {"batch_size": 32, "learning_rate": 8e-6, "baseline": "batch", "seed": 3}
    assert {name: run[name] for name in expected} == expected and run["teacher"] is None
    assert "tf:count" in run["reward"] and checkpoint.shipped_tokenizer(tmp_path) == "vqvae"


@pytest.mark.parametrize(
    "precision, optimizer", [("no", "adam"), ("bf16", "muon"), ("fp16", "adam"), ("fp16", "muon")]
)
def test_a_run_stopped_at_any_write_resumes_to_the_same_weights(
    root, tmp_path, command, monkeypatch, precision, optimizer
):
    options = "--mixed-precision", precision, "--optimizer", optimizer
    options += "--accumulation", 2, "--steps", 3
    command(*finetune(root, tmp_path / "whole", *options))
    fsync = os.fsync
    allowed = iter(())

    def dying(file):
        if not next(allowed, False):
            raise KeyboardInterrupt
        fsync(file)

    monkeypatch.setattr(os, "fsync", dying)
    for attempt in itertools.count():  # each gets further, and the last through the model's files
        allowed = iter([True] * (attempt if precision == "no" else 1 + 9 * attempt))
        status = status_of(*finetune(root, tmp_path / "cut", *options))
        if status == 0:
            break
        assert status == 130 and not (tmp_path / "cut" / "model_index.json").exists()
    assert attempt > 0 and weights(tmp_path / "cut") == weights(tmp_path / "whole")


def test_a_killed_run_resumes_to_the_same_weights(root, tmp_path, command):
    arguments = *finetune(root, tmp_path / "cut"), "--device", "cpu"
    environment = {**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    killed = subprocess.run([sys.executable, "-c", KILLED, *map(str, arguments)], env=environment)
    assert killed.returncode == -signal.SIGKILL
    assert Checkpoint.read(tmp_path / "cut").step == 1 and list(tmp_path.glob("cut/.*.tmp"))
    command(*arguments)
    command(*finetune(root, tmp_path / "whole"))
    assert weights(tmp_path / "cut") == weights(tmp_path / "whole")
    assert not list(tmp_path.glob("cut/.*"))


def old_finetuning(output, *options, source=OLD / "photos.npz"):
    inputs = OLD / "pretrained", source, "--size", 32, "--samples", 4
    return "rl", "finetune", *inputs, "-o", output, *SHORT, *options


def assert_same_model(ours, theirs):
    """Within rounding, which differs from one processor to the next."""
    found, expected = (Denoiser.load(folder).state_dict() for folder in (ours, theirs))
    name = "unet.conv_out.weight"
    torch.testing.assert_close(found[name], expected[name], atol=2e-5, rtol=0)


def test_a_run_of_the_last_release_brings_its_tokenizer(tmp_path, command):
    shutil.copytree(OLD / "tuned-stopped", tmp_path, dirs_exist_ok=True)
    for options, remedy in (
        (("--tokenizer", "perceptual"), "is vqvae, not perceptual; pass --tokenizer vqvae"),
        (("--tf", "count"), "pass --tf log"),
        (("--optimizer", "muon"), "pass --optimizer adam"),
        (("--size", 64), "is 32x32.*pass the --size"),
        (("--reward-weight", 1), "pass --reward-weight 0.1"),
    ):
        command(*old_finetuning(tmp_path, *options), fails=remedy)
    command(*old_finetuning(tmp_path))
    assert_same_model(tmp_path, OLD / "tuned")
    assert checkpoint.shipped_tokenizer(tmp_path) == "vqvae"


def test_a_run_of_the_last_release_keeps_the_schedule_of_its_target(tmp_path, command):
    shutil.copytree(OLD / "pretrained-stopped", tmp_path / "old")
    pretrain = "rl", "pretrain", OLD / "photos.npz", "--kind", "consistency", *OLD_NETWORK, *SHORT
    command(*pretrain, "-o", tmp_path / "old")
    assert_same_model(tmp_path / "old", OLD / "pretrained")
    command(*pretrain, "-o", tmp_path / "old", "--steps", 5)  # from a checkpoint of this release
    command(*pretrain, "-o", tmp_path / "new")
    runs = (Checkpoint.read(tmp_path / name).settings for name in ("old", "new"))
    assert [run["levels at target_decay"] for run in runs] == [40, 2]


def test_a_run_of_the_last_release_on_a_manifest_resumes(tmp_path, command):
    """It listed the photos by their keys, which here are the rows of the stored batch."""
    for row, pixels in enumerate(np.load(OLD / "photos.npz")["arr_0"]):
        Image.fromarray(pixels).save(tmp_path / f"photo{row}.png")
    rows = [f"{row},photo{row}.png" for row in range(4)]
    (tmp_path / "list.csv").write_text("\n".join(["id,image", *rows]))
    shutil.copytree(OLD / "tuned-stopped", tmp_path / "run")
    command(*old_finetuning(tmp_path / "run", source=tmp_path / "list.csv"))
    assert_same_model(tmp_path / "run", OLD / "tuned")


def test_other_photos_under_the_same_names_do_not_resume(tmp_path, command):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 16, 16, 3), np.uint8)
    np.savez(tmp_path / "photos.npz", pixels)
    pretrain = "rl", "pretrain", tmp_path / "photos.npz", *OLD_NETWORK, "-o", tmp_path / "run"
    command(*pretrain, *SHORT, "--steps", 1)
    before = (tmp_path / "run" / checkpoint.FILE).read_bytes()

    changed = pixels.copy()
    changed[Views(Photos(tmp_path / "photos.npz"), 16, 1, seed=0)[3].number, 0, 0, 0] ^= 1
    np.savez(tmp_path / "photos.npz", changed)
    command(*pretrain, *SHORT, fails="other photos than those of .*photos.npz")
    assert (tmp_path / "run" / checkpoint.FILE).read_bytes() == before

    np.savez_compressed(tmp_path / "photos.npz", pixels)  # the same photos, stored otherwise
    command(*pretrain, *SHORT)
    assert Checkpoint.read(tmp_path / "run").photo_count == 20


def test_all_bad_photos_are_named_before_any_step(root, tmp_path, command):
    source = shutil.copytree(root / "heldout", tmp_path / "photos")
    for name in "1.png", "4.png":
        (source / name).write_bytes((source / name).read_bytes()[:200])
    pretrain = "rl", "pretrain", source, *OLD_NETWORK, "-o", tmp_path / "run", *SHORT
    command(*pretrain, "--batch-size", 2, fails=r"1\.png.*4\.png")
    assert not list((tmp_path / "run").iterdir())


@pytest.mark.parametrize("kind", ["teacher", "consistency"])
def test_training_neither_reads_nor_moves_the_global_generator(tmp_path, command, kind):
    pretrain = "rl", "pretrain", OLD / "photos.npz", "--kind", kind, *OLD_NETWORK, *SHORT
    for seed in 1, 2:
        state = torch.manual_seed(seed).get_state()
        command(*pretrain, "-o", tmp_path / f"{seed}")
        command("rl", "sample", tmp_path / f"{seed}", "-o", tmp_path / f"{seed}s", "--count", 1)
        assert torch.equal(torch.get_rng_state(), state)
    assert weights(tmp_path / "1") == weights(tmp_path / "2")


def test_two_processes_equal_one_that_accumulates(root, tmp_path, command, torchrun):
    done = torchrun("-m", "cige_fast", *finetune(root, tmp_path / "two"), "--device", "cpu")
    assert done.returncode == 0
    command(*finetune(root, tmp_path / "one", "--accumulation", 2))
    two = Checkpoint.read(tmp_path / "two")
    one = Checkpoint.read(tmp_path / "one")
    assert two.photo_digest == one.photo_digest
    names = [name for name in one.tensors if name.endswith("exp_avg")]
    found, expected = (
        torch.cat([run.tensors[name].flatten() for name in names]) for run in (two, one)
    )
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(
    root, tmp_path, command, monkeypatch
):
    def spoil(self, progress):
        if progress >= 0.5:
            self.model.unet.conv_in.bias.data.fill_(torch.nan)

    with monkeypatch.context() as patch:
        patch.setattr(Finetuning, "after_step", spoil)
        message = "not finite at step 3, and the checkpoint of step 2"
        command(*finetune(root, tmp_path), fails=message)
    assert all(part.isfinite().all() for part in Checkpoint.read(tmp_path).tensors.values())
    assert not (tmp_path / "unet").exists()
    command(*finetune(root, tmp_path, "--learning-rate", 1e-6))
    assert Checkpoint.read(tmp_path).step == 4


def test_mistakes_are_named_and_lose_nothing(root, tmp_path, command):
    photos = root / "photos"
    new = "-o", tmp_path / "new"
    before = weights(root / "student")
    shutil.copytree(photos / "cat", tmp_path / "other" / "fox")
    distil_again = "rl", "distil", root / "teacher", photos, "-o", root / "student", *SHORT
    sample = "rl", "sample", root / "student", *new
    for arguments, message in (
        (finetune(root, root / "student"), "run whose stage is Consistency"),
        ((*distil_again, "--seed", 1), "seed is 0, not 1; pass --seed 0"),
        ((*distil_again, "--learning-rate", 1), "leave out --learning-rate"),
        (finetune(root, photos), "is not a training run"),
        (finetune(root, new[1], "--accumulation", 3), "does not divide"),
        (finetune(root, new[1], "--learning-rate", "nan"), "learning_rate"),
        (("rl", "finetune", root / "teacher", photos, *new), "distil a consistency model"),
        (("rl", "distil", root / "student", photos, *new), "must be an EDM teacher"),
        (("rl", "finetune", photos, photos, *new), "holds no finished model"),
        (("rl", "finetune", root / "student", root / "heldout", *new), "subfolder"),
        (("rl", "finetune", root / "student", tmp_path / "other", *new), "no class 'fox'"),
        (("rl", "pretrain", photos, "--size", 30, *new), "multiple of 8"),
        ((*sample, "--label", "fox"), "none is 'fox'"),
        ((*sample, "--levels", "0,40"), "from 0 to 39, not 40"),
        ((*sample, "--levels", "5,22"), "must include 0"),
        (("rl", "sample", root / "teacher", *new, "--levels", "0,22"), "for a consistency model"),
    ):
        command(*arguments, fails=message)
    assert weights(root / "student") == before
    with checkpoint.claimed(tmp_path / "busy"):
        command(*finetune(root, tmp_path / "busy"), fails="another run")


def test_each_epoch_shows_every_photo_once(root):
    photos = Photos(root / "photos")
    views = Views(photos, 16, 0.5, seed=1)
    assert sorted(views[position].number for position in range(6, 12)) == list(range(6))
    assert views.shown(4) == [views[position].number for position in range(4)]
    assert np.array_equal(views[9].pixels, Views(photos, 16, 0.5, seed=1)[9].pixels)
    assert photos.labels(2, None).tolist() == [0, 0, 0, 1, 1, 1]
    assert photos.labels(3, ["dog", "fox", "cat"]).tolist() == [2, 2, 2, 0, 0, 0]


def test_the_experiment_and_the_correlation_over_its_checkpoints(
    root, tmp_path, command, small_model
):
    shared = "--backbone", small_model("dinov2"), "--backbone-size", 32, "--size", 32
    steps = "--teacher-steps", 3, "--distil-steps", 4, "--finetune-steps", 2
    sizes = "--seeds", 2, "--batch-size", 4, "--sample-count", 6, "--network", root / "unet.json"
    heldout = tmp_path / "heldout"
    shutil.copytree(root / "photos", heldout)
    output = tmp_path / "experiment"
    inputs = root / "photos", "--classes", "--heldout", heldout, "-o", output
    experiment = "rl", "experiment", *inputs, *steps, *sizes, *shared
    results = command(*experiment, "--tokenizer", "vqvae", "--json")
    assert results == json.loads((output / "results.json").read_text())
    tried = results["pixel_distances"]
    assert len(tried) == len(PIXEL_SHARES)
    assert list(results["runs"]) == [
        "student",
        "control",
        min(tried, key=tried.get),
        "paper",
        "cige",
    ]
    assert len({weights(folder) for folder in output.glob("*-1")}) == 3 + len(PIXEL_SHARES)

    ours, control = (
        [run["psnr"][0] for run in results["runs"][arm]] for arm in ("cige", "control")
    )
    change = results["change_percent"]["cige"]["psnr"]["by_sigma"][0]
    changes = 100 * (np.divide(ours, control) - 1)
    assert change["mean"] == pytest.approx(changes.mean())
    margin = change["interval"][1] - change["mean"]
    assert margin == pytest.approx(12.706 * np.ptp(changes) / 2, rel=1e-3)
    assert Image.open(output / "samples.png").height == 6 * 100 - 4

    # Run again with no tokenizer named, it keeps its own.
    assert f"{results['arms']['control']['psnr']['mean']:#.4g}" in command(*experiment)
    assert json.loads((output / "results.json").read_text())["signatures"] == [
        cige.Reward("vqvae", tf=tf, size=32).signature for tf in ("log", "count")
    ]
    command(*experiment, "--teacher-steps", 2, fails="pass the --teacher-steps")
    (output / "results.json").write_text('{"mine": 1}')
    command(*experiment, fails="results.json exists and is not")

    kept = sorted(Path(output, "student", "steps").iterdir())
    inputs = "--reference", heldout, "--real", root / "photos", "--count", 6
    correlation = "study", "correlation", *kept, *inputs, *shared, "-o", tmp_path / "figure.png"
    study = command(*correlation, "--tokenizer", "vqvae", "--json")
    [student] = results["runs"]["student"]
    last = study["checkpoints"][str(kept[-1])]
    assert last["cige"] == pytest.approx(np.mean(student["cige"]), abs=0.01)
    assert last["frechet_distance"] == pytest.approx(student["distance"], rel=0.01)

    study = command(*correlation, "--beta", 0, "--json")  # under which even noise scores above 0
    _, free, distances = zip(*(row.values() for row in study["checkpoints"].values()), strict=True)
    expected = np.corrcoef(free, distances)[0, 1]
    assert study["free_samples"]["pearson"]["value"] == pytest.approx(expected)


def test_free_samples_have_the_real_classes_and_references_of_their_own(root, small_model):
    photos = Photos(root / "photos")
    reward = cige.Reward(size=32)
    backbone = load_backbone(small_model("dinov2"), 32)
    student = Denoiser.load(root / "student")
    evaluation = Evaluation(student, photos, photos, {"cige": reward}, backbone, count=12)
    labels = evaluation.sample_labels
    assert labels.bincount().tolist() == [6, 6]
    assert (evaluation.labels[evaluation.references] == labels[:, None]).all()

    unlabelled = Evaluation(
        student, photos, Photos(root / "heldout"), {"cige": reward}, backbone, 4
    )
    assert unlabelled.sample_labels.tolist() == [0, 1, 0, 1]

    [drawn] = samples(student, range(12), 0, label=labels)
    references = [list(evaluation.photos[row]) for row in evaluation.references.numpy()]
    expected = reward(drawn, references).mean().item()
    assert evaluation(student)["free_cige"] == pytest.approx(expected, abs=1e-6)

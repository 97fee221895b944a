"""diffusers' DDPMs as teachers."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from cige_fast.rl.checkpoint import Checkpoint
from cige_fast.rl.ddpm import PREDICTIONS, load_model
from cige_fast.rl.model import Denoiser
from cige_fast.rl.objectives import Consistency
from cige_fast.rl.recipes import GeneratorRecipe
from tests.small_models import UNET

diffusers = pytest.importorskip("diffusers")


def seeded(seed=5):
    return torch.Generator().manual_seed(seed)


def published(folder, network=(), **schedule):
    """Writes a DDPMPipeline, and returns the DDIM pipeline of the same model."""
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(**UNET | dict(network)).eval()
    scheduler = diffusers.DDPMScheduler(**schedule)
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(folder)
    return diffusers.DDIMPipeline(unet, scheduler)


@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_samples_equal_those_of_ddim(tmp_path, prediction):
    pipeline = published(tmp_path, prediction_type=prediction)
    theirs = pipeline(2, seeded(), num_inference_steps=4, output_type="np").images
    ours = load_model(tmp_path).sample(2, seeded(), 4).permute(0, 2, 3, 1)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("schedule", ["linear", "squaredcos_cap_v2"])
def test_a_ddim_step_is_an_euler_step_of_our_denoiser(tmp_path, prediction, schedule):
    """So distillation, which steps along our denoiser, follows the ODE that DDIM solves."""
    pipeline = published(
        tmp_path, prediction_type=prediction, beta_schedule=schedule, clip_sample=False
    )
    model = load_model(tmp_path)
    scheduler = pipeline.scheduler
    scheduler.set_timesteps(10)
    theirs = torch.randn(1, 3, 16, 16)
    for time in 900, 500, 100:
        signal, next_signal = scheduler.alphas_cumprod[[time, time - 100]]
        sigma = (1 / signal - 1).sqrt()
        lower = (1 / next_signal - 1).sqrt()
        noisy = theirs / signal.sqrt()
        ours = noisy + (lower - sigma) * (noisy - model(noisy, sigma[None])) / sigma
        expected = scheduler.step(pipeline.unet(theirs, time).sample, time, theirs).prev_sample
        torch.testing.assert_close(ours * next_signal.sqrt(), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("prediction, sigma", [("epsilon", 0.1), ("v_prediction", 2.0)])
def test_the_student_starts_from_the_teachers_denoising(tmp_path, prediction, sigma):
    published(tmp_path, prediction_type=prediction)
    teacher = load_model(tmp_path)
    # A trained embedding is smooth in time; a random one is not, unless its fast waves are cut.
    embedding = teacher.unet.time_embedding.linear_1.weight.data
    embedding[:, [0, 1, 2, 4, 5, 6]] = 0
    embedding *= 10
    student = teacher.student()
    noisy = torch.randn(2, 3, 16, 16) * (0.25 + sigma**2) ** 0.5
    sigmas = torch.full((2,), sigma)

    def error():
        wanted = teacher(noisy, sigmas)
        return (student(noisy, sigmas) - wanted).norm() / (wanted - noisy / (1 + sigma**2)).norm()

    fitted = error()
    assert fitted < 0.25
    if prediction == "v_prediction":  # nothing but the time sets the two apart
        student.unet.time_embedding.load_state_dict(teacher.unet.time_embedding.state_dict())
        assert fitted < error() / 2


def test_the_commands_take_a_ddpm(tmp_path, command, photos):
    ddpm = tmp_path / "ddpm"
    pipeline = published(ddpm)
    for part in "unet", "scheduler":  # as google/ddpm-cifar10-32 is laid out
        shutil.copytree(ddpm / part, ddpm, dirs_exist_ok=True)
        shutil.rmtree(ddpm / part)
    command("rl", "sample", ddpm, "-o", tmp_path / "samples", "--count", 2, "--steps", 3)
    [expected] = pipeline(1, seeded(1), num_inference_steps=3).images
    found = np.asarray(Image.open(tmp_path / "samples" / "0000001.png"), int)
    assert np.abs(found - np.asarray(expected)).max() <= 1

    source = tmp_path / "photos.npz"
    np.savez(source, photos[:, ::8, ::8])
    student = tmp_path / "student"
    for steps in 1, 2:  # the second resumes
        command("rl", "distil", ddpm, source, "-o", student, "--batch-size", 2, "--steps", steps)
    theirs = diffusers.DiffusionPipeline.from_pretrained(student)
    expected = theirs(2, None, 2, generator=seeded(), output_type="pt").images
    found = Denoiser.load(student).sample(2, seeded(), 2)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)

    options = "-o", tmp_path / "tuned", "--batch-size", 2, "--steps", 1, "--size", 32
    command("rl", "finetune", ddpm, source, *options, fails="distil a consistency model")
    command("rl", "finetune", student, source, "--teacher", ddpm, *options)
    assert Checkpoint.read(tmp_path / "tuned").settings["teacher"] == load_model(ddpm).digest()


@pytest.mark.parametrize(
    "network, message",
    [
        ({"num_class_embeds": 3}, "must be unconditional"),
        ({"out_channels": 6}, "out_channels 6"),
        ({"time_embedding_type": "fourier"}, "time embedding must be one of"),
    ],
)
def test_other_ddpms_are_refused_by_name(tmp_path, network, message):
    published(tmp_path, network)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


def test_a_teacher_must_know_the_models_noise_levels(tmp_path):
    published(tmp_path, beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012)
    teacher = load_model(tmp_path)
    student = Consistency.distilling(teacher, GeneratorRecipe()).model
    assert student.sigma_max == pytest.approx(14.61, abs=0.01)
    with pytest.raises(ValueError, match="up to 14.6, and the model needs 80"):
        Consistency(Denoiser.new(UNET, False, 0), teacher, GeneratorRecipe())

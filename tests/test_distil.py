import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import cige_fast as cige
from cige_fast.cli import tokenizer as tokenizer_command
from cige_fast.data.images import Pixels
from cige_fast.ops.integer_conv import checkerboard
from cige_fast.tokenizers.perceptual import LATENT_DIM, PerceptualTokenizer
from cige_fast.training.perceptual import distillation
from cige_fast.training.perceptual.projection import Aspect, Moments, Projection, project
from cige_fast.training.perceptual.rounding import LATENT_LENGTH, integer_weights
from cige_fast.training.perceptual.student import Student
from cige_fast.training.perceptual.teacher import LEVELS, under_crops
from cige_fast.training.perceptual.views import SIZE, Views


def pooled_colours(images):
    """A teacher that a student can learn in a few steps."""
    features = torch.cat([images, images.square()], 1)
    return [F.avg_pool2d(features, stride) for stride in (4, 8, 16, 32)]


def test_the_command_trains_a_student_and_makes_a_tokenizer(command, photos, tmp_path, monkeypatch):
    (tmp_path / "photos").mkdir()
    for number, photo in enumerate(photos):
        Image.fromarray(photo).save(tmp_path / f"photos/{number}.png")
    losses = []
    real = distillation._loss
    monkeypatch.setattr(distillation, "_loss", lambda *a: losses.append(real(*a)) or losses[-1])
    monkeypatch.setattr(distillation, "WARM_UP_STEPS", 1)
    monkeypatch.setattr(distillation, "SMALL_CROPS", distillation.Crops(64, 8))
    monkeypatch.setattr(distillation, "LARGE_CROPS", distillation.Crops(96, 4))
    monkeypatch.setattr(tokenizer_command, "load_pyramid", lambda *_: pooled_colours)
    small = "--codebook-size=256", "--fitting-pictures=16", "--index-pictures=16"
    state = torch.get_rng_state()
    command("tokenizer", "distil", tmp_path / "photos", "-o", tmp_path / "a", "--steps=20", *small)
    assert torch.equal(torch.get_rng_state(), state)
    assert sum(losses[-5:]) < 0.8 * sum(losses[:5])
    reward = cige.Reward(tmp_path / "a")
    assert (reward.matrix(photos, photos).argmax(1) == torch.arange(4)).all()
    student = f"--student={tmp_path / 'a/student.safetensors'}"
    command("tokenizer", "distil", tmp_path / "photos", "-o", tmp_path / "b", student, *small)
    assert cige.Reward(tmp_path / "b").signature == reward.signature


def test_the_integer_network_and_its_gradient_follow_the_student(photos):
    torch.manual_seed(0)
    unit = torch.from_numpy(photos[:, 64:160, 64:192]).permute(0, 3, 1, 2) / 255
    student = Student([8, 8, 16, 16])
    with torch.no_grad():
        for module in student.modules():
            module.momentum = 1.0
        student(unit)  # sets the statistics of the normalisations
    projection = Projection(0.1 * torch.randn(48), 0.3 * torch.randn(48, LATENT_DIM))
    weights = integer_weights(student.eval(), projection, [unit])
    tokenizer = PerceptualTokenizer({**weights, "codebook": torch.eye(LATENT_DIM)})

    def in_floats(images):
        *finer, joined = student(images)
        for level in reversed(finer):
            joined = torch.cat([level, F.interpolate(joined, scale_factor=2, mode="bilinear")], 1)
        latents = (joined.permute(0, 2, 3, 1) - projection.mean) @ projection.matrix
        return LATENT_LENGTH * latents * checkerboard(latents)

    unit.requires_grad_()
    expected = in_floats(unit)
    found = tokenizer.traced_latents(unit, "fp32")
    assert (found - expected).norm() < 0.08 * expected.norm()
    direction = torch.randn_like(found)
    slopes = [torch.autograd.grad(latents, unit, direction)[0] for latents in (found, expected)]
    assert F.cosine_similarity(slopes[0].flatten(), slopes[1].flatten(), 0) > 0.85
    assert slopes[0].norm().item() == pytest.approx(slopes[1].norm().item(), rel=0.15)


@pytest.mark.parametrize("size", [(16, 16), (40, 72), (200, 136)], ids=str)
def test_the_shipped_network_at_any_size_gives_the_same_latents_everywhere(on, photos, size):
    if on.interpreted and size != (40, 72):
        pytest.skip("too slow in the interpreter")
    tokenizer = cige.load_tokenizer()
    values = torch.from_numpy(photos[:1, : size[0], : size[1]]).permute(0, 3, 1, 2)
    found = tokenizer.latents(Pixels(on(values), 0, 255), backend=on.backend)
    assert found.shape[1:3] == tokenizer.grid(size)
    assert torch.equal(found.cpu(), tokenizer.latents(Pixels(values, 0, 255), backend="reference"))
    unit = on(values / 255).requires_grad_()
    tokenizer.traced_latents(unit, "fp32").square().sum().backward()
    assert unit.grad[..., -1, :].any() and unit.grad[..., -1].any()


@pytest.mark.parametrize("level", LEVELS, ids=str)
def test_targets_lie_under_the_students_cells(level):
    centres = level.first_centre + level.stride * torch.arange(256 // level.stride)
    positions = torch.stack(torch.meshgrid(centres, centres, indexing="xy"))[None]
    found = under_crops(positions, level, torch.tensor([[5, 18]]), 64)
    half = level.stride / 2
    assert found[0, :, 0, 1].tolist() == pytest.approx([5 + 3 * half, 18 + half], abs=1e-3)


def test_an_aspect_drops_the_direction_that_it_overlooks():
    covariance = torch.diag(torch.tensor([4.0, 1, 9]))
    moments = Moments(torch.zeros(3), covariance, {"colour": torch.diag(torch.tensor([1.0, 0, 0]))})
    aspects = [Aspect((1, 0), 1, {"colour": tolerance}, 0.5) for tolerance in (10, 0)]
    matrix = project(moments, [2, 1], aspects).matrix.abs()
    assert matrix[:, 0].tolist() == pytest.approx([0, 1, 0])
    assert matrix[:, LATENT_DIM // 2].tolist() == pytest.approx([0.5, 0, 0])


def test_views_are_repeatable_and_take_photos_of_any_shape(photos):
    sizes = [(256, 256), (7, 28), (900, 300)]
    given = [Image.fromarray(photos[0]).resize(size) for size in sizes]
    first, second = (Views(given, np.random.default_rng(3)) for _ in range(2))
    for _ in range(60):
        picture = first.damaged(first.varied())
        assert picture.size == SIZE and picture.mode == "RGB"
        assert picture.tobytes() == second.damaged(second.varied()).tobytes()


def test_weights_of_another_shape_are_refused():
    weights = dict(cige.load_tokenizer().weights)
    weights["stages.1.2.weight"] = weights["stages.1.2.weight"][1:]
    with pytest.raises(ValueError, match=r"stages.1.2.weight as torch.int8 of shape \[96"):
        PerceptualTokenizer(weights)

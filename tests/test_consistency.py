"""The models of the RL loop, and their losses."""

import pytest
import torch

from cige_fast.rl.model import Denoiser
from cige_fast.rl.objectives import Batch, Consistency, ConsistencyFromScratch
from cige_fast.rl.recipes import NETWORKS, GeneratorRecipe
from tests.small_models import UNET

diffusers = pytest.importorskip("diffusers")


def seeded():
    return torch.Generator().manual_seed(5)


def published(folder, classes=None):
    """A folder that diffusers wrote."""
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(**UNET, num_class_embeds=classes)
    pipeline = diffusers.ConsistencyModelPipeline(unet, diffusers.CMStochasticIterativeScheduler())
    pipeline.save_pretrained(folder)
    return pipeline


@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.parametrize("steps", [1, 2, 7])
def test_samples_equal_the_pipelines(tmp_path, classes, steps):
    pipeline, labels = (
        published(tmp_path / "theirs", classes),
        torch.tensor([2, 0]) if classes else None,
    )
    model = Denoiser.load(tmp_path / "theirs")
    model.save(tmp_path / "ours")
    ours = model.sample(2, seeded(), steps, labels)
    for one in pipeline, diffusers.DiffusionPipeline.from_pretrained(tmp_path / "ours"):
        theirs = one(2, labels, steps, generator=seeded(), output_type="pt").images
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_pickled_weights_load_but_cannot_run_code(tmp_path):
    class Runs:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    weights = published(tmp_path).unet.state_dict()
    (tmp_path / "unet" / "diffusion_pytorch_model.safetensors").unlink()
    torch.save(weights, file := tmp_path / "unet" / "diffusion_pytorch_model.bin")
    torch.testing.assert_close(Denoiser.load(tmp_path).unet.state_dict(), weights)
    torch.save({"weight": Runs()}, file.unlink() or file)
    with pytest.raises((OSError, ValueError)):
        Denoiser.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_the_schedule_and_the_boundary_condition(tmp_path):
    scheduler = published(tmp_path).scheduler
    model, images = Denoiser.load(tmp_path), torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(model.sigmas(), scheduler.sigmas)
    assert torch.equal(model(images, torch.full((2,), 0.002)), images)


def test_a_teacher_solves_the_ode_of_gaussian_data():
    """If its network gives 0, it is the ideal denoiser for data of deviation 0.5."""
    teacher, start = Denoiser.new(UNET, True, 0), torch.randn(1, 3, 16, 16)
    teacher.unet.conv_out.bias.data.zero_()
    images, sigmas = start, teacher.sigmas()
    for sigma, lower in zip(sigmas, sigmas[1:], strict=False):
        images = teacher.heun_step(images, sigma[None], lower[None], None)
    torch.testing.assert_close(images, start * 0.5 / (80**2 + 0.25) ** 0.5, rtol=0.015, atol=0)


@pytest.mark.parametrize("with_teacher", [True, False])
def test_the_target_is_one_level_nearer_the_data_and_trails_the_model(with_teacher):
    teacher, seen = Denoiser.new(UNET, True, 0), {}
    objective = Consistency(teacher.student(), teacher if with_teacher else None, GeneratorRecipe())
    for name in "model", "target":
        objective.state[name].register_forward_pre_hook(
            lambda _, given, name=name: seen.update({name: given})
        )
    images = torch.rand(8, 3, 16, 16)
    objective.loss(Batch(images, None, seeded(), 0, None)).backward()
    (noisy, sigma, _), (nearer, lower, _) = seen["model"], seen["target"]
    levels = teacher.sigmas().float().tolist()
    assert [levels.index(x) + 1 for x in sigma.tolist()] == [
        levels.index(x) for x in lower.tolist()
    ]
    straight = images.lerp(noisy, (lower / sigma)[:, None, None, None])
    torch.testing.assert_close(
        nearer, teacher.heun_step(noisy, sigma, lower, None) if with_teacher else straight
    )
    assert all(
        weight.grad is None for weight in [*teacher.parameters(), *objective.target.parameters()]
    )
    objective.model.unet.conv_out.weight.data += 1
    objective.after_step(0)
    assert objective.target.unet.conv_out.weight.unique().item() == pytest.approx(0.05)


def test_training_from_scratch_grows_its_levels():
    objective = ConsistencyFromScratch(Denoiser.new(UNET, False, 0), None, GeneratorRecipe())
    assert [objective.levels(share) for share in (0, 0.25, 1)] == [2, 21, 40]


@pytest.mark.parametrize(
    "name, classes, millions", [("imagenet64", 1000, 296), ("bedroom256", None, 526)]
)
def test_the_papers_networks_have_their_published_size(name, classes, millions):
    with torch.device("meta"):
        unet = diffusers.UNet2DModel(**NETWORKS[name], num_class_embeds=classes)
    assert round(unet.num_parameters() / 1e6) == millions

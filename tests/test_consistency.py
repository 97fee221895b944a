"""The models of the RL loop, and their losses."""

import pytest
import torch

import cige_fast as cige
from cige_fast.rl.data import as_batch
from cige_fast.rl.model import Denoiser
from cige_fast.rl.objectives import (
    Batch,
    Consistency,
    ConsistencyFromScratch,
    Denoising,
    Finetuning,
)
from cige_fast.rl.recipes import NETWORKS, GeneratorRecipe, RewardRecipe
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
    pipeline = published(tmp_path / "theirs", classes)
    labels = torch.tensor([2, 0]) if classes else None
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
    file = tmp_path / "unet" / "diffusion_pytorch_model.bin"
    torch.save(weights, file)
    torch.testing.assert_close(Denoiser.load(tmp_path).unet.state_dict(), weights)
    file.unlink()
    torch.save({"weight": Runs()}, file)
    with pytest.raises((OSError, ValueError)):
        Denoiser.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_the_schedule_and_the_boundary_condition(tmp_path):
    scheduler = published(tmp_path).scheduler
    model = Denoiser.load(tmp_path)
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(model.sigmas(), scheduler.sigmas)
    assert torch.equal(model(images, torch.full((2,), 0.002)), images)


def test_a_teacher_solves_the_ode_of_gaussian_data():
    """If its network gives 0, it is the ideal denoiser for data of deviation 0.5."""
    teacher = Denoiser.new(UNET, True, 0)
    start = torch.randn(1, 3, 16, 16)
    teacher.unet.conv_out.bias.data.zero_()
    images = start
    sigmas = teacher.sigmas()
    for sigma, lower in zip(sigmas, sigmas[1:], strict=False):
        images = teacher.heun_step(images, sigma[None], lower[None], None)
    torch.testing.assert_close(images, start * 0.5 / (80**2 + 0.25) ** 0.5, rtol=0.015, atol=0)


@pytest.mark.parametrize("with_teacher", [True, False])
def test_the_target_is_one_level_nearer_the_data_and_trails_the_model(with_teacher):
    teacher = Denoiser.new(UNET, True, 0)
    seen = {}
    objective = Consistency(teacher.student(), teacher if with_teacher else None, GeneratorRecipe())
    for name in "model", "target":
        objective.state[name].register_forward_pre_hook(
            lambda _, given, name=name: seen.update({name: given})
        )
    images = torch.rand(8, 3, 16, 16)
    objective.loss(Batch(images, None, seeded(), 0, None)).backward()
    noisy, sigma, _ = seen["model"]
    nearer, lower, _ = seen["target"]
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


@pytest.mark.parametrize(
    "progress, levels, decay", [(0, 2, 0.95), (0.25, 21, 0.995127), (1, 40, 0.997439)]
)
def test_training_from_scratch_has_the_schedules_of_song_et_al(progress, levels, decay):
    """Their decay is exp(2 · ln 0.95 / N) with N levels."""
    objective = ConsistencyFromScratch(Denoiser.new(UNET, False, 0), GeneratorRecipe())
    assert objective.levels(progress) == levels
    objective.model.unet.conv_out.weight.data += 1
    objective.after_step(progress)
    moved = objective.target.unet.conv_out.weight.unique().item()
    assert moved == pytest.approx(1 - decay, abs=1e-6)


@pytest.mark.parametrize("offset", [0, 1, -2])
def test_the_denoising_loss_of_gaussian_data(offset):
    """EDM's scalings give the network a target of variance 1, at every level with weight 1.

    For Gaussian data of deviation 0.5 the best output is 0, so a constant b costs 1 + b².
    """
    teacher = Denoiser.new(UNET, True, 0)
    teacher.unet.conv_out.bias.data.fill_(offset)
    images = 0.5 * torch.randn(64, 3, 16, 16, generator=torch.Generator().manual_seed(1))
    loss = Denoising(teacher).loss(Batch(images, None, seeded(), 0, None))
    assert loss.item() == pytest.approx(1 + offset**2, rel=0.03)


def test_the_denoising_loss_trains_the_levels_from_which_samples_start():
    teacher = Denoiser.new({**UNET, "sample_size": 2}, True, 0)
    seen = []
    teacher.register_forward_pre_hook(lambda _, given: seen.append(given[1]))
    Denoising(teacher).loss(Batch(torch.zeros(2000, 3, 2, 2), None, seeded(), 0, None))
    assert seen[0].log().mean().item() == pytest.approx(-0.4, abs=0.1)
    assert seen[0].log().std().item() == pytest.approx(1.6, abs=0.1)


def finetuning(model, reward, weight):
    rewarding = RewardRecipe(reward_weight=weight, reward_sigma=80)
    return Finetuning(model, None, GeneratorRecipe(), reward, rewarding)


def test_finetuning_subtracts_the_weighted_reward(photos):
    reward = cige.Reward("vqvae", size=32)
    model = Denoiser.new(UNET, False, 0)
    images = as_batch(list(photos[:, ::16, ::16])).repeat(4, 1, 1, 1)
    report = {}
    loss = finetuning(model, reward, 0.5).loss(Batch(images, None, seeded(), 0, report))
    assert report["cige"] > 0.05
    expected = report["consistency"] - 0.5 * report["cige"]
    assert loss.item() == pytest.approx(expected.item(), abs=1e-3)


def test_finetuning_gives_the_reward_its_share_of_each_rewarded_images_gradient(photos):
    model = Denoiser.new(UNET, False, 0)
    images = as_batch(list(photos[:, ::16, ::16])).repeat(4, 1, 1, 1)
    seen = []

    def gradient(**settings):
        rewarding = RewardRecipe(**settings)
        objective = Finetuning(model, None, GeneratorRecipe(), cige.Reward(size=32), rewarding)
        with model.register_forward_hook(lambda _, given, output: seen.append((given[1], output))):
            loss = objective.loss(Batch(images, None, seeded(), 0, None))
        return torch.autograd.grad(loss, seen[-1][1])[0].flatten(1)

    own = gradient(reward_weight=0)
    added = gradient(reward_share=3, reward_sigma=1) - own
    shares = added.norm(dim=1) / own.norm(dim=1)
    rewarded = seen[-1][0] <= 1
    assert 0 < rewarded.sum() < len(images) and not shares[~rewarded].any()
    moved = shares[shares > 0]  # an image that shares no block with its photo has no gradient
    assert len(moved) > 2 and moved.tolist() == pytest.approx([3] * len(moved), rel=1e-3)


def test_descending_the_finetuning_loss_raises_the_reward(photos):
    """The model starts with a colour cast, which its target shares: only the reward mends it."""
    reward = cige.Reward("vqvae", size=32)
    model = Denoiser.new(UNET, False, 0)
    cast = model.unet.conv_out.bias
    cast.data = torch.tensor([1.0, -1.0, 1.0])
    objective = finetuning(model, reward, 100)
    images = as_batch(list(photos[:, ::16, ::16])).repeat(4, 1, 1, 1)
    optimizer = torch.optim.Adam([cast], 0.1)
    scores = []
    for _ in range(10):
        report = {}
        optimizer.zero_grad()
        objective.loss(Batch(images, None, seeded(), 0, report)).backward()
        optimizer.step()
        scores.append(report["cige"].item())
    assert scores[-1] > 1.2 * scores[0]


@pytest.mark.parametrize(
    "name, classes, millions", [("imagenet64", 1000, 296), ("bedroom256", None, 526)]
)
def test_the_papers_networks_have_their_published_size(name, classes, millions):
    with torch.device("meta"):
        unet = diffusers.UNet2DModel(**NETWORKS[name], num_class_embeds=classes)
    assert round(unet.num_parameters() / 1e6) == millions

"""The loader of other people's models, and the backbones that go through it."""

import shutil

import pytest
import safetensors.torch
import torch

import cige_fast as cige
from cige_fast.metrics.backbones import load_backbone
from cige_fast.models import pretrained
from cige_fast.training import kmeans
from tests.hosts import default_dtype
from tests.small_models import UNET


def fit(photos, backbone, folder):
    kmeans.fit(list(photos), backbone, folder, 8, size=32, seed=0, device=torch.device("cpu"))
    return cige.load_tokenizer(folder)


def remove_weight(file, part):
    weights = safetensors.torch.load(file.read_bytes())
    del weights[min(name for name in weights if part in name)]
    safetensors.torch.save_file(weights, file, {"format": "pt"})


def test_a_backbone_with_missing_weights_is_refused(small_model, photos, tmp_path):
    backbone = shutil.copytree(small_model("dinov2"), tmp_path / "backbone")
    remove_weight(backbone / "model.safetensors", "layer")
    with pytest.raises(ValueError, match="lacks 1 of the weights"):
        fit(photos, str(backbone), tmp_path / "tokenizer")
    with pytest.raises(ValueError, match="lacks 1 of the weights"):
        load_backbone(str(backbone))


def test_a_diffusers_model_with_missing_weights_is_refused(tmp_path):
    from diffusers import UNet2DModel

    UNet2DModel(**UNET).save_pretrained(tmp_path / "unet")
    remove_weight(tmp_path / "unet/diffusion_pytorch_model.safetensors", "conv_in")
    with pytest.raises(ValueError, match="such as conv_in.bias"):
        pretrained.load("UNet2DModel", tmp_path, "rl", library="diffusers", subfolder="unet")


def test_a_vit_that_lacks_only_its_pooler_serves(small_model, photos, tmp_path):
    source = small_model("vit-without-pooler")
    state = torch.get_rng_state()
    first = fit(photos, source, tmp_path / "first")
    features = load_backbone(source, 32)(photos).features
    assert torch.equal(torch.get_rng_state(), state)
    assert len(first(photos).unique()) == 8

    torch.manual_seed(1)  # no result may depend on a newly drawn pooler
    assert fit(photos, source, tmp_path / "second").hash == first.hash
    assert torch.equal(load_backbone(source, 32)(photos).features, features)


@pytest.mark.parametrize("mask_ratio", [0.75, 0.0], ids=["masks", "only shuffles"])
def test_a_random_backbone_is_refused(small_model, photos, tmp_path, mask_ratio):
    backbone = shutil.copytree(small_model("mae"), tmp_path / "mae")
    config = backbone / "config.json"
    config.write_text(config.read_text().replace("0.75", str(mask_ratio)))
    with pytest.raises(ValueError, match="random"):
        fit(photos, str(backbone), tmp_path / "tokenizer")


def test_a_random_backbone_gives_no_metric(small_model):
    with pytest.raises(ValueError, match="is random"):
        load_backbone(small_model("mae"), 32)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_semantic_tokenizer_ignores_the_default_dtype(small_model, photos, tmp_path, dtype):
    source = small_model("dinov2")
    expected = fit(photos, source, tmp_path / "plain")
    with default_dtype(dtype):
        tokenizer = fit(photos, source, tmp_path / "other")
        tokens = tokenizer(photos)
    assert torch.equal(tokens, expected(photos))


@pytest.mark.parametrize("on_hub", [False, True], ids=["folder", "hub"])
def test_weights_only_in_half_precision(small_model, tmp_path, monkeypatch, on_hub):
    from transformers import AutoModel

    model = AutoModel.from_pretrained(small_model("dinov2")).half()
    model.save_pretrained(tmp_path, variant="fp16")
    if on_hub:
        real = AutoModel.from_pretrained
        monkeypatch.setattr(AutoModel, "from_pretrained", lambda _, **rest: real(tmp_path, **rest))
    loaded = pretrained.load("AutoModel", "someone/model" if on_hub else tmp_path, "metrics")
    torch.testing.assert_close(loaded.state_dict(), model.float().state_dict(), rtol=0, atol=0)


def test_kmeans_finds_clusters_and_needs_enough_points():
    generator = torch.Generator().manual_seed(0)
    noisy = torch.eye(2).repeat(50, 1) + 0.01 * torch.randn(100, 2, generator=generator)
    points = torch.nn.functional.normalize(noisy)
    centres = kmeans.kmeans(points, 2, seed=0)
    assert (centres.amax(0) > 0.999).all()
    with pytest.raises(ValueError, match="too few"):
        kmeans.kmeans(points, 101, seed=0)

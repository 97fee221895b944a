import shutil
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.nn import functional as F

import cige_fast as cige
from cige_fast.cli import main
from cige_fast.data import damage
from cige_fast.rl import reward_loss
from cige_fast.tokenizers import EncoderTokenizer, FunctionTokenizer
from tests.hosts import default_dtype


@pytest.fixture(scope="module")
def images(photos):
    return F.avg_pool2d(torch.from_numpy(photos).permute(0, 3, 1, 2) / 255, 8)


def fsq(images):
    digits = (F.avg_pool2d(images, 8) * 63).round().long()
    return digits[:, 0] * 4096 + digits[:, 1] * 64 + digits[:, 2]


def test_a_function_from_images_to_ids(photos):
    tokenizer = cige.load_tokenizer(fsq)
    tokens = tokenizer(photos)
    assert torch.equal(tokens, fsq(torch.from_numpy(photos).permute(0, 3, 1, 2).contiguous() / 255))
    index = cige.Index.build([tokens], tokenizer=fsq)
    reward = cige.Reward(fsq, index)
    assert (reward(damage.blur(photos, 1), photos) > reward(photos[::-1], photos)).all()
    with pytest.raises(ValueError, match="built with tokenizer"):
        cige.Reward(lambda images: fsq(images) // 2, index)
    with pytest.raises(ValueError, match=r"generated\[1\].*NaN"):
        reward(torch.stack([torch.zeros(3, 9, 9), torch.full((3, 9, 9), torch.nan)]), photos[:2])


@pytest.mark.parametrize("legacy", [True, False])
def test_autocast_and_tf32_are_off_inside_and_restored_after(images, legacy):
    matmul, seen = torch.backends.mkldnn.matmul, []

    def spy(images):
        seen.append(
            (
                torch.is_autocast_enabled("cpu"),
                matmul.fp32_precision,
                torch.backends.cudnn.conv.fp32_precision,
            )
        )
        return fsq(images)

    before = matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    try:
        torch.set_float32_matmul_precision("medium") if legacy else setattr(
            matmul, "fp32_precision", "bf16"
        )
        with torch.autocast("cpu"):
            FunctionTokenizer(spy, size=32)(images)
        assert set(seen) == {(False, "ieee", "ieee")}
        assert matmul.fp32_precision == "bf16" and torch.backends.cudnn.allow_tf32
        assert not legacy or torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: FunctionTokenizer(lambda images: images[:, 0]), "integer token ids"),
        (lambda: FunctionTokenizer(lambda images: fsq(images).flatten(1)), r"\[B, H, W\]"),
        (lambda: FunctionTokenizer(fsq, codebook_size=9), "out of range"),
        (
            lambda: EncoderTokenizer(nn.Conv2d(3, 5, 8, 8), torch.eye(4), input_range=(0, 1)).grid(
                (16, 16)
            ),
            "fit the codebook",
        ),
    ],
)
def test_tokenizers_that_give_the_wrong_thing(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


class DropsOut(nn.Conv2d):
    def forward(self, images):
        return F.dropout(super().forward(images), 0.1)  # it ignores evaluation mode


def with_noise(images):
    return fsq(images) + (torch.rand(4, 4) < 0.05)


@pytest.mark.parametrize(
    "make",
    [
        lambda: EncoderTokenizer(DropsOut(3, 4, 8, 8), torch.eye(4), input_range=(0, 1)),
        lambda: cige.load_tokenizer(lambda images: F.gumbel_softmax(images, dim=1).argmax(1)),
        lambda: FunctionTokenizer(with_noise, size=32, name="rarely differs"),
        lambda: FunctionTokenizer(lambda images: np.random.randint(9, size=(len(images), 8, 8))),
    ],
    ids=["dropout", "Gumbel", "weak", "NumPy"],
)
def test_a_random_tokenizer_is_refused(make):
    torch.manual_seed(0)
    with pytest.raises(ValueError, match="is random"):
        make()


def test_a_dropout_layer_is_switched_off(images):
    encoder = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Dropout()).train()
    tokenizer = EncoderTokenizer(encoder, torch.eye(4), input_range=(0, 1), size=32)
    assert encoder.training
    assert torch.equal(tokenizer(images), encoder[0](images).argmax(1))


@given(seed=st.integers(0, 2**31), dim=st.integers(1, 40), codes=st.integers(1, 300))
@settings(max_examples=15)
def test_the_dot_metric_picks_the_largest_product(images, seed, dim, codes):
    torch.manual_seed(seed)
    encoder = nn.Conv2d(3, dim, 4, 4)
    codebook = torch.randn(codes, dim) * torch.rand(codes, 1)
    tokenizer = EncoderTokenizer(encoder, codebook, input_range=(0, 1), metric="dot", size=32)
    latents = encoder(images.contiguous()).permute(0, 2, 3, 1)
    assert torch.equal(tokenizer(images), (latents.double() @ codebook.double().T).argmax(-1))


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
@pytest.mark.parametrize("host", [torch.float64, torch.bfloat16, "inference mode"], ids=str)
def test_the_hosts_default_dtype_and_inference_mode_change_nothing(images, host, metric):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8))
    codebook = torch.randn(50, 8)

    def made():
        tokenizer = EncoderTokenizer(encoder, codebook, input_range=(-1, 1), metric=metric)
        index = cige.Index.build([tokenizer(images, size=32)], tokenizer=tokenizer)
        return cige.Reward(tokenizer, index, size=32), FunctionTokenizer(fsq, size=32)

    def used(reward, function):
        generated = images.roll(1, 3).requires_grad_()
        generator = torch.Generator().manual_seed(0)
        reward_loss(reward, generated, images, generator=generator).backward()
        assert generated.grad.any()
        return reward.signature, function.hash, reward(generated, images).tolist()

    expected = used(*made())
    if host == "inference mode":
        with torch.inference_mode():
            parts = made()
        assert used(*parts) == expected
    else:
        with default_dtype(host):
            assert used(*made()) == expected


def test_fit(photos, tmp_path, monkeypatch):
    from transformers import Dinov2Config, Dinov2Model

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = Dinov2Model(
        Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=56)
    ).eval()
    model.save_pretrained("dino")
    (tmp_path / "dino/preprocessor_config.json").write_text(
        '{"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.2, 0.2]}'
    )
    (tmp_path / "photos").mkdir()
    for number, photo in enumerate(photos):
        Image.fromarray(photo).save(f"photos/{number}.png")
    options = "--backbone", "dino", "--codebook-size", "32"
    assert main(["tokenizer", "fit", "photos", "-o", "mine", *options]) == 0
    shutil.rmtree("dino")
    reward, pixels = cige.Reward("mine"), torch.rand(2, 3, 224, 224)
    features = model(
        (pixels - torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1)) / 0.2
    ).last_hidden_state[:, 1:]
    assert torch.equal(
        reward.tokenize(pixels).flatten(1), reward.tokenizer.codebook.lookup(features)
    )
    assert len(reward.tokenize(photos).unique()) == 32
    (tmp_path / "mine/backbone/config.json").write_text("{}")
    with pytest.raises(ValueError, match="not the backbone"):
        cige.load_tokenizer("mine")


def test_a_missing_extra_gives_the_install_line(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[tokenizers\]'"):
        cige.load_tokenizer(tmp_path)

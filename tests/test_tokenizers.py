import pickle
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import cige_fast as cige
from cige_fast.cli import main
from cige_fast.data import damage
from cige_fast.tokenizers import EncoderTokenizer, FunctionTokenizer, from_vqgan


@pytest.fixture(scope="module")
def images(photos):
    return F.avg_pool2d(torch.from_numpy(photos).permute(0, 3, 1, 2) / 255, 8)


def vq_model(**config):
    from diffusers import VQModel

    torch.manual_seed(0)
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 3,
        "up_block_types": ["UpDecoderBlock2D"] * 3,
    }
    model = VQModel(
        **blocks,
        block_out_channels=[32] * 3,
        norm_num_groups=4,
        num_vq_embeddings=300,
        mid_block_add_attention=False,
        **config,
    )
    nn.init.normal_(model.quantize.embedding.weight, std=0.3)
    return model.eval()


@pytest.mark.parametrize(
    "subfolder, config, low",
    [
        ("vqvae", {"latent_channels": 8, "lookup_from_codebook": True}, 0),
        ("movq", {"latent_channels": 4, "norm_type": "spatial"}, -1),
        ("", {}, -1),
    ],
    ids=["aMUSEd", "MoVQ", "LDM"],
)
def test_diffusers_ids_equal_the_library(images, tmp_path, subfolder, config, low):
    model = vq_model(**config)
    model.save_pretrained(tmp_path / subfolder, safe_serialization=bool(subfolder))
    expected = model.quantize(model.encode(images * (1 - low) + low).latents)[2][2].view(4, 8, 8)
    direct, loaded = cige.load_tokenizer(model), cige.load_tokenizer(tmp_path)
    assert len(expected.unique()) > 10 and direct.hash == loaded.hash
    assert torch.equal(direct(images, size=32), expected) and torch.equal(
        loaded(images, size=32), expected
    )


def test_a_hub_name_fetches_only_the_tokenizer(tmp_path, monkeypatch):
    import huggingface_hub

    model, repository, cache = vq_model(), tmp_path / "repository", tmp_path / "cache"
    for subfolder, safe in ("movq", True), ("movq", False), ("unet", True):
        model.save_pretrained(repository / subfolder, safe_serialization=safe)

    def download(name, allow_patterns):
        if name != "someone/model":
            raise OSError("no such repository")
        names = [str(path.relative_to(repository)) for path in repository.glob("*/*")]
        for file in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            (cache / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(repository / file, cache / file)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert cige.load_tokenizer("someone/model").hash == from_vqgan(model).hash
    assert sorted(path.suffix for path in cache.glob("*/*")) == [".json", ".safetensors"]
    with pytest.raises(ValueError, match="not a folder, and cannot be downloaded"):
        cige.load_tokenizer("someone/other")


def test_pickled_code_in_a_checkpoint_does_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    vq_model().save_config(tmp_path)
    (tmp_path / "diffusion_pytorch_model.bin").write_bytes(pickle.dumps(Touch(), 2))
    with pytest.raises((OSError, ValueError)):
        cige.load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("normalised", [False, True], ids=["taming", "LlamaGen"])
def test_an_encoder_with_a_codebook(images, normalised):
    torch.manual_seed(0)
    quantize = SimpleNamespace(embedding=nn.Embedding(200, 8), l2_norm=normalised)
    model = SimpleNamespace(
        encoder=nn.Conv2d(3, 16, 4, 4), quant_conv=nn.Conv2d(16, 8, 1), quantize=quantize
    )
    points = (
        model.quant_conv(model.encoder(2 * images - 1)).permute(0, 2, 3, 1),
        quantize.embedding.weight,
    )
    expected = torch.cdist(*(F.normalize(x, dim=-1) if normalised else x for x in points)).argmin(
        -1
    )
    tokenizer = cige.load_tokenizer(model)
    model.encoder.half().weight.data.zero_()  # the tokenizer has its own copy
    assert torch.equal(tokenizer(images, size=32), expected)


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
    assert (
        main(
            [
                "tokenizer",
                "fit",
                "photos",
                "-o",
                "mine",
                "--backbone",
                "dino",
                "--codebook-size",
                "32",
            ]
        )
        == 0
    )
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

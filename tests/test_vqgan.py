"""`from_vqgan` on the libraries' real classes, and on stand-ins for research repositories'."""

import copy
import pickle
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cige_fast as cige
from cige_fast.tokenizers import from_vqgan
from tests.hosts import default_dtype


@pytest.fixture(scope="module")
def images(photos):
    return F.avg_pool2d(torch.from_numpy(photos).permute(0, 3, 1, 2) / 255, 8).contiguous()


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


@pytest.mark.parametrize("variants", [(None, "fp16"), ("fp16",)], ids=["both", "only fp16"])
def test_a_hub_name_fetches_only_the_tokenizer(tmp_path, monkeypatch, variants):
    import huggingface_hub

    model, repository, cache = vq_model(), tmp_path / "repository", tmp_path / "cache"
    for variant in variants:
        saved = copy.deepcopy(model).half() if variant else model
        for subfolder, safe in ("movq", True), ("movq", False), ("unet", True):
            saved.save_pretrained(repository / subfolder, safe_serialization=safe, variant=variant)
    if None not in variants:
        model.half()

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


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_loading_is_the_same_in_any_host_and_draws_no_random_numbers(images, tmp_path, dtype):
    model = vq_model()
    model.save_pretrained(tmp_path)
    state = torch.get_rng_state()
    expected = from_vqgan(model, size=32)
    with default_dtype(dtype), torch.inference_mode():
        loaded = cige.load_tokenizer(tmp_path)
        assert torch.equal(loaded(images, size=32), expected(images))
    assert loaded.hash == expected.hash
    assert torch.equal(torch.get_rng_state(), state)
    unit = images.clone().requires_grad_()
    loaded.traced_latents(unit, "fp32").sum().backward()
    assert unit.grad.any()


def transformers_vq(name, **config):
    import transformers

    torch.manual_seed(0)
    if not hasattr(transformers, name):
        pytest.skip(f"this release of transformers has no {name}")
    model_class = getattr(transformers, name)
    sizes = {"base_channels": 32, "channel_multiplier": [1, 1, 1], "num_res_blocks": 1}
    model = model_class(model_class.config_class(**sizes, embed_dim=4, **config)).eval()
    # As made, the latents are too small to tell the codes apart.
    for weight in *model.quant_conv.parameters(), model.quantize.embedding.weight:
        if weight.dim() > 1:
            nn.init.normal_(weight)
    return model


@pytest.mark.parametrize(
    "name, config, metric",
    [
        ("ChameleonVQVAE", {"num_embeddings": 300, "latent_channels": 8}, "l2"),
        ("Emu3VQVAE", {"codebook_size": 300, "hidden_size": 32, "attn_resolutions": []}, "l2"),
        ("Apertus1p5VisionTokenizerModel", {"codebook_size": 300, "latent_channels": 8}, "dot"),
    ],
    ids=["Chameleon", "Emu3", "IBQ"],
)
def test_transformers_ids_equal_the_library(images, name, config, metric):
    model = transformers_vq(name, **config)
    sizes = [torch.tensor([[32, 32]] * 4)] if name == "Emu3VQVAE" else []
    with torch.no_grad():
        expected = torch.stack(list(model.encode(2 * images - 1, *sizes).image_tokens))
    tokenizer = cige.load_tokenizer(model)
    assert tokenizer.metric == metric
    assert len(expected.unique()) > 5
    assert torch.equal(tokenizer(images, size=32), expected.view(4, 8, 8))
    unit = images[:1].clone().requires_grad_()
    tokenizer.traced_latents(unit, "fp32").sum().backward()
    assert unit.grad.any()


def test_janus_gives_the_cosine_ids_that_its_language_model_knows(images):
    model = transformers_vq("JanusVQVAE", num_embeddings=300, latent_channels=8)
    with torch.no_grad():
        nearest = model.encode(2 * images - 1).image_tokens.view(4, 8, 8)
        latents = model.quant_conv(model.encoder(2 * images - 1)).permute(0, 2, 3, 1)
        cosine = (latents @ F.normalize(model.quantize.embedding.weight).T).argmax(-1)
    assert not torch.equal(cosine, nearest)
    assert torch.equal(from_vqgan(model, size=32)(images), cosine)
    assert torch.equal(from_vqgan(model, size=32, metric="l2")(images), nearest)
    whole = SimpleNamespace(base_model=SimpleNamespace(vqmodel=model))
    assert torch.equal(cige.load_tokenizer(whole)(images, size=32), cosine)


class Quantizer(nn.Module):
    """Answers as taming's do, with ids that `choose` picks for [N, D] latents among the codes."""

    def __init__(self, choose, **attributes):
        super().__init__()
        self.choose = choose
        self.embedding = nn.Embedding(200, 8)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, latents):
        points = latents.permute(0, 2, 3, 1).flatten(0, 2)
        return latents, torch.zeros(()), (None, None, self.choose(points, self.embedding.weight))


class AveragedQuantizer(Quantizer):
    """As taming's EMA form: its codes are in a plain module, and a call in training moves them."""

    def __init__(self):
        super().__init__(by_distance)
        self.embedding = nn.ParameterDict({"weight": torch.randn(200, 8)})

    def forward(self, latents):
        if self.training:
            self.embedding.weight.data *= 0.5
        return super().forward(latents)


class VQModel(nn.Module):
    def __init__(self, quantize, between=None):
        super().__init__()
        self.encoder = nn.Conv2d(3, 16, 4, 4)
        self.between = between or nn.Identity()
        self.quant_conv = nn.Conv2d(16, 8, 1)
        self.quantize = quantize
        nn.init.normal_(self.quant_conv.weight)

    def encode(self, images):
        return self.quantize(self.quant_conv(self.between(self.encoder(images))))


def by_distance(points, codes):
    return torch.cdist(points, codes).argmin(1)


def by_cosine(points, codes):
    return by_distance(F.normalize(points), F.normalize(codes))


def by_product(points, codes):
    return (points @ codes.T).softmax(1).argmax(1)


@pytest.mark.parametrize(
    "make, metric",
    [
        (lambda: Quantizer(by_distance), "l2"),
        (AveragedQuantizer, "l2"),
        (lambda: Quantizer(by_cosine, l2_norm=True), "cosine"),
        (lambda: Quantizer(by_cosine), "cosine"),
        (lambda: Quantizer(by_product), "dot"),
    ],
    ids=["taming", "EMA", "LlamaGen", "undeclared cosine", "IBQ"],
)
def test_the_metric_is_that_of_the_models_own_ids(images, make, metric):
    torch.manual_seed(0)
    model = VQModel(make()).train()
    before = copy.deepcopy(model).eval()
    tokenizer = cige.load_tokenizer(model)
    assert tokenizer.metric == metric
    assert torch.equal(tokenizer(images, size=32).flatten(), before.encode(2 * images - 1)[2][2])
    assert model.training
    assert torch.equal(model.quantize.embedding.weight, before.quantize.embedding.weight)


def test_rounding_in_the_models_own_distances_is_no_mismatch():
    model = vq_model()
    nn.init.uniform_(model.quantize.embedding.weight, -1e-6, 1e-6)
    assert from_vqgan(model).metric == "l2"
    assert from_vqgan(model.bfloat16()).metric == "l2"


def with_gumbel_noise(points, codes):
    return F.gumbel_softmax(points @ codes.T).argmax(1)


def with_residual(points, codes):
    first = by_distance(points, codes)
    return [first, by_distance(points - codes[first], codes)]


@pytest.mark.parametrize(
    "make, message",
    [
        (
            lambda: VQModel(nn.ModuleDict({"proj": nn.Identity(), "embed": nn.Embedding(9, 8)})),
            "Gumbel",
        ),
        (lambda: VQModel(Quantizer(by_distance, v_patch_nums=(1, 2, 4))), "multi-scale.*VAR"),
        (lambda: VQModel(Quantizer(by_distance, remap="used.npy")), "remaps"),
        (lambda: VQModel(Quantizer(with_gumbel_noise)), "not the best codes"),
        (lambda: VQModel(Quantizer(with_residual)), "not the best codes"),
        (lambda: VQModel(Quantizer(by_distance), between=nn.ReLU()), "not the best codes"),
        (lambda: VQModel(Quantizer(lambda points, codes: codes @ points)), "cannot be run"),
    ],
    ids=["Gumbel", "VAR", "remap", "unnamed noise", "residual", "another layer", "fails"],
)
def test_a_model_whose_ids_we_cannot_give_is_refused(make, message):
    torch.manual_seed(0)
    with pytest.raises(ValueError, match=message):
        cige.load_tokenizer(make())
    with pytest.raises(ValueError, match=message):
        from_vqgan(make(), metric="l2")


def test_a_model_that_gives_no_ids_needs_a_metric():
    model = VQModel(Quantizer(lambda points, codes: None))
    with pytest.raises(ValueError, match="metric="):
        from_vqgan(model)
    assert from_vqgan(model, metric="dot").metric == "dot"
    with pytest.raises(ValueError, match="metric must be one of"):
        from_vqgan(model, metric="angle")
    with pytest.raises(TypeError, match="a Linear is not a VQ model"):
        from_vqgan(nn.Linear(1, 1))

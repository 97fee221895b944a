"""What only a GPU can show. The op tests also run on it when there is one."""

import math
import time
import warnings

import pytest
import torch
from torch.nn import functional as F

import cige_fast as cige
from cige_fast.data.images import Pixels
from cige_fast.ops.backend import choose
from cige_fast.ops.conv import Layer
from cige_fast.ops.patches import patches
from cige_fast.tokenizers.loading import SHIPPED
from tests import oracle
from tests.enumerable import gradients
from tests.inputs import HARD, codes_and_latents

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(scope="module", params=SHIPPED)
def reward(request):
    return cige.Reward(request.param)


@pytest.fixture(scope="module")
def default():
    return cige.Reward()


@pytest.fixture
def pair(photos):
    reference = torch.from_numpy(photos).cuda().permute(0, 3, 1, 2) / 255
    return reference.roll(1, 3), reference


def test_auto_is_triton_and_agrees_with_the_cpu(reward, pair):
    assert choose("auto", pair[0].device) == "triton"
    scores = reward(*pair)
    assert scores.is_cuda
    assert torch.allclose(scores.cpu(), reward(pair[0].cpu(), pair[1]), atol=3e-3)
    assert torch.equal(reward(pair[0], pair[1].cpu()), scores)
    assert torch.allclose(cige.Reward(reward.tokenizer, backend="cpp")(*pair), scores, atol=3e-3)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16], ids=str)
def test_default_tokens_at_256_px_are_the_cpus_bit_for_bit(default, photos, dtype, layout):
    clean = torch.from_numpy(photos) / 255
    noise = torch.rand(clean.shape, generator=torch.Generator().manual_seed(0))
    # Noise puts values between the 256 levels, and black and white saturate the layers.
    unit = torch.cat([clean, 0.9 * clean + 0.1 * noise, noise.round(), clean.round()])
    images = (255 * unit).byte() if dtype == torch.uint8 else unit.to(dtype)
    if layout == "NCHW":
        images = images.permute(0, 3, 1, 2).contiguous()
    assert torch.equal(default.tokenize(images.cuda()).cpu(), default.tokenize(images))


@pytest.mark.parametrize("size", [(64, 64), (512, 512), (1024, 1024), (375, 500)], ids=str)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_resized_images_agree_with_the_cpu(default, pair, dtype, size):
    images = [F.interpolate(part, size, mode="bilinear") for part in pair]
    span = 1
    if dtype == torch.uint8:
        span = 255
        images = [(span * part).byte() for part in images]
    on_cpu = [part.cpu() for part in images]
    found = Pixels(images[0], 0, span).resized((256, 256), "auto").values
    expected = Pixels(on_cpu[0], 0, span).resized((256, 256), "reference").values
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=0)
    # Resizing rounds differently on each device, which moves a few pixels by one level.
    torch.testing.assert_close(default(*images).cpu(), default(*on_cpu), atol=0.02, rtol=0)


def test_a_cached_launch_takes_pixels_at_any_alignment(default, pair):
    for size in (256, 256), (300, 200):
        images = (255 * F.interpolate(pair[0], size)).byte().contiguous()
        expected = default.tokenize(images)
        odd = images.new_empty(images.numel() + 1)[1:].view_as(images).copy_(images)
        assert odd.data_ptr() % 2 and torch.equal(default.tokenize(odd), expected)


@pytest.mark.parametrize("size", [(512, 768), (300, 520), (72, 200)], ids=str)
def test_native_size_agrees_with_the_cpu(default, pair, size):
    native = cige.Reward(default.tokenizer, size="native")
    images = [F.interpolate(part, size, mode="bilinear") for part in pair]
    on_cpu = [part.cpu() for part in images]
    scores = native(*images)
    assert scores.is_cuda
    torch.testing.assert_close(scores.cpu(), native(*on_cpu), atol=1e-5, rtol=0)
    assert torch.equal(native(list(images[0]), list(on_cpu[1])), scores)


def test_the_first_use_check_takes_under_a_tenth_of_a_second(pair):
    def seconds_of_a_check():
        reward = cige.Reward()
        # What the first call must do anyway: copy the weights and the index to the GPU.
        tokens = reward.tokenizer(pair[0])
        cige.score_tokens(tokens, tokens, reward.index)
        start = time.perf_counter()
        reward.working_device(tokens.device)
        return time.perf_counter() - start

    # The first try may compile kernels, and other tests share the machine.
    assert min(seconds_of_a_check() for _ in range(4)) < 0.1


def test_scores_repeat_bit_for_bit_in_any_batch(reward, pair):
    scores = reward(*pair)
    many = reward(*(images.repeat(70, 1, 1, 1) for images in pair))
    assert torch.equal(many, scores.repeat(70))
    assert torch.equal(reward(pair[0][2:3], pair[1][2:3]), scores[2:3])


def test_autocast_and_tf32_change_nothing(reward, pair, monkeypatch):
    scores = reward(*pair)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.equal(reward(*pair), scores)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_strided_images(reward, pair, dtype):
    half = pair[0].to(dtype)
    wide = half.repeat_interleave(2, 3)[..., 1::2]
    assert torch.equal(reward(wide, pair[1]), reward(half.float(), pair[1]))


@pytest.mark.parametrize("check, waits", [(True, 1), (False, 0)])
@pytest.mark.parametrize("references", ["on the GPU", "on the CPU", "resized"])
def test_waits_for_the_host(reward, pair, references, check, waits):
    reward = cige.Reward(reward.tokenizer, reward.index, check=check)
    forms = {"on the GPU": pair[1], "on the CPU": pair[1].cpu(), "resized": pair[1][..., :200]}
    reference = forms[references]
    reward(pair[0], reference)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            reward(pair[0], reference)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(warning.message) for warning in caught) == waits


def test_cuda_graph(reward, pair):
    expected = reward(*pair)
    generated = torch.zeros_like(pair[0])
    unchecked = cige.Reward(reward.tokenizer, reward.index, check=False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scores = unchecked(generated, pair[1])
    generated.copy_(pair[0])
    generated[1, 0, 5, 5] = expected[1] = math.nan
    graph.replay()
    torch.testing.assert_close(scores, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_torch_compile(reward, pair, mode):
    expected = reward(*pair)
    compiled = torch.compile(lambda a, b: 2 * reward(a, b), fullgraph=True, mode=mode)
    for _ in range(3):
        assert torch.equal(compiled(*pair), 2 * expected)


def test_another_tokenizer_ignores_autocast_and_tf32(pair, monkeypatch):
    torch.manual_seed(0)
    encoder = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 8, 8), torch.nn.Conv2d(64, 8, 3))
    tokenizer = cige.tokenizers.EncoderTokenizer(
        encoder, torch.randn(4096, 8), input_range=(0, 1), metric="cosine"
    )
    expected = tokenizer(pair[0].cpu())
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with torch.autocast("cuda"):
        assert (tokenizer(pair[0]).cpu() != expected).sum() <= 1
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32


def test_banks_and_maps(reward, pair):
    bank = cige.Bank(["a", "b", "b"], reward.tokenize(pair[1][:3]))
    table = reward.matrix(*pair)
    scores = reward(pair[0][:2], bank[["a", "b"]])
    assert torch.allclose(scores, torch.stack([table[0, 0], table[1, 1:3].mean()]))
    found, _ = reward.agreement(*pair)
    expected, _ = reward.agreement(pair[0].cpu(), pair[1].cpu())
    assert found.is_cuda and (found.cpu() - expected).abs().mean() < 0.01


def test_another_stream(reward, pair):
    expected = reward(*pair)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        late = torch.zeros_like(pair[0])
        torch.cuda._sleep(10**8)  # a kernel on any other stream would read the zeros
        assert torch.equal(reward(late.copy_(pair[0]), pair[1]), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_device(reward, pair):
    scores = reward(pair[0].to("cuda:1"), pair[1])
    assert scores.device.index == 1 and torch.equal(scores.cpu(), reward(*pair).cpu())


def test_a_new_batch_size_compiles_nothing(reward, pair, monkeypatch):
    import triton

    pair = [images.contiguous() for images in pair]
    reward(*pair)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"])
    )
    for count in 1, 2, 3, 16, 33, 300:
        reward(*(images[torch.arange(count) % 4] for images in pair))
    assert not compiled


@pytest.mark.parametrize("kind", ["gaussian", "low rank", *HARD])
def test_lookup_at_scale(kind):
    codes, latents = (part.cuda() for part in codes_and_latents(kind, 8192, 64, 8192))
    assert not oracle.inexact(cige.Codebook(codes).lookup(latents), latents, codes).any()


def test_lookup_memory_does_not_grow_with_the_codebook():
    peaks = []
    for size in 1024, 65536:
        codes, latents = (part.cuda() for part in codes_and_latents("gaussian", size, 64, 2**16))
        codebook = cige.Codebook(codes)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        codebook.lookup(latents)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert max(peaks) < latents.nbytes


def test_past_two_to_the_31_elements(default, pair):
    if torch.cuda.mem_get_info()[0] < 36e9:
        pytest.skip("needs 36 GB of GPU memory")
    codes, latents = (part.cuda() for part in codes_and_latents("gaussian", 256, 64, 1000))
    codebook = cige.Codebook(codes)
    ids = codebook.lookup(latents.half().repeat(34_000, 1))
    assert (ids.view(-1, 1000) == codebook.lookup(latents.half())).all()

    few = (pair[0] * 255).byte()
    many = few.repeat(2750, 1, 1, 1)
    assert many.numel() > 2**31
    assert torch.equal(default(many, many.flip(0))[-4:], default(few, few.flip(0)))
    layer = Layer(torch.randn(64, 48, 4, 4), torch.randn(64), stride=2, relu=True)
    ops = (  # a reward gives them a few hundred images at a time
        lambda images: layer(patches(images, 4, 0.0, 255.0, "triton")),
        lambda images: default.tokenizer.latents(Pixels(images, 0, 255)),
        lambda images: Pixels(images, 0, 255).resized((32, 32), "triton").values,
    )
    for op in ops:
        assert torch.equal(op(many)[-4:], op(few))

    del many
    torch.cuda.empty_cache()
    grids = default.tokenize(few)
    corners = grids[:1, :2, :2].expand(2**21 + 4, 2, 2)
    scores = default.score_tokens(grids.repeat(2**19 + 1, 1, 1), corners)
    assert (scores.view(-1, 4) == scores[:4]).all() and scores[0] > 0
    torch.cuda.empty_cache()


@pytest.mark.parametrize("estimator", ["credit", "tokens", "pixels"])
def test_reward_loss_agrees_with_the_cpu(reward, pair, estimator):
    found = [
        gradients(reward, pair[0].to(device), pair[1], 1, estimator=estimator, samples=8)[0].cpu()
        for device in ("cuda", "cpu")
    ]
    assert torch.cosine_similarity(*found, 0) > 0.8  # rounding flips a few tokens

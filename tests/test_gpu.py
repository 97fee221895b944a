"""What only a GPU can show. The op tests also run on it when there is one."""

import math
import warnings

import pytest
import torch

import cige_fast as cige
from cige_fast.ops.backend import choose, kernels
from cige_fast.ops.conv import Layer
from cige_fast.ops.patches import patches
from tests import oracle
from tests.enumerable import gradients
from tests.inputs import HARD, codes_and_latents, token_grids

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def pair(photos):
    reference = torch.from_numpy(photos).cuda().permute(0, 3, 1, 2) / 255
    return reference.roll(1, 3), reference


def test_auto_is_triton_and_agrees_with_the_cpu(reward, pair):
    assert choose("auto", pair[0].device) == "triton"
    scores = reward(*pair)
    assert scores.is_cuda and torch.allclose(
        scores.cpu(), reward(pair[0].cpu(), pair[1]), atol=3e-3
    )
    assert torch.equal(reward(pair[0], pair[1].cpu()), scores)
    assert torch.allclose(cige.Reward(backend="cpp")(*pair), scores, atol=3e-3)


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
def test_waits_for_the_host(pair, references, check, waits):
    reward = cige.Reward(check=check)
    reference = {"on the GPU": pair[1], "on the CPU": pair[1].cpu(), "resized": pair[1][..., :200]}[
        references
    ]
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
    expected, generated = reward(*pair), torch.zeros_like(pair[0])
    unchecked, graph = (
        cige.Reward(reward.tokenizer, reward.index, check=False),
        torch.cuda.CUDAGraph(),
    )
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


def test_other_tokenizers_banks_and_maps(reward, pair, monkeypatch):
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
    bank, table = cige.Bank(["a", "b", "b"], reward.tokenize(pair[1][:3])), reward.matrix(*pair)
    scores = reward(pair[0][:2], bank[["a", "b"]])
    assert torch.allclose(scores, torch.stack([table[0, 0], table[1, 1:3].mean()]))
    assert reward.agreement(*pair)[0].mean() > 0.5


def test_another_stream(reward, pair):
    expected, stream = reward(*pair), torch.cuda.Stream()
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
        codebook, before = cige.Codebook(codes), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        codebook.lookup(latents)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert max(peaks) < latents.nbytes


def test_score_splits_a_batch_that_outgrows_its_scratch(reward, monkeypatch):
    a, b = token_grids(5, 32, 32, 50).cuda(), token_grids(5, 32, 32, 50, seed=1).cuda()
    expected = cige.score_tokens(a, b, reward.index)
    monkeypatch.setattr(kernels("score"), "SCRATCH_BYTES", 300_000)
    assert torch.equal(cige.score_tokens(a, b, reward.index), expected)


def test_past_two_to_the_31_elements(reward, pair):
    if torch.cuda.mem_get_info()[0] < 36e9:
        pytest.skip("needs 36 GB of GPU memory")
    codes, latents = (part.cuda() for part in codes_and_latents("gaussian", 256, 64, 1000))
    codebook = cige.Codebook(codes)
    assert (
        codebook.lookup(latents.half().repeat(34_000, 1)).view(-1, 1000)
        == codebook.lookup(latents.half())
    ).all()

    few = (pair[0] * 255).byte()
    many = few.repeat(2750, 1, 1, 1)
    assert many.numel() > 2**31 and torch.equal(
        reward(many, many.flip(0))[-4:], reward(few, few.flip(0))
    )
    layer = Layer(torch.randn(64, 48, 4, 4), torch.randn(64), 2, True)
    assert torch.equal(*(layer(patches(x, 4, 0.0, 255.0, "triton"))[-4:] for x in (many, few)))

    del many
    grids = reward.tokenize(few)
    scores = cige.score_tokens(
        grids.repeat(2**19 + 1, 1, 1), grids[:1, :2, :2].expand(2**21 + 4, 2, 2), reward.index
    )
    assert (scores.view(-1, 4) == scores[:4]).all() and scores[0] > 0
    torch.cuda.empty_cache()


@pytest.mark.parametrize("estimator", ["credit", "tokens", "pixels"])
def test_reward_loss_agrees_with_the_cpu(reward, pair, estimator):
    found = [
        gradients(reward, pair[0].to(device), pair[1], 1, estimator=estimator, samples=8)[0].cpu()
        for device in ("cuda", "cpu")
    ]
    assert torch.cosine_similarity(*found, 0) > 0.8  # rounding flips a few tokens

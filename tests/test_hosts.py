"""The reward inside someone else's program."""

import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import cige_fast as cige
from cige_fast.base import numerics
from cige_fast.base.checks import as_device
from cige_fast.data import damage
from cige_fast.rl import reward_loss


@pytest.fixture(scope="module")
def pair(photos):
    clean = torch.from_numpy(photos[:2, 64:128, 64:128].copy())
    return torch.from_numpy(damage.blur(clean.numpy(), 1)).float() / 255, clean


def gradient(reward, pair, **options):
    generated = pair[0].clone().requires_grad_()
    generator = torch.Generator().manual_seed(0)
    reward_loss(reward, generated, pair[1], generator=generator, samples=4, **options).backward()
    return generated.grad


@pytest.mark.parametrize("name", ["perceptual", "vqvae"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_sending_a_used_reward_leaves_the_sender_whole(photos, name, in_memory):
    tokens = cige.load_tokenizer(name)(photos)
    reward = cige.Reward(name, cige.Index.build([tokens, tokens[:2]]) if in_memory else None)
    blurred = damage.blur(photos, 1)
    before = reward(blurred, photos)
    sent = ForkingPickler.dumps(reward)  # moves every tensor that it meets to shared memory
    reward.index.table.keys.share_memory_()
    litter = [torch.full_like(reward.index.table.keys, -1) for _ in range(8)]
    assert torch.equal(reward(blurred, photos), before) and litter
    assert torch.equal(ForkingPickler.loads(sent)(blurred, photos), before)


def test_an_index_keeps_no_pointer_into_the_callers_tensors(photos, reward):
    keys = reward.index.table.keys.clone()
    counts = reward.index.table.counts.clone()
    own = cige.Reward(reward.tokenizer, cige.Index(keys, counts, 2, reward.index.documents))
    before = own(photos, photos[::-1])
    counts.fill_(1)
    assert torch.equal(own(photos, photos[::-1]), before)


@pytest.mark.parametrize("name", ["perceptual", "vqvae"])
@pytest.mark.parametrize("estimator", ["credit", "pixels"])
def test_the_loss_under_any_default_dtype_and_after_inference_mode(pair, name, estimator):
    expected = gradient(cige.Reward(name, size=64), pair, estimator=estimator)
    assert expected.any()
    with torch.inference_mode():
        frozen = cige.Reward(name, size=64)
        reward_loss(frozen, *pair)
    assert torch.equal(gradient(frozen, pair, estimator=estimator), expected)
    for dtype in torch.float64, torch.bfloat16:
        torch.set_default_dtype(dtype)
        try:
            found = gradient(cige.Reward(name, size=64), pair, estimator=estimator)
        finally:
            torch.set_default_dtype(torch.float32)
        assert torch.equal(found, expected)


@pytest.mark.parametrize("name", ["perceptual", "vqvae"])
def test_the_loss_leaves_the_switches_for_tf32_alone(pair, name, monkeypatch):
    switched = []
    monkeypatch.setattr(numerics._StrictFloat32, "_switch_off", lambda _: switched.append(True))
    assert gradient(cige.Reward(name, size=64), pair).any() and not switched


def test_kept_results_share_nothing(reward):
    tokens = torch.randint(9, (3, 4, 4))
    with torch.inference_mode():
        kept = [reward.score_tokens(tokens, tokens)]
    kept += [reward.score_tokens(tokens, tokens) for _ in range(40)]
    loss = (kept[1] * torch.ones(3, requires_grad=True)).sum()
    kept[2].zero_()
    loss.backward()
    assert len({scores.untyped_storage().data_ptr() for scores in kept}) == len(kept)
    assert [scores.sum().item() for scores in kept] == [3, 3, 0] + [3] * 38


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_and_the_loss_works_without_assertions():
    script = """
import torch, cige_fast as cige
from cige_fast.rl import reward_loss
def megabytes():
    return int(open("/proc/self/statm").read().split()[1]) / 256
reward = cige.Reward(size=32)
reference = reward.tokenize(torch.rand(8, 3, 256, 256))
kept = []
for call in range(120):
    kept.append(reward(torch.empty(8, 3, 256, 256).fill_(0.5), reference))
    if call == 20:
        before = megabytes()
print(megabytes() - before)
generated = torch.rand(8, 3, 32, 32, requires_grad=True)
reward_loss(reward, generated, generated.detach().flip(3)).backward()
print(float(generated.grad.abs().sum()))
"""
    growth, slope = map(
        float, subprocess.check_output([sys.executable, "-O", "-c", script]).split()
    )
    assert growth < 60 and slope > 0


def test_devices_may_be_named(reward, photos):
    assert torch.equal(reward.tokenizer(photos, device="cpu"), reward.tokenize(photos))
    with pytest.raises(ValueError, match="device 'gpu'"):
        cige.Reward(device="gpu")


def test_a_bare_cuda_is_the_gpu_of_the_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert as_device("cuda") == torch.device("cuda:2")
    assert as_device("cuda:0") == torch.device("cuda:0")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert as_device("cuda") == torch.device("cuda:3")

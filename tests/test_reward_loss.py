import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import cige_fast as cige
from cige_fast.data.images import Pixels
from cige_fast.rl import reward_loss
from cige_fast.rl.loss import advantages
from cige_fast.rl.policy import token_entropy
from cige_fast.tokenizers import FunctionTokenizer
from tests.enumerable import Problem, gradients


@pytest.fixture(scope="module")
def small():
    return cige.Reward(size=64)


@pytest.fixture(scope="module")
def pair(photos):
    clean = F.avg_pool2d(torch.from_numpy(photos[:2]).permute(0, 3, 1, 2) / 255, 4)
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    return (clean + 0.2 * noise).clamp(0, 1), clean


@pytest.mark.parametrize(
    "estimator, codes, metric, baseline, samples",
    [
        ("tokens", 3, "l2", "leave-one-out", 512),
        ("tokens", 3, "cosine", "batch", 512),
        ("pixels", 2, "l2", "leave-one-out", 512),
    ],
)
def test_the_unbiased_estimators_average_to_the_exact_gradient(
    estimator, codes, metric, baseline, samples
):
    problem = Problem((2, 4), codes, 0.5, metric)
    exact = problem.exact(estimator)
    found = problem.estimates(150, estimator=estimator, baseline=baseline, samples=samples)
    error = found.std(0) / len(found) ** 0.5
    assert error.norm() < 0.1 * exact.norm()
    assert ((found.mean(0) - exact).abs() < 4.5 * error + 1e-7).all()


def test_credit_points_the_same_way_with_less_variance():
    problem = Problem((2, 5), 3, 0.75)
    exact = problem.exact("tokens")
    local, plain = (
        problem.estimates(100, estimator=name, samples=64) for name in ("credit", "tokens")
    )
    assert F.cosine_similarity(local.mean(0), exact, 0) > 0.9
    assert local.var(0).sum() < plain.var(0).sum()


@given(st.floats(0, 1, width=32), st.integers(2, 9), st.integers(1, 5))
def test_equal_rewards_have_no_advantage(value, samples, batch):
    for baseline in "leave-one-out", "batch":
        assert not advantages(torch.full((samples, batch, 2, 2), value), baseline).any()


def test_each_baseline_leaves_the_sample_itself_out():
    rewards = torch.tensor([[1.0, 10], [3, 20], [8, 30]])
    assert advantages(rewards, "leave-one-out")[0].tolist() == pytest.approx([1 - 5.5, 10 - 25])
    assert advantages(rewards, "batch")[0].tolist() == pytest.approx([1 - 71 / 5, 10 - 62 / 5])


@pytest.mark.parametrize("estimator", ["credit", "tokens", "pixels"])
def test_a_reward_that_is_always_zero_gives_no_gradient(estimator):
    problem = Problem((2, 4), 3)
    tokenizer = problem.reward.tokenizer
    everything = cige.Index.build([problem.grids.view(1, -1, 4).expand(2, -1, -1)])
    found = gradients(
        cige.Reward(tokenizer, everything),
        problem.images,
        problem.references,
        1,
        estimator=estimator,
    )
    assert not found.any()


def test_it_alone_raises_the_score_of_a_noisy_photo(small, pair):
    torch.manual_seed(0)
    pixels, tokens = pair[0].clone().requires_grad_(), small.tokenize(pair[1])
    optimizer = torch.optim.Adam([pixels], 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        reward_loss(small, pixels, tokens).backward()
        optimizer.step()
        pixels.data.clamp_(0, 1)
    assert (small(pixels, tokens) > small(pair[0], tokens) + 0.1).all()


@pytest.mark.parametrize("name", ["perceptual", "vqvae"])
def test_the_traced_encoder_is_the_tokenizers(pair, name):
    tokenizer = cige.load_tokenizer(name)
    assert torch.equal(
        tokenizer.traced_latents(pair[1], "fp32"), tokenizer.latents(Pixels(pair[1]))
    )


def test_the_vqvaes_gradient_is_the_slope_of_its_latents(pair):
    torch.manual_seed(0)
    tokenizer = cige.load_tokenizer("vqvae")
    unit = (0.1 + 0.8 * pair[1]).requires_grad_()
    latents = tokenizer.traced_latents(unit, "fp32")
    direction = torch.randn_like(latents)
    latents.backward(direction)
    step = 1e-4 * unit.grad.sign()
    above, below = (tokenizer.latents(Pixels(unit.detach() + way * step)) for way in (1, -1))
    rise = ((above - below) / 2 * direction).sum()
    assert rise.item() == pytest.approx((unit.grad * step).sum().item(), rel=0.01)


def test_a_clamped_pixel_gets_no_gradient(small, pair):
    generated = (1.4 * pair[0] - 0.2).requires_grad_()
    reward_loss(small, generated, pair[1]).backward()
    outside = (generated < -1e-3) | (generated > 1.001)
    assert outside.any() and not generated.grad[outside].any() and generated.grad.any()


def test_back_ends_agree(on):
    problem = Problem((2, 4), 3)
    reward = cige.Reward(problem.reward.tokenizer, problem.reward.index, backend=on.backend)
    found = gradients(reward, on(problem.images), problem.references, 1, samples=2)
    expected = gradients(problem.reward, problem.images, problem.references, 1, samples=2)
    assert expected.any()
    torch.testing.assert_close(found.cpu(), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("estimator", ["credit", "tokens", "pixels"])
def test_its_value_is_minus_the_score_for_every_form_of_input(small, pair, estimator):
    noisy, clean = pair[0].lerp(pair[1], 0.7), pair[1]
    signed = cige.Reward(size=64, value_range=(-1, 1))
    bank = cige.Bank.build({"a": clean[0], "b": list(clean)}, size=64)
    for reward, generated, reference in (
        (small, noisy, clean),
        (small, F.interpolate(noisy, 40).permute(0, 2, 3, 1).double(), bank[["a", "b"]]),
        (signed, (2 * noisy - 1).bfloat16(), torch.stack([clean, clean.flip(3)], 1) * 2 - 1),
    ):
        generated = generated.clone().requires_grad_()
        with torch.autocast("cpu"):
            loss = reward_loss(reward, generated, reference, estimator=estimator, samples=16)
        loss.backward()
        assert loss.shape == () and generated.grad.isfinite().all() and generated.grad.any()
        assert loss.item() == pytest.approx(-reward(generated, reference).mean().item(), abs=1e-6)


def test_errors_name_their_cause(small, pair):
    noisy, clean = pair
    only_ids = FunctionTokenizer(lambda images: (images[:, 0] * 9).long(), size=8)
    plain = cige.Reward(only_ids, cige.Index.build([only_ids(clean)]))
    for reward, generated, options, message in (
        (small, noisy * 255, {}, "value_range"),
        (small, noisy * torch.nan, {}, r"generated\[0\] holds NaN"),
        (small, noisy * torch.nan, {"estimator": "pixels"}, r"generated\[0\] holds NaN"),
        (small, noisy.byte(), {}, "floating-point"),
        (small, noisy[:1], {}, "unequal batch"),
        (small, noisy, {"samples": 1}, "samples=2"),
        (small, noisy, {"temperature": 0}, "temperature"),
        (small, noisy, {"baseline": "none"}, "baseline"),
        (plain, noisy, {}, 'estimator="pixels"'),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            reward_loss(reward, generated, clean, **options)
    assert reward_loss(plain, noisy, clean, estimator="pixels", samples=1, baseline="batch") < 0


def test_entropy():
    tokens = torch.tensor([[[7, 7], [7, 7]], [[1, 2], [2, 1]], [[4, 3], [2, 1]]])
    assert token_entropy(tokens).tolist() == [0, 1, 2]

"""What makes `reward_loss` a perceptual loss: its share, the guard on grids, and the crops."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

import cige_fast as cige
from cige_fast.rl import combine_losses, random_crops, reward_loss
from cige_fast.rl.pattern import without_pattern


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(st.floats(0.01, 100), st.integers(-6, 6), st.integers(-6, 6), st.integers(1, 4))
def test_the_share_holds_for_each_image_at_any_scale(share, own_power, extra_power, batch):
    output = normal(batch, 3, 4, 5).requires_grad_()
    sizes = torch.arange(1, batch + 1).view(-1, 1, 1, 1)
    own = 10.0**own_power * (sizes * output).square().mean()
    direction = normal(batch, 3, 4, 5, seed=1)
    extra = 10.0**extra_power * (output * direction).sum()
    [alone] = torch.autograd.grad(own, output, retain_graph=True)

    loss = combine_losses(own, extra, output, share)
    loss.backward()
    assert loss == own
    lengths = share * alone.flatten(1).norm(dim=1, keepdim=True)
    expected = alone.flatten(1) + lengths * F.normalize(direction.flatten(1))
    torch.testing.assert_close(
        output.grad.flatten(1), expected, atol=1e-5 * lengths.max(), rtol=1e-4
    )


def test_an_image_without_an_extra_gradient_keeps_its_own():
    output = normal(2, 3, 4, 4).requires_grad_()
    combine_losses(output.sum(), output[0].sum(), output, 2).backward()
    assert output.grad[:, 0, 0, 0].tolist() == pytest.approx([3, 1])


def test_the_own_loss_still_reaches_weights_beside_the_output():
    gain, other = torch.ones(2, requires_grad=True).unbind()
    output = (gain * normal(2, 3, 4, 4)).bfloat16()
    loss = combine_losses(output.float().square().mean() + 5 * other, output.sum(), output)
    assert torch.autograd.grad(loss, other)[0] == 5


def test_a_validation_step_gives_the_own_loss(photos, reward):
    truth = torch.from_numpy(photos[:1]) / 255
    with torch.no_grad():
        output = 0.9 * truth
        own = F.l1_loss(output, truth)
        assert combine_losses(own, reward_loss(reward, output, truth), output) == own


def test_errors_name_their_cause():
    output = normal(2, 3, 4, 4).requires_grad_()
    clamped = output.clamp(0, 1)
    half = output.half()
    for arguments, message in (
        ((output.mean(), clamped.mean(), clamped), "own has no gradient at output"),
        ((output.mean(), output.detach().mean(), output), "extra has no gradient at output"),
        ((output.mean(), output.mean(1), output), "extra must be a loss"),
        ((output.mean(), output.mean(), 0.5), "output must be the tensor"),
        ((output.mean(), output.mean(), output, -1), "share"),
        ((half.mean(), half.mean(), half), r"output.float\(\)"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            combine_losses(*arguments)


@given(st.integers(32, 50), st.integers(32, 50), st.sampled_from([2, 4, 8]))
def test_exactly_the_repeating_part_is_removed(height, width, period):
    picture = without_pattern(normal(2, 3, height, width))
    pattern = normal(2, 3, period, period, seed=1).repeat(1, 1, 25, 25)[..., :height, :width]
    expected = picture + pattern.mean((2, 3), keepdim=True)
    torch.testing.assert_close(without_pattern(picture + pattern), expected, atol=1e-5, rtol=0)
    assert picture.square().mean() > 0.85


@pytest.mark.parametrize("size", ["native", 128])
def test_the_default_estimator_does_not_pull_towards_a_grid(photos, size):
    truth = torch.from_numpy(photos[:2, 64:160, 64:164]).permute(0, 3, 1, 2) / 255
    blurred = F.avg_pool2d(truth, 5, 1, 2).requires_grad_()

    def repeating_share(estimator):
        loss = reward_loss(cige.Reward(size=size), blurred, truth, estimator=estimator)
        [gradient] = torch.autograd.grad(loss, blurred)
        return (gradient - without_pattern(gradient)).norm() / gradient.norm()

    assert repeating_share("credit") < 1e-4 < 1e-2 < repeating_share("tokens")


def test_crops_are_the_photos_own_pixels_and_repeat_by_seed(tmp_path):
    rows, columns = np.mgrid[:20, :30].astype(np.uint8)
    Image.fromarray(np.dstack([rows, columns, rows])).save(tmp_path / "ramp.png")
    batch = next(random_crops(tmp_path, size=19, batch_size=200, seed=3))
    assert torch.equal(batch, next(random_crops(tmp_path, 19, 200, 3)))
    levels = (255 * batch).round()
    assert (levels[:, 0].diff(dim=1) == 1).all() and (levels[:, 1].diff(dim=2) == 1).all()
    assert levels[:, 0, 0, 0].unique().tolist() == [0, 1]
    assert levels[:, 1, 0, 0].unique().tolist() == list(range(12))
    with pytest.raises(ValueError, match="ramp is 30x20 px, too small for a crop of 21"):
        next(random_crops(tmp_path, 21, 1))

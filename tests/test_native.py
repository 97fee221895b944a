import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cige_fast as cige
from cige_fast.data import damage
from cige_fast.rl import reward_loss
from cige_fast.tokenizers.tiles import Tiling


@pytest.fixture(scope="module")
def native(reward):
    return cige.Reward(reward.tokenizer, reward.index, size="native")


def mosaic(photos):
    return np.concatenate([np.concatenate(photos[:2], 1), np.concatenate(photos[2:], 1)])[None]


def test_the_score_is_the_mean_over_aligned_tiles(native, reward, photos):
    blurred = damage.blur(photos, 1)
    expected = reward(blurred, photos).mean().item()
    assert native(mosaic(blurred), mosaic(photos)).item() == pytest.approx(expected, abs=1e-6)
    assert native(mosaic(photos[::-1]), mosaic(photos)) < 0.3
    assert "resize:none" in native.signature


def test_it_sees_the_detail_that_shrinking_hides(native, reward, photos):
    large = np.tile(mosaic(photos), (1, 2, 2, 1))
    enlarged = damage.pixelate(large, 4)
    assert native(enlarged, large) < reward(enlarged, large) - 0.2


@given(st.integers(16, 1500), st.integers(16, 1500))
def test_tiles_cover_every_pixel(reward, height, width):
    tiling = Tiling.of((height, width), reward.tokenizer, 2)
    covered = torch.zeros(1, 1, height, width, dtype=torch.uint8)
    for tile in tiling.cut(covered):
        assert tile.shape[2:] == tiling.tile
        tile += 1
    assert covered.min() >= 1 and covered.max() <= 4


def test_mixed_sizes_and_several_references(native, photos):
    ours = [photos[0, :100], photos[1, :, :41], photos[2, :100]]
    theirs = [[image[::-1], image] for image in ours]
    theirs[2] = theirs[2][:1]
    alone = torch.cat([native([image], [image[::-1]]) for image in ours])
    expected = torch.stack([(alone[0] + 1) / 2, (alone[1] + 1) / 2, alone[2]])
    torch.testing.assert_close(native(ours, theirs), expected)
    assert native([], []).shape == (0,)
    both = native.matrix(ours[::2], ours[::2])
    assert both.diagonal().tolist() == [1, 1] and both[0, 1] == native(ours[:1], ours[2:])


def test_the_map_shows_where_the_damage_is(native, photos):
    whole = mosaic(photos)[:, :304]
    damaged = whole.copy()
    damaged[:, :, 384:] = damage.blur(whole[:, :, 384:], 4)
    ours, _ = native.agreement(damaged, whole)
    assert ours.shape == (1, 38, 64)
    assert ours[..., :32].min() == 1 and ours[..., 52:].mean() < 0.6


@pytest.mark.parametrize("estimator", ["credit", "pixels"])
def test_the_loss_reaches_every_tile(native, photos, estimator):
    reference = mosaic(photos)[:, 100:140, :300]
    generated = (torch.from_numpy(damage.blur(reference, 1)) / 255).requires_grad_()
    loss = reward_loss(native, generated, reference, estimator=estimator, samples=4)
    loss.backward()
    assert loss.item() == pytest.approx(-native(generated, reference).item(), abs=1e-6)
    assert generated.grad[:, :, :40].any() and generated.grad[:, :, -40:].any()


def test_errors_name_their_cause(native, reward, photos):
    bank = cige.Bank.build({"a": photos[0]})
    spoilt = torch.full((1, 3, 32, 32), torch.nan)
    for generated, reference, message in (
        (photos[:1, :200], photos[:1], "256x200 px and its reference is 256x256 px"),
        (photos[:1, :15], photos[:1, :15], "too small"),
        (photos[:1], reward.tokenize(photos[:1]), "only images"),
        (photos[:1], bank[["a"]], r"size=\(256, 256\)"),
        (spoilt, spoilt, r"generated\[0\] holds NaN"),
    ):
        with pytest.raises(ValueError, match=message):
            native(generated, reference)
    with pytest.raises(ValueError, match="choose a size"):
        native.tokenize(photos)

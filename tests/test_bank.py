from pathlib import Path

import pytest
import torch

import cige_fast as cige
from cige_fast.data import damage


@pytest.fixture(scope="module")
def bank(reward, photos):
    references = {
        "a caf\u00e9": photos[0],
        7: [photos[1], photos[0], photos[2]],
        Path("x/y.png"): photos[2],
    }
    return cige.Bank.build(references, reward.tokenizer)


def test_scores_equal_those_against_the_images(reward, bank, photos, tmp_path):
    bank.save(tmp_path / "bank")
    blurred, keys = damage.blur(photos, 2), ["a cafe\u0301", "7", "x/y.png", torch.tensor(7)]
    table = reward.matrix(blurred, photos)
    expected = torch.stack([table[0, 0], table[1, :3].mean(), table[2, 2], table[3, :3].mean()])
    for each in bank, cige.Bank.load(tmp_path / "bank"):
        assert torch.allclose(reward(blurred, each[keys]), expected)
    assert torch.equal(reward(blurred[1:2], bank[[7]]), reward(blurred, bank[keys])[1:2])
    assert len(bank) == 3 and 7 in bank and "8" not in bank and reward([], bank[[]]).shape == (0,)


def test_mistakes(reward, bank, photos):
    with pytest.raises(KeyError, match="no key 'a dog'"):
        bank[["a dog"]]
    with pytest.raises(TypeError, match="one key for each sample"):
        bank["7"]
    with pytest.raises(ValueError, match="unequal batch sizes"):
        reward(photos, bank[[7]])
    with pytest.raises(ValueError, match="another tokenizer, size or precision"):
        cige.Reward(reward.tokenizer, reward.index, size=128)(photos[:1], bank[[7]])
    with pytest.raises(ValueError, match="one key for each grid"):
        cige.Bank(["a"], torch.zeros(2, 4, 4).long())
    with pytest.raises(ValueError, match=r"generated\[1\] holds NaN"):
        reward(
            torch.tensor([0, torch.nan]).view(2, 1, 1, 1).expand(2, 3, 8, 8), bank[[7, "x/y.png"]]
        )


def test_large_ids_survive_the_file(tmp_path):
    tokens = torch.tensor([[[0, 2**31 - 1]]])
    cige.Bank(["a"], tokens).save(tmp_path / "bank")
    assert torch.equal(cige.Bank.load(tmp_path / "bank")[["a"]].items, tokens)


def test_matrix(reward, bank, photos, monkeypatch):
    monkeypatch.setattr("cige_fast.reward._MATRIX_TOKENS", 9000)
    blurred = damage.blur(photos, 2)
    columns = [reward(blurred, photos[[column] * 4]) for column in range(3)]
    assert torch.equal(reward.matrix(blurred, photos[:3]), torch.stack(columns, 1))
    assert torch.equal(
        reward.matrix(blurred, bank[["x/y.png", 7]])[:, 1], reward(blurred, bank[[7] * 4])
    )
    assert reward.matrix(photos, []).shape == (4, 0) and reward.matrix([], photos).shape == (0, 4)


def test_the_map_shows_where_a_pair_agrees(photos):
    reward = cige.Reward("vqvae")  # each of whose tokens sees only its own neighbourhood
    spliced = photos[:1].copy()
    spliced[:, :, 128:] = photos[1, :, 128:]
    for side in reward.agreement(spliced, photos[:1]):
        assert (
            side.shape == (1, 32, 32)
            and side[..., :12].mean() > 0.9
            and side[..., 20:].mean() < 0.15
        )
    assert all((side == 1).all() for side in reward.agreement(photos[:1], photos[:1]))


def test_a_reward_builds_its_own_bank(photos):
    reward = cige.Reward(size=64, value_range=(-1, 1))
    images = torch.from_numpy(photos[:2]) / 127.5 - 1
    bank = cige.Bank.build({"a": images[0], "b": images[1]}, reward)
    assert torch.equal(reward(images, bank[["b", "a"]]), reward(images, images.flip(0)))
    assert (bank.shipped_tokenizer, bank.size, bank.precision) == ("perceptual", (64, 64), "fp32")
    assert cige.Bank.build({"a": photos[0]}, size=64, device="cpu").encoding == bank.encoding
    with pytest.raises(TypeError, match="the reward sets size"):
        cige.Bank.build({"a": photos[0]}, reward, size=32)
    with pytest.raises(ValueError, match="'b' has no reference"):
        cige.Bank.build({"a": photos[0], "b": []}, reward)


def test_keys_match_exactly_or_else_but_for_white_space():
    bank = cige.Bank(["a cat", "a cat ", "a\r\ndog"], torch.arange(3).view(3, 1, 1))
    assert bank[["a cat ", "a cat", " a\ndog"]].items.flatten().tolist() == [1, 0, 2]
    assert "a dog" in bank and "adog" not in bank


def test_copying_over_an_open_bank_changes_nothing(bank, tmp_path):
    path = tmp_path / "bank"
    bank.save(path)
    loaded = cige.Bank.load(path)
    for contents in bytes(path.stat().st_size), b"":
        path.write_bytes(contents)
        assert torch.equal(loaded[[7]].items, bank[[7]].items)

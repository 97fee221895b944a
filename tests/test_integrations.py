from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import cige_fast as cige
from cige_fast.data import damage
from cige_fast.integrations import trainers

PROMPTS = "an astronaut", "a cat", "a coffee", "a rocket"


@pytest.fixture(scope="module")
def bank(photos, tmp_path_factory):
    path = tmp_path_factory.mktemp("bank") / "bank.safetensors"
    cige.Bank.build(dict(zip(PROMPTS, photos, strict=True))).save(path)
    return path


@pytest.fixture(scope="module")
def images(photos):
    return torch.from_numpy(damage.blur(photos, 2)).permute(0, 3, 1, 2) / 255


@pytest.fixture(scope="module")
def expected(reward, images, photos):
    return reward(images, photos).tolist()


def test_ddpo(bank, images, expected):
    reward_fn = trainers.ddpo(bank)
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(reward_fn, images, PROMPTS, ({},) * 4) for _ in range(4)]
    for future in futures:
        rewards, extra = future.result()
        assert torch.as_tensor(rewards).tolist() == expected and extra == {}
    metadata = [{"id": prompt} for prompt in PROMPTS]
    assert trainers.ddpo(bank, key="id")(images, [""] * 4, metadata)[0].tolist() == expected
    with pytest.raises(ValueError, match="no key 'a dog'"):
        reward_fn(images[:1], ["a dog"], [{}])
    with pytest.raises(ValueError, match="key='path'"):
        trainers.ddpo(bank, key="path")(images, PROMPTS, metadata)


def test_flow_grpo_and_diffusion_nft(bank, images, expected):
    factory = trainers.flow_grpo(bank)
    assert "device" in factory.__code__.co_varnames
    scores, _ = factory(torch.device("cpu"))(images, list(PROMPTS), {})
    assert torch.as_tensor([0.5 * score for score in scores]).tolist() == [
        score / 2 for score in expected
    ]


def test_rlcm(bank, images, expected):
    assert trainers.rlcm(bank)(images, list(PROMPTS)).tolist() == expected


def test_verl(bank, images, expected):
    score = trainers.verl(bank)(
        data_source="cige", solution_image=(images[1] * 255).round().byte(), ground_truth="a cat",
        extra_info={"num_turns": None}, model_name="unused",
    )  # fmt: skip
    assert type(score) is float and score == expected[1]


def test_trl_on_pictures(bank, photos, expected):
    pictures = [Image.fromarray(picture) for picture in damage.blur(photos, 2)]
    chats = [
        [
            {"role": "system", "content": "Draw."},
            {"role": "user", "content": [{"type": "text", "text": prompt}]},
        ]
        for prompt in PROMPTS
    ]
    reward_func = trainers.trl(bank)
    assert reward_func.__name__ == "cige"
    for prompts in list(PROMPTS), chats:
        assert (
            reward_func(prompts=prompts, completions=[""] * 4, images=pictures, trainer_state=None)
            == expected
        )
    assert (
        trainers.trl(bank, key="name")(prompts=[""] * 4, images=pictures, name=PROMPTS) == expected
    )


def test_trl_on_token_ids(bank, reward, images, expected):
    completions = [[*ids, 2] for ids in (reward.tokenize(images).flatten(1) + 50_000).tolist()]
    reward_func = trainers.trl_tokens(bank, reward.index, first_id=50_000, end_id=2)
    assert (
        reward_func(prompts=list(PROMPTS), completions=[""] * 4, completion_ids=completions)
        == expected
    )
    with pytest.raises(ValueError, match="1025 ids"):
        trainers.trl_tokens(bank, reward.index)(prompts=PROMPTS, completion_ids=completions)
    with pytest.raises(ValueError, match="out of range"):
        trainers.trl_tokens(bank, reward.index, end_id=2)(
            prompts=PROMPTS, completion_ids=completions
        )


def test_torchmetrics_collection(reward, images, photos, expected):
    from torchmetrics import MetricCollection

    from cige_fast.integrations.torchmetrics import CIGE

    strict = cige.Reward(reward.tokenizer, reward.index, beta=0.75)
    metrics = MetricCollection({"default": CIGE(reward), "strict": CIGE(strict)}).clone()
    metrics.update(photos[:1], photos[:1])  # both are 1 here, and must not be merged
    metrics.update(images[:3], photos[:3])
    assert metrics(images[3:], photos[3:])["default"] == pytest.approx(expected[3])
    result = metrics.compute()
    assert result["default"] == pytest.approx(np.mean([1, *expected]))
    assert result["strict"] == pytest.approx((1 + strict(images, photos).sum()) / 5)
    assert sum(state.numel() for state in metrics["default"].metric_state.values()) < 10


TWO_RANKS = """
import torch
from cige_fast.integrations.torchmetrics import CIGE
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
metric, images = CIGE(), torch.rand(3, 3, 32, 32)
if torch.distributed.get_rank() == 0:
    metric.update(images, images.roll(1, 3))
assert torch.isclose(metric.compute(), metric.reward(images, images.roll(1, 3)).mean())
torch.distributed.destroy_process_group()
"""


def test_torchmetrics_when_one_of_two_processes_has_no_data(torchrun, tmp_path):
    (tmp_path / "script.py").write_text(TWO_RANKS)
    assert torchrun(tmp_path / "script.py").returncode == 0

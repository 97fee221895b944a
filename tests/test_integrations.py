import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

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


def test_adapters_pickle(bank, reward, images, expected):
    def sent(adapter):
        return pickle.loads(pickle.dumps(adapter))

    factory = sent(trainers.flow_grpo(bank))
    assert "device" in factory.__code__.co_varnames
    for adapter in trainers.ddpo(bank), factory("cpu"):
        assert sent(adapter)(images, PROMPTS, [{}] * 4)[0].tolist() == expected
    assert sent(trainers.rlcm(bank, reward))(images, PROMPTS).tolist() == expected
    assert sent(trainers.verl(bank, key="id"))("", images[1], "", {"id": "a cat"}) == expected[1]
    on_tokens = sent(trainers.trl_tokens(bank, reward.index))
    completions = reward.tokenize(images).flatten(1)
    assert on_tokens(prompts=PROMPTS, completion_ids=completions) == expected
    assert on_tokens.__name__ == "cige"


@pytest.mark.parametrize(
    "name, options",
    [("vqvae", {}), ("vqvae", {"size": (64, 96), "precision": "bf16"}), (None, {"size": 64})],
)
def test_a_bank_brings_its_shipped_tokenizer(photos, images, name, options):
    bank = cige.Bank.build(dict(zip(PROMPTS, photos, strict=True)), name, **options)
    expected = cige.Reward(name, tf="log", **options)(images, photos).tolist()
    assert trainers.rlcm(bank)(images, PROMPTS).tolist() == expected
    assert trainers.flow_grpo(bank)("cpu")(images, PROMPTS, {})[0].tolist() == expected


def test_a_bank_of_another_tokenizer_is_refused_before_training(bank, reward):
    foreign = cige.Bank(["a"], torch.zeros(1, 32, 32, dtype=torch.int64), "0123|256x256|fp32")
    with pytest.raises(ValueError, match="pass reward="):
        trainers.flow_grpo(foreign)
    with pytest.raises(ValueError, match="different tokenizers"):
        trainers.trl_tokens(foreign, reward.index)
    with pytest.raises(ValueError, match="bank was made with"):
        trainers.ddpo(bank, cige.Reward(size=64))


def test_a_worker_thread_uses_the_gpu_of_the_thread_that_made_the_adapter(
    bank, images, monkeypatch
):
    def current_device():
        return 3 if threading.current_thread() is threading.main_thread() else 0

    def record_device(reward, generated, reference):
        devices.append(reward.device)
        return torch.zeros(len(generated))

    devices = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", current_device)
    monkeypatch.setattr(cige.Reward, "__call__", record_device)
    adapters = trainers.flow_grpo(bank)("cuda"), trainers.ddpo(bank, cige.Reward(device="cuda"))
    with ThreadPoolExecutor(1) as executor:
        for adapter in adapters:
            executor.submit(adapter, images, PROMPTS, [{}] * 4).result()
    assert devices == [torch.device("cuda", 3)] * 2


def test_torchmetrics_keeps_its_sums_under_set_dtype(reward, images, photos, expected):
    from cige_fast.integrations.torchmetrics import CIGE

    metric = CIGE(reward)
    for sample, dtype in enumerate([torch.float16, torch.bfloat16, torch.float64, torch.float32]):
        metric.set_dtype(dtype).to(dtype)
        metric.update(images[sample : sample + 1], photos[sample : sample + 1])
    assert metric.compute() == pytest.approx(np.mean(expected), abs=1e-7)


def test_torchmetrics_takes_its_neighbours_keywords_and_the_rewards_options(reward, images):
    from torchmetrics import MeanSquaredError, MetricCollection

    from cige_fast.integrations.torchmetrics import CIGE

    options = {"value_range": (-1, 1), "size": 64, "beta": 0.5}
    preds = images.contiguous() * 2 - 1
    target = preds.roll(9, 3)
    metrics = MetricCollection([CIGE(**options, sync_on_compute=False), MeanSquaredError()])
    result = metrics(preds=preds, target=target)
    assert result["CIGE"] == pytest.approx(float(cige.Reward(**options)(preds, target).mean()))
    assert not metrics["CIGE"].sync_on_compute
    with pytest.raises(ValueError, match="not both"):
        CIGE(reward, beta=0.5)
    with pytest.raises(ValueError, match="bta"):
        CIGE(bta=0.5)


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

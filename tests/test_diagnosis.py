import pytest
import torch

import cige_fast as cige
from cige_fast.diagnosis import first_use
from cige_fast.ops.backend import BackendError, cpp, kernels
from cige_fast.scoring import score_settings
from cige_fast.tokenizers import EncoderTokenizer

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def test_check_reports_every_op_and_instruction_set(command):
    before = cpp().variant()
    report = command("check")
    assert all(f"cpp ({name})" in report for name in cpp().variants())
    assert report.count("| ok, ") == 10 * len(cpp().variants())
    assert f"torch {torch.__version__.partition('+')[0]}" in report and cpp().variant() == before


def test_check_names_an_op_that_is_wrong(command, monkeypatch):
    real = cpp().score
    monkeypatch.setattr(cpp(), "score", lambda *arguments: 0.99 * real(*arguments))
    monkeypatch.setattr(cpp(), "variants", lambda: [cpp().variant()])
    assert "FAILED: 2 of 2 values differ" in command("check", fails="score on cpp")


def first_use_of(reward):
    settings = score_settings(reward.index, reward.beta, reward.tf)
    first_use.check_first_use(reward.tokenizer, reward.index, settings, DEVICE, "triton")


@pytest.fixture
def small_pair(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(first_use, "SIZE", (24, 24))


def test_triton_passes_its_first_use_and_is_not_tested_again(small_pair, monkeypatch):
    reward = cige.Reward("perceptual" if DEVICE.type == "cuda" else "vqvae")  # quick to interpret
    first_use_of(reward)
    monkeypatch.setattr(first_use, "built_in_pair", None)
    first_use_of(reward)
    with pytest.raises(TypeError):
        first_use_of(cige.Reward())


@pytest.mark.parametrize("op", ["lookup", "score"])
def test_a_wrong_triton_kernel_is_an_error_that_names_the_way_out(small_pair, monkeypatch, op):
    torch.manual_seed(0)
    tokenizer = EncoderTokenizer(
        torch.nn.Conv2d(3, 4, 8, 8), torch.randn(20, 4), input_range=(0, 1), size=32
    )
    reward = cige.Reward(tokenizer, cige.Index.build([torch.randint(20, (3, 4, 4))]))
    real = getattr(kernels(op), op)
    monkeypatch.setattr(kernels(op), op, lambda *arguments: real(*arguments) // 2)
    for _ in range(2):
        with pytest.raises(BackendError, match=f'on {DEVICE}.*backend="cpp"'):
            first_use_of(reward)

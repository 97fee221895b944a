"""How any command ends when it fails, and what it makes of its environment."""

from unittest.mock import Mock

import pytest
import torch

from cige_fast.cli import main
from cige_fast.cli.device import resolve_device
from cige_fast.tokenizers import load_tokenizer

TORCHRUN = {
    "RANK": "1",
    "WORLD_SIZE": "2",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "TORCHELASTIC_RUN_ID": "none",
}


@pytest.mark.parametrize("error", [ValueError("first\n  second"), RuntimeError("first\nsecond")])
def test_an_error_is_one_line_unless_debugging(error, monkeypatch, capsys):
    def fail(args):
        raise error

    monkeypatch.setattr("cige_fast.cli.score.run", fail)
    monkeypatch.delenv("CIGE_DEBUG", raising=False)
    assert main(["score", "a", "b"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "first second" in line and ("CIGE_DEBUG=1" in line) == isinstance(error, RuntimeError)
    monkeypatch.setenv("CIGE_DEBUG", "1")
    with pytest.raises(type(error)):
        main(["score", "a", "b"])


def test_a_launchers_variables_do_not_make_a_command_wait(monkeypatch, capsys):
    monkeypatch.setattr(torch.distributed, "init_process_group", pytest.fail)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["score", "missing", "missing"]) == 1 and "no such" in capsys.readouterr().err
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    assert main(["index", "info", str(load_tokenizer().index_path)]) == 0
    assert main(["physical", "score", "a", "b"]) == 1 and "one process" in capsys.readouterr().err


@pytest.mark.parametrize("name, expected", [(None, 3), ("cuda", 3), ("cuda:1", 1)])
def test_each_process_of_torchrun_takes_its_own_gpu(name, expected, monkeypatch):
    current = []
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(torch, "empty", lambda _, device: Mock(device=torch.device(device)))
    assert [resolve_device(name)] == current == [torch.device("cuda", expected)]


def test_an_unknown_device_is_named(capsys):
    assert main(["score", "a", "b", "--device", "abacus"]) == 1
    assert "--device: cannot use 'abacus'" in capsys.readouterr().err

"""The guard on outputs, and writing that loses nothing."""

import errno
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from cige_fast.base import storage
from cige_fast.report import outputs

SCORES = outputs.Kind(
    "a table of scores",
    {
        ".json": outputs.json_with("mean", "signature"),
        ".csv": outputs.csv_headed(["name", "score"]),
        ".html": outputs.marked("by cige_fast"),
    },
)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "name, text, is_ours",
    [
        ("a.json", json.dumps({"mean": 1, "signature": "cige_fast:0.2.0"}), True),
        ("a.json", json.dumps({"mean": 1, "std": 2}), False),
        ("a.json", json.dumps({"mean": 1, "signature": "mine"}), False),
        ("a.json", '{"mean": ', False),
        ("a.json", "", True),
        ("a.CSV", "\ufeffname,score\r\na,1\r\n", True),
        ("a.csv", "\ufeffname,score,comment\r\na,1,good\r\n", False),
        ("a.csv", "name,score\na,1\n", False),
        ("a.csv", "\n", False),
        ("a.html", "<!-- by cige_fast -->", True),
        ("a.html", "<p>notes", False),
    ],
)
def test_only_earlier_results_may_be_replaced(name, text, is_ours):
    Path(name).write_bytes(text.encode())
    try:
        with outputs.claim(name, SCORES):
            claimed = True
    except FileExistsError as error:
        claimed = False
        assert str(error).startswith(f"{name} exists and is not a table of scores")
    assert claimed == is_ours and os.listdir() == [name]


def test_other_endings_and_folders_are_refused():
    Path("mine.csv").mkdir()
    Path("mine.csv/notes").touch()
    for context, message in [
        (outputs.claim("a.txt", SCORES), "must end in .json or"),
        (outputs.claim("mine.csv", SCORES), "exists"),
        (outputs.claim("mine.csv/notes/a.csv", SCORES), "^cannot write mine.csv/notes/a.csv: "),
        (outputs.claim_folder("mine.csv", "a run", lambda _: False), "is not a run"),
        (storage.new_folder("mine.csv"), "is not an empty folder"),
        (storage.new_folder("mine.csv/notes"), "is not an empty folder"),
    ]:
        with pytest.raises((OSError, ValueError), match=message), context:
            pass
    assert [str(path) for path in Path().rglob("*")] == ["mine.csv", "mine.csv/notes"]


@pytest.mark.parametrize(
    "hold",
    [
        lambda path: outputs.claim(path, SCORES),
        lambda path: outputs.claim_folder(path, "a run", lambda _: True),
        storage.new_folder,
    ],
)
def test_two_runs_to_one_output(hold):
    with hold("a.csv"):
        with pytest.raises(OSError, match="another run is writing ./a.csv"), hold("./a.csv"):
            pass
        with hold("b.csv"):
            pass
    with hold("a.csv"):
        pass
    assert not list(Path().rglob(".*"))


def test_writers_of_one_file_take_turns():
    def write(number):
        with storage.replacing("a" * 255) as temporary:
            temporary.write_text(str(number) * 1000)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, [*range(10)] * 4))
    assert os.listdir() == ["a" * 255] and len(set(Path("a" * 255).read_text())) == 1


KILLED = """
import os, signal
from cige_fast.base import storage
with storage.reserved("a.csv"), storage.replacing("a.csv") as file:
    with storage.new_folder("out") as folder:
        file.write_text("half")
        (folder / "half").touch()
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_rerun_clears_what_a_kill_left():
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -signal.SIGKILL
    assert os.listdir() and all(name.startswith(".") for name in os.listdir())
    with outputs.claim("a.csv", SCORES), storage.new_folder("out"):
        pass
    assert [str(path) for path in Path().rglob("*")] == ["out"]


def test_a_file_that_does_not_fit_is_named_and_the_old_one_stays():
    resource = pytest.importorskip("resource")
    Path("old").write_text("old")
    tensors = {"values": torch.zeros(2**25, dtype=torch.uint8)}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(OSError, match="^cannot write old: File too large$"):
            storage.save("old", "index", 1, tensors, {})
        in_a_folder = pytest.raises(OSError, match="^cannot write out: File too large$")
        with in_a_folder, storage.new_folder("out") as folder:
            storage.save(folder / "file", "index", 1, tensors, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir() == ["old"] and Path("old").read_text() == "old"


def test_a_read_only_folder_is_named(monkeypatch):
    def refuse(path, *_):  # permissions do not bind root
        raise PermissionError(errno.EACCES, "Permission denied", path)

    with monkeypatch.context() as patched:
        patched.setattr(os, "open", refuse)
        refused = pytest.raises(PermissionError, match="^cannot write a.csv: Permission denied$")
        with refused, outputs.claim("a.csv", SCORES):
            pass


def test_an_error_in_reading_is_not_blamed_on_the_output():
    with pytest.raises(FileNotFoundError, match="input"), storage.new_folder("out"):
        Path("input").read_bytes()
    assert not os.listdir()

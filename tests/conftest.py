import functools
import json
import os
import re
import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

import cige_fast as cige  # noqa: E402
from cige_fast.cli import main  # noqa: E402
from cige_fast.cli.demo import sample_photos  # noqa: E402
from cige_fast.data import files  # noqa: E402
from cige_fast.ops.backend import cpp  # noqa: E402
from tests import small_models  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
if other_build := os.environ.get("CIGE_TEST_BUILD"):  # a folder with a sanitized extension
    cige.__path__.insert(0, other_build)
    assert cpp().__file__.startswith(other_build)
VARIANTS = cpp().variants()


class Target:
    """A back end, with the device that its inputs go to."""

    def __init__(self, backend):
        self.backend = backend
        self.device = torch.device("cuda" if backend == "triton" and GPU else "cpu")
        self.interpreted = backend == "triton" and not GPU

    def __call__(self, values):
        return torch.as_tensor(values).to(self.device)


@pytest.fixture(params=["reference", *(f"cpp-{name}" for name in VARIANTS), "triton"])
def on(request):
    """Each back end, and for C++ each instruction set that this processor has."""
    backend, _, variant = request.param.partition("-")
    if backend == "triton":
        pytest.importorskip("triton")
    before = cpp().variant()
    cpp().use_variant(variant or before)
    yield Target(backend)
    cpp().use_variant(before)


@pytest.fixture(scope="session")
def photos():
    """uint8 [4, 256, 256, 3]."""
    return sample_photos()


@pytest.fixture(scope="session")
def reward():
    return cige.Reward()


@pytest.fixture
def torchrun():
    """Runs two processes on loopback."""

    def run(*arguments):
        options = (
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        )
        command = [sys.executable, "-m", "torch.distributed.run", *options, *map(str, arguments)]
        environment = {
            **os.environ,
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
        return subprocess.run(
            command, stdout=subprocess.PIPE, text=True, env=environment, timeout=200
        )

    return run


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """The folder of a small model of some kind."""
    return functools.cache(lambda kind: small_models.write(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def decodes(monkeypatch):
    """The image files that have been decoded, in a list that grows."""
    read, opened = files.read_image, []
    monkeypatch.setattr(files, "read_image", lambda path: opened.append(path) or read(path))
    return opened


@pytest.fixture
def command(capsys):
    """Runs `cige` on the CPU. Gives its JSON, or with `fails` checks its message."""

    def run(*arguments, fails=None):
        capsys.readouterr()
        status = main([*map(str, arguments), "--device", "cpu"])
        out, errors = capsys.readouterr()
        assert status == (fails is not None) and re.search(fails or "", errors), errors
        return json.loads(out) if "--json" in arguments and not fails else out

    return run

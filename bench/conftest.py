"""CPU benchmarks of the ops, with the VQ-VAE. bench/speed.py times the default tokenizer.

Each checks its output, and then pytest-benchmark times it.
"""

import importlib.metadata
import json
import os
import time
from pathlib import Path

import cpuinfo
import pytest
import torch

from bench import workloads
from cige_fast.ops.backend import cpp

if cpp().variant() == "avx512":
    # FAISS bundles an old OpenBLAS, which takes its slowest kernel on processors newer than it.
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"

PACKAGES = (
    "torch",
    "numpy",
    "faiss-cpu",
    "numba",
    "pycocoevalcap",
    "vector-quantize-pytorch",
    "torchmetrics",
)


def pytest_addoption(parser):
    """Adds the options for the photos and the file of results."""
    parser.addoption("--photos", metavar="FOLDER", help=workloads.PHOTOS_HELP)
    parser.addoption("--results", metavar="FILE", type=Path, help="where to write the medians")


@pytest.fixture(scope="session")
def rows(request, reward):
    """The list to which each benchmark adds its figures. At the end they are stored."""
    found = []
    yield found
    if path := request.config.getoption("--results"):
        # A partial run replaces only the comparisons that it made.
        earlier = json.loads(path.read_text())["rows"] if path.exists() else []
        measured = {row["work"] for row in found}
        merged = [row for row in earlier if row["work"] not in measured] + found
        works = [row["work"] for row in earlier + found]
        results = {
            "cpu": cpuinfo.get_cpu_info()["brand_raw"],
            "simd": cpp().variant(),
            "threads": torch.get_num_threads(),
            "versions": {name: importlib.metadata.version(name) for name in PACKAGES},
            "signature": reward.signature,
            "rows": sorted(merged, key=lambda row: works.index(row["work"])),
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")


@pytest.fixture
def measure(benchmark, rows):
    """A function that checks one way to do some work, times it and records its row."""

    def run(work, name, call, check):
        """`check` takes the call's result, and may return more figures for the row."""
        figures = check(call()) or {}
        time.sleep(0.05)  # lets the check's thread pools stop spinning
        start = time.perf_counter()
        call()
        rounds = max(2, min(500, int(1 / (time.perf_counter() - start))))
        benchmark.group = work
        benchmark.name = name
        benchmark.pedantic(call, rounds=rounds)
        rows.append({"work": work, "name": name, "seconds": benchmark.stats["median"], **figures})

    return run


@pytest.fixture
def one_thread():
    """Holds PyTorch, and so our ops, to one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def reward():
    """The reward that these benchmarks measure."""
    return workloads.paper_reward()


@pytest.fixture(scope="session")
def folder(request):
    """The folder of photos, if one was given."""
    return request.config.getoption("--photos")


@pytest.fixture(scope="session")
def pairs(folder):
    """256 blurred photos, and their originals."""
    return workloads.pairs(folder, 256)

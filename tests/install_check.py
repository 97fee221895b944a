"""Builds and installs the package as users do. Slow, so only `make install-check` runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).parent.parent
OFFLINE = """
import importlib.util, sys
def refuse(event, args):
    assert not event.startswith("socket.connect"), "the package must work offline"
sys.addaudithook(refuse)
import cige_fast.cli
assert cige_fast.__file__.startswith(sys.argv[1])
assert importlib.util.find_spec("cige_fast.kernels.lookup").origin.startswith(sys.argv[1])
sys.exit(cige_fast.cli.main(["score", "photo.png", "photo.png", "--json", "--backend", "cpp"]))
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere_it_scores_offline(source, photos, tmp_path, monkeypatch):
    # Packaging is what is checked here, and the optimiser is most of a build's time.
    monkeypatch.setenv("CMAKE_ARGS", "-DCMAKE_CXX_FLAGS_RELEASE=-O0")
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, ROOT], check=True)
        [package] = tmp_path.glob("*.whl")
    else:
        package = f"git+{ROOT.as_uri()}"
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package], check=True
    )
    Image.fromarray(photos[0]).save(tmp_path / "photo.png")
    environment = {**os.environ, "PYTHONPATH": str(site)}
    output = subprocess.check_output(
        [sys.executable, "-c", OFFLINE, site], cwd=tmp_path, env=environment
    )
    assert json.loads(output)["scores"] == {"photo": 1.0}
    shipped = [path for path in (site / "cige_fast" / "bundled").rglob("*") if path.is_file()]
    assert sum(path.suffix == ".safetensors" for path in shipped) == 4
    assert sum(path.stat().st_size for path in shipped) <= 12e6
    assert (site / "cige_fast" / "report" / "page.html").exists()

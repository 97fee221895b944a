import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("capability, family", [(80, "MMA.16"), (90, "GMMA.64x")])
def test_the_kernels_compile_for_tensor_cores(capability, family):
    """Spills depend on the release of Triton and cost only time, so `make spills` reports them."""
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.compile_kernels", str(capability), "--json"]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    reports = json.loads(
        subprocess.check_output(command, env=environment, cwd=Path(__file__).parent.parent)
    )
    assert len(reports) > 35
    assert not [name for name, report in reports.items() if not report["fits"]]
    # `launch` reuses a compiled kernel whatever its integer arguments are.
    assert not [name for name, report in reports.items() if report["specialised"]]
    for name, report in reports.items():
        products = report["products"]
        if name.startswith(("_screen", "_conv")):
            assert products, name
            assert all(each.startswith(f"H{family}") for each in products), name
            assert all(".F32" in each and "TF32" not in each for each in products), name
        if name.startswith("_integer_conv"):
            assert products and all(each.endswith((".S8.S8", ".S8.S8.SAT")) for each in products), (
                name
            )

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("capability, instruction", [(80, "HMMA.16816.F32"), (90, "HGMMA.64x")])
def test_the_kernels_compile_for_tensor_cores_without_spills(capability, instruction):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.compile_kernels", str(capability)]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    reports = json.loads(
        subprocess.check_output(command, env=environment, cwd=Path(__file__).parent.parent)
    )
    assert len(reports) > 35
    assert not [name for name, report in reports.items() if report["spilled"]]
    assert not [name for name, report in reports.items() if not report["fits"]]
    # `launch` reuses a compiled kernel whatever its integer arguments are.
    assert not [name for name, report in reports.items() if report["specialised"]]
    for name, report in reports.items():
        if name.startswith(("_screen", "_conv")):
            assert report["products"], name
            for product in report["products"]:
                assert (
                    product.startswith(instruction) and ".F32" in product and "TF32" not in product
                )

"""`cige check`."""

import argparse
import importlib.metadata
import platform

import torch

from cige_fast.diagnosis.ops import Outcome, check_ops, targets
from cige_fast.report.tables import markdown
from cige_fast.version import __version__

PACKAGES = "torch", "triton", "numpy", "pillow", "safetensors"


def run(args: argparse.Namespace) -> None:
    """Prints a report in Markdown. It is an error if any op disagrees with its reference."""
    print(f"cige_fast {__version__}, Python {platform.python_version()}, {_versions()}")
    print(f"{platform.platform()}, {torch.get_num_threads()} threads")
    if args.device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(args.device)
        gpu = torch.cuda.get_device_name(args.device)
        print(f"{gpu}, compute capability {major}.{minor}, CUDA {torch.version.cuda}")
    outcomes = {target.name: check_ops(target) for target in targets(args.device)}
    ops = list(next(iter(outcomes.values())))
    rows = [[op, *(_cell(found[op]) for found in outcomes.values())] for op in ops]
    print(f"\n{markdown(['op', *outcomes], rows)}\n")
    failed = [
        f"{op} on {target}"
        for target, found in outcomes.items()
        for op, outcome in found.items()
        if outcome.problem
    ]
    if failed:
        raise ValueError(f"these disagree with the reference, or cannot run: {', '.join(failed)}")
    print("Every op agrees with its reference.")


def _versions() -> str:
    installed = {
        package.name.lower(): package.version for package in importlib.metadata.distributions()
    }
    return ", ".join(f"{name} {installed.get(name, 'absent')}" for name in PACKAGES)


def _cell(outcome: Outcome) -> str:
    return (
        f"FAILED: {outcome.problem}" if outcome.problem else f"ok, {outcome.seconds * 1e3:.2f} ms"
    )

"""The experiment's figures, with intervals over its seeds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cige_fast.report.statistics import LEVEL, t_interval
from cige_fast.report.tables import markdown
from cige_fast.rl.evaluation import SIGMAS

START = "student"
CONTROL = "control"
# By arm, what `Evaluation` gave for each seed.
Runs = Mapping[str, Sequence[Mapping[str, Any]]]


def summary(runs: Runs) -> dict[str, Any]:
    """Each arm's means, and its change from the control of the same seed, in percent."""
    names = list(runs[CONTROL][0])
    means: dict[str, dict[str, Any]] = {}
    changes: dict[str, dict[str, Any]] = {}
    for arm in runs:
        for name in names:
            ours = _by_seed(runs[arm], name)
            means.setdefault(arm, {})[name] = _estimates(ours)
            if arm not in (START, CONTROL):
                control = _by_seed(runs[CONTROL], name)
                percent = 100 * (ours - control) / control.clip(1e-12)
                changes.setdefault(arm, {})[name] = _estimates(percent)
    return {"sigmas": SIGMAS, "arms": means, "change_percent": changes}


def _by_seed(seeds: Sequence[Mapping[str, Any]], name: str) -> np.ndarray:
    """[seeds, 1] for a single figure; else [seeds, 1 + levels], with the levels' mean first."""
    values = np.array([run[name] for run in seeds])
    if values.ndim == 1:
        return values[:, None]
    return np.concatenate([values.mean(1, keepdims=True), values], 1)


def _estimates(values: np.ndarray) -> dict[str, Any]:
    """The mean and interval of each of `_by_seed`'s columns."""
    overall, *by_sigma = (
        {"mean": float(column.mean()), "interval": t_interval(column)} for column in values.T
    )
    return {**overall, "by_sigma": by_sigma} if by_sigma else overall


def table(results: Mapping[str, Any]) -> str:
    """The experiment's results in Markdown, with a column for each arm."""
    arms = list(results["arms"])
    distance = "FID" if results["distance_name"] == "fid" else "Fréchet distance"
    labels = {
        "distance": f"samples: {distance}",
        "precision": "samples: precision",
        "recall": "samples: recall",
        "free_cige": f"samples: CIGE against their class (real: {results['real_free_cige']:.4f})",
        "entropy": f"samples: token entropy, bits (real: {results['real_entropy']:.2f})",
        "psnr": "denoising: PSNR, dB",
        "cige": "denoising: CIGE",
        "paper_cige": "denoising: the paper's CIGE",
    }
    rows = [[label, *(_cell(results, arm, name) for arm in arms)] for name, label in labels.items()]
    note = f"In brackets: the change from the control, with its {LEVEL:.0%} interval over seeds."
    return markdown(["", *arms], rows) + f"\n\n{note}"


def _cell(results: Mapping[str, Any], arm: str, name: str) -> str:
    text = f"{results['arms'][arm][name]['mean']:#.4g}".rstrip(".")
    if arm not in results["change_percent"] or not results["arms"][CONTROL][name]["mean"]:
        return text
    change = results["change_percent"][arm][name]
    margin = change["interval"][1] - change["mean"]
    return f"{text} ({change['mean']:+.1f} ± {margin:.1f}%)"

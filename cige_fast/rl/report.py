"""The experiment's figures, with intervals over its seeds, and its sheet of samples."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from cige_fast.report.figures import save_picture
from cige_fast.report.statistics import LEVEL, t_interval
from cige_fast.report.tables import markdown
from cige_fast.rl.evaluation import SIGMAS

START = "student"
CONTROL = "control"
SHOWN_SIGMA = 0.2
# The room for the sheet's labels, in pixels.
_LEFT = 64
_TOP = 16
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

    def row(label: str, name: str, level: int | None = None) -> list[str]:
        return [label, *(_cell(results, arm, name, level) for arm in arms)]

    scores = [name for name in results["arms"][CONTROL] if name.startswith("cige_")]
    forms = [name.removeprefix("cige_") for name in scores]
    rows = [row(f"CIGE, tf {form}, mean over σ", f"cige_{form}") for form in forms]
    for level, sigma in enumerate(SIGMAS):
        rows.append(row(f"… {forms[0]}, σ = {sigma}", scores[0], level))
    distance = results["distance_name"].replace("_", " ")
    rows += [
        row("PSNR, dB, mean over σ", "psnr"),
        row(f"{distance} of samples", "distance"),
        row(f"token entropy of samples, bits (real: {results['real_entropy']:.2f})", "entropy"),
    ]
    note = f"In brackets: the change from the control, with its {LEVEL:.0%} interval over seeds."
    return markdown(["", *arms], rows) + f"\n\n{note}"


def _cell(results: Mapping[str, Any], arm: str, name: str, level: int | None) -> str:
    def estimate(part: str) -> Mapping[str, Any]:
        whole = results[part][arm][name]
        return whole if level is None else whole["by_sigma"][level]

    text = f"{estimate('arms')['mean']:#.4g}".rstrip(".")
    if arm not in results["change_percent"]:
        return text
    change = estimate("change_percent")
    margin = change["interval"][1] - change["mean"]
    return f"{text} ({change['mean']:+.1f} ± {margin:.1f}%)"


def draw(pictures: Mapping[str, np.ndarray], photos: np.ndarray, path: Path) -> None:
    """Writes a sheet with a row for each arm: samples, and then the `photos` denoised."""
    side = photos.shape[1]
    columns = len(pictures[CONTROL])
    sample_count = columns - len(photos)
    blanks = np.full((sample_count, side, side, 3), 255, np.uint8)
    rows = {**pictures, "real": np.concatenate([blanks, photos])}
    sheet = Image.new("RGB", (_LEFT + side * columns, _TOP + side * len(rows)), "white")
    pen = ImageDraw.Draw(sheet)
    pen.text((_LEFT, 2), "one-step samples", "black")
    pen.text((_LEFT + side * sample_count, 2), f"denoised from sigma {SHOWN_SIGMA}", "black")
    for number, (name, row) in enumerate(rows.items()):
        top = _TOP + side * number
        sheet.paste(Image.fromarray(np.concatenate(list(row), 1)), (_LEFT, top))
        pen.text((4, top + side // 2 - 4), name, "black")
    save_picture(sheet, path, "samples")

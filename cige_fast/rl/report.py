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

START, CONTROL = "student", "control"
SHOWN_SIGMA = 0.2
Runs = Mapping[str, Sequence[Mapping[str, Any]]]


def summary(runs: Runs) -> dict[str, Any]:
    """Each arm's means, and its change from the control of the same seed, in percent."""

    def by_seed(arm: str, name: str) -> np.ndarray:
        """[seeds, 1 + levels]: the mean over any noise levels comes first."""
        values = np.array([np.atleast_1d(run[name]) for run in runs[arm]])
        return np.concatenate([values.mean(1, keepdims=True), values], 1)

    def entry(values: np.ndarray) -> dict[str, Any]:
        columns = [{"mean": float(one.mean()), "interval": t_interval(one)} for one in values.T]
        return {**columns[0], "by_sigma": columns[1:]} if len(columns) > 2 else columns[0]

    names = list(runs[CONTROL][0])
    return {
        "sigmas": SIGMAS,
        "arms": {arm: {name: entry(by_seed(arm, name)) for name in names} for arm in runs},
        "change_percent": {
            arm: {
                name: entry(100 * (ours - control) / control.clip(1e-12))
                for name in names
                for ours, control in [(by_seed(arm, name), by_seed(CONTROL, name))]
            }
            for arm in runs
            if arm not in (START, CONTROL)
        },
    }


def table(results: Mapping[str, Any]) -> str:
    """In Markdown."""

    def cell(arm: str, name: str, level: int | None) -> str:
        def pick(part: str) -> Any:
            whole = results[part][arm][name]
            return whole if level is None else whole["by_sigma"][level]

        text = f"{pick('arms')['mean']:#.4g}".rstrip(".")
        if arm in results["change_percent"]:
            change = pick("change_percent")
            text += f" ({change['mean']:+.1f} ± {change['interval'][1] - change['mean']:.1f}%)"
        return text

    arms, rows = list(results["arms"]), list[tuple[str, str, int | None]]()
    scores = [name for name in results["arms"][CONTROL] if name.startswith("cige_")]
    for name in scores:
        rows.append((f"CIGE, tf {name.removeprefix('cige_')}, mean over σ", name, None))
    rows += [
        (f"… {scores[0].removeprefix('cige_')}, σ = {sigma}", scores[0], level)
        for level, sigma in enumerate(SIGMAS)
    ]
    rows += [
        ("PSNR, dB, mean over σ", "psnr", None),
        (f"{results['distance_name'].replace('_', ' ')} of samples", "distance", None),
        (f"token entropy of samples, bits (real: {results['real_entropy']:.2f})", "entropy", None),
    ]
    lines = [[label, *(cell(arm, *which) for arm in arms)] for label, *which in rows]  # type: ignore[arg-type]
    note = f"In brackets: the change from the control, with its {LEVEL:.0%} interval over seeds."
    return markdown(["", *arms], lines) + f"\n\n{note}"


def draw(pictures: Mapping[str, np.ndarray], photos: np.ndarray, path: Path) -> None:
    """A row an arm: samples from the same noise, then the same photos denoised."""
    side, margin = photos.shape[1], 64
    free = len(pictures[CONTROL]) - len(photos)
    rows = {
        **pictures,
        "real": np.concatenate([np.full((free, side, side, 3), 255, np.uint8), photos]),
    }
    sheet = Image.new("RGB", (margin + side * len(rows["real"]), 16 + side * len(rows)), "white")
    pen = ImageDraw.Draw(sheet)
    pen.text((margin, 2), "one-step samples", "black")
    pen.text((margin + side * free, 2), f"denoised from sigma {SHOWN_SIGMA}", "black")
    for number, (name, row) in enumerate(rows.items()):
        sheet.paste(Image.fromarray(np.concatenate(list(row), 1)), (margin, 16 + side * number))
        pen.text((4, 12 + side * number + side // 2), name, "black")
    save_picture(sheet, path, "samples")

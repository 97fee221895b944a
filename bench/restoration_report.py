"""The tables and the picture of `bench.restoration`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from bench.report import rewrite_sections
from cige_fast.report import figures
from cige_fast.report.statistics import t_interval
from cige_fast.report.tables import markdown
from cige_fast.rl.evaluation import as_bytes

RESULTS = Path(__file__).parent.parent / "docs" / "results"
WINDOW = slice(40, 144)  # the rows and the columns of a photo that are shown
ZOOM = 2
HEADER = "loss", "seeds", "DISTS", "change", "PSNR, dB", "LPIPS", "CIGE", "grid"
Seeds = Sequence[Mapping[str, float]]


def _row(arm: str, seeds: Seeds, baseline: Seeds) -> list[str]:
    def mean(name: str, digits: int) -> str:
        return f"{fmean(run[name] for run in seeds):.{digits}f}"

    pairs = zip(seeds, baseline, strict=False)
    percent = np.array([100 * (ours["dists"] / theirs["dists"] - 1) for ours, theirs in pairs])
    change = f"{percent.mean():+.1f}%"
    if interval := t_interval(percent):
        change = f"{percent.mean():+.1f} ± {interval[1] - percent.mean():.1f}%"
    return [
        arm,
        str(len(seeds)),
        mean("dists", 4),
        "" if seeds is baseline else change,
        mean("psnr", 2),
        mean("lpips", 3),
        mean("cige", 3),
        mean("grid", 2),
    ]


def write_tables(results: Mapping[str, Any]) -> None:
    """Prints a table for each job, and puts it into the page of results."""
    tables = {}
    for job, runs in results["jobs"].items():
        baseline = next(iter(runs.values()))
        tables[job] = markdown(HEADER, [_row(arm, seeds, baseline) for arm, seeds in runs.items()])
        print(tables[job], end="\n\n")
    rewrite_sections(RESULTS / "training.md", tables)


def draw(pictures: Mapping[str, Tensor]) -> None:
    """Writes a part of each photo, with a row for each arm."""
    rows = {arm: as_bytes(images[..., WINDOW, WINDOW]) for arm, images in pictures.items()}
    figures.save_picture(figures.sheet(rows, ZOOM), RESULTS / "restoration.png", "restoration")

"""The table and the plot of the results that `bench.agreement` stores."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from cige_fast.base import storage
from cige_fast.report.statistics import LEVEL
from cige_fast.report.tables import markdown

LABELS = {
    "cige": "CIGE",
    "cige-paper": "the paper's CIGE",
    "psnr": "PSNR",
    "ssim": "SSIM",
    "lpips": "LPIPS",
    "dists": "DISTS",
    "dinov2": "DINOv2",
}
OURS, PEERS = "#0b62c4", "#5b6470"
LABELLED_ON_THE_LEFT = {"cige-paper", "dinov2"}  # as each has a neighbour close by on its right


def table(results: Mapping[str, Any]) -> str:
    """A row for each metric whose agreement has been measured."""
    measured = {name: one for name, one in results.items() if "agreement" in one}
    sets = sorted({name for one in measured.values() for name in one["agreement"]["sets"]})
    rows = []
    for name, one in measured.items():
        found = one["agreement"]
        row = [LABELS[name]]
        for judged in sets:
            entry = found["sets"].get(judged)
            row.append(f"{entry['agreement']:.3f}" if entry else "")
        mean = f"{found['mean']['agreement']:.3f}"
        if found["mean"]["interval"]:
            mean += " ({:.3f} to {:.3f})".format(*found["mean"]["interval"])
        milliseconds = f"{1000 * one['time']['seconds']:.3g}" if "time" in one else ""
        rows.append([*row, mean, milliseconds])
    return markdown(["metric", *sets, f"mean ({LEVEL:.0%} interval)", "ms a pair"], rows)


def plot(results: Mapping[str, Any], path: Path) -> None:
    """Draws mean agreement against time, for the metrics that have both, if any has."""
    complete = {name: one for name, one in results.items() if {"agreement", "time"} <= set(one)}
    if not complete:
        return
    set_names = {tuple(one["agreement"]["sets"]) for one in complete.values()}
    machines = {(one["time"]["cpu"], one["time"]["threads"]) for one in complete.values()}
    if len(set_names) > 1 or len(machines) > 1:
        raise ValueError("the metrics' results are of different sets or machines; rerun the rest")
    [sets] = set_names
    [(cpu, threads)] = machines

    figure = Figure((8.4, 4.6), layout="constrained")
    axes = figure.subplots()
    for name, one in complete.items():
        _draw_metric(axes, name, 1000 * one["time"]["seconds"], one["agreement"]["mean"])
    axes.set_xscale("log")
    axes.margins(x=0.13, y=0.08)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"milliseconds for a pair of 256 px images ({cpu}, threads: {threads})")
    axes.set_ylabel(f"mean over {len(sets)} judged sets, with its {LEVEL:.0%} interval")
    axes.set_title("Agreement with people against time", loc="left", size=14, weight="bold")
    axes.set_title("higher and farther left is better", loc="right", size=10, color=PEERS)
    with storage.replacing(path) as temporary:
        figure.savefig(temporary, format="png", dpi=130)


def _draw_metric(axes: Any, name: str, milliseconds: float, mean: Mapping[str, Any]) -> None:
    is_default = name == "cige"
    colour = OURS if name.startswith("cige") else PEERS
    if mean["interval"]:
        axes.vlines(milliseconds, *mean["interval"], color=colour, alpha=0.35, linewidth=2)
    axes.plot(
        milliseconds,
        mean["agreement"],
        "o",
        color=colour,
        markersize=12 if is_default else 8,
        markerfacecolor="white" if name == "cige-paper" else colour,
    )
    on_the_left = name in LABELLED_ON_THE_LEFT
    axes.annotate(
        f"{LABELS[name]}\n{mean['agreement']:.3f}",
        (milliseconds, mean["agreement"]),
        xytext=(-10 if on_the_left else 10, 0),
        textcoords="offset points",
        horizontalalignment="right" if on_the_left else "left",
        verticalalignment="center",
        color=colour,
        size=13 if is_default else 10.5,
        weight="bold" if is_default else "normal",
    )

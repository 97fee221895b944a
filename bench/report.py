"""Rewrites the tables and the plot of docs/results/speed.md from bench/results."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from cige_fast.base import storage
from cige_fast.report.tables import Markup, Strong, markdown

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "results" / "speed.md"
OURS = "cige_fast"  # the name of our usual way; its other modes are named "cige_fast, MODE"
DEFAULT_WORK = "default tokenizer, "  # starts the name of any work that is not the VQ-VAE's
ENCODER_MACS = 1024 * 64 * (768 + 576 + 128 + 128)  # of the VQ-VAE, for one image

Row = dict[str, Any]  # the figures of one way to do one piece of work
Rows = dict[str, dict[str, Row]]  # by the work, and then by the name of the way
Results = dict[str, Any]  # a whole file of bench/results


class Floor(NamedTuple):
    """The least work that an op must do, and the time that this would take."""

    op: str
    least_work: str
    seconds: float


def read(name: str) -> tuple[Results, Rows]:
    """A file of bench/results, and its rows by work and name."""
    results = json.loads((ROOT / "bench" / "results" / name).read_text())
    rows: Rows = {}
    for row in results["rows"]:
        rows.setdefault(row["work"], {})[row["name"]] = row
    return results, rows


def figure(value: float) -> str:
    """A number to three significant digits."""
    return f"{float(f'{value:.3g}'):,g}"


def rewrite_sections(page: Path, bodies: Mapping[str, str]) -> None:
    """Replaces what lies between `<!-- NAME -->` and `<!-- end -->`, for the given names only."""
    text = page.read_text()
    for name, body in bodies.items():
        found = re.search(rf"(?s)<!-- {re.escape(name)} -->(.*?)<!-- end -->", text)
        if found is None:
            raise ValueError(f"{page} has no section marked <!-- {name} -->")
        text = f"{text[: found.start(1)]}\n{body}\n{text[found.end(1) :]}"
    with storage.replacing(page) as temporary:
        temporary.write_text(text)


def _milliseconds(row: Row) -> str:
    return figure(1e3 * row["seconds"])


def _time_ratio(row: Row, other: Row) -> str:
    return figure(row["seconds"] / other["seconds"])


def _peers(ways: dict[str, Row]) -> list[Row]:
    """The rows that are not ours, the fastest first."""
    others = [row for name, row in ways.items() if not name.startswith(OURS)]
    return sorted(others, key=lambda row: row["seconds"])


def _speedups(rows: Rows) -> dict[str, float]:
    """For each ordinary piece of work that has peers, our speed-up over the fastest of them."""
    return {
        work: _peers(ways)[0]["seconds"] / ways[OURS]["seconds"]
        for work, ways in rows.items()
        if OURS in ways and _peers(ways) and not work.startswith("hard")
    }


def _comparisons(rows: Rows) -> str:
    def describe(peer: Row, ours: Row) -> str:
        wrong = f", {peer['wrong']:.3%} wrong" if peer.get("wrong") else ""
        return f"{peer['name']}: {_time_ratio(peer, ours)}×{wrong}"

    lines = []
    for work in _speedups(rows):
        ours = rows[work][OURS]
        fastest, *others = (describe(peer, ours) for peer in _peers(rows[work]))
        lines.append([Markup(work), _milliseconds(ours), Strong(fastest), "; ".join(others)])
    return markdown(["work", "ms", "speed-up over the fastest peer", "over the others"], lines)


def _modes(rows: Rows) -> str:
    lines = []
    for work, ways in rows.items():
        for name, row in ways.items():
            mode = name.removeprefix(f"{OURS}, ")
            if mode != name and not work.startswith(DEFAULT_WORK):
                lines.append([work, mode, _milliseconds(row), _time_ratio(row, ways[OURS])])
    return markdown(["work", "mode", "ms", "time relative to the default"], lines)


def _versions(results: Results) -> str:
    return ", ".join(f"{name} {version}" for name, version in results["versions"].items())


def _cpu_overview(results: Results, rows: Rows) -> str:
    machine = f"{results['cpu']} ({results['simd']}), {results['threads']} threads"
    preparation = " and ".join(
        f"{_milliseconds(row)} ms for {shape}" for shape, row in rows["Codebook()"].items()
    )
    megabytes = rows["memory"]["2,048 pairs"]["bytes"] / 1e6
    return (
        f"{machine}; {_versions(results)}.\n\n{_comparisons(rows)}\n\n{_modes(rows)}\n\n"
        f"`Codebook()` takes {preparation}. "
        f"A batch of 2,048 pairs needs {megabytes:.0f} MB beyond its input."
    )


def _hard_inputs(rows: Rows) -> str:
    lines = []
    for work, ways in rows.items():
        if work.startswith("hard"):
            [blas] = _peers(ways)
            kind = work.removeprefix("hard lookup, ")
            lines.append([kind, _time_ratio(ways[OURS], blas), f"{blas['wrong']:.0%}"])
    return markdown(["input", "time relative to chunked BLAS", "wrong codes from BLAS"], lines)


def _growth(rows: Rows) -> str:
    lines = [
        [grids, figure(1e9 * row["seconds"] / row["blocks"])]
        for grids, row in rows["growth"].items()
    ]
    return markdown(["token grids", "ns a block"], lines)


def _floors(floors: Iterable[Floor], measured_seconds: Mapping[str, float]) -> str:
    lines = []
    for floor in floors:
        gap = measured_seconds[floor.op] / floor.seconds
        lines.append([floor.op, floor.least_work, figure(1e3 * floor.seconds), figure(gap)])
    return markdown(["op", "the least that it must do", "floor, ms", "time over the floor"], lines)


def _cpu_floors(rows: Rows) -> str:
    largest = "lookup, Gaussian 16384×256, 256 images"
    largest_macs = 256 * 1024 * 16384 * 256
    rate = largest_macs / _peers(rows[largest])[0]["seconds"]
    # The work is counted in float32 multiply-adds, of which a vector operation is 16.
    floors = [
        Floor("encoder, 32 images", "its multiply-adds", 32 * ENCODER_MACS / rate),
        Floor(largest, "the whole product, in bytes", largest_macs / 4 / rate),
        Floor("lookup, Gaussian 8192×64, 16 images", "the same", 16 * 1024 * 8192 * 64 / 4 / rate),
        Floor(
            "lookup, trained 8192×64, 16 images",
            "project on 16 axes and measure one code, in float64",
            16 * 1024 * 17 * 64 * 2 / rate,
        ),
        Floor(
            "token scoring, n = 2, 256 pairs",
            "read 16 vectors of bitmap a block",
            256 * 1922 * 16 * 16 / rate,
        ),
    ]
    measured = {floor.op: rows[floor.op][OURS]["seconds"] for floor in floors}
    return (
        f"The fastest peer reached {rate / 1e9:.0f} billion float32 multiply-adds a second on the "
        f"largest product. At that rate:\n\n{_floors(floors, measured)}"
    )


def _gpu_floors(results: Results) -> str:
    flops = results["ceilings"]["fp16_flops"]
    bandwidth = results["ceilings"]["bytes_per_second"]
    with_shipped_tiles = {
        row["work"]: sum(row["microseconds"].values()) / 1e6
        for row in results["tiles"]
        if not row["change"]
    }
    latents = 256 * 1024
    floors = [
        Floor("lookup trained", "the whole product", 2 * latents * 8192 * 64 / flops),
        Floor("lookup 16384×256", "the same", 2 * latents * 16384 * 256 / flops),
        Floor("patches", "read and write the pixels", 2 * latents * 768 / bandwidth),
        Floor("conv 0", "three fp16 products", 6 * latents * 768 * 64 / flops),
        Floor("conv 1", "the same", 6 * latents * 576 * 64 / flops),
        Floor("conv 2", "read and write the features", latents * 768 / bandwidth),
        Floor("conv 3", "the same", latents * 768 / bandwidth),
        Floor("score", "read the tokens", 2 * latents * 8 / bandwidth),
    ]
    return (
        f"In the same run an fp16 product reached {flops / 1e12:.0f} TFLOP/s, and a copy "
        f"{bandwidth / 1e12:.1f} TB/s. At those rates, for 256 images or pairs in device time:\n\n"
        + _floors(floors, with_shipped_tiles)
    )


def _large_index(rows: Rows) -> str:
    ours = rows["index build"]["Index.build"]
    peer = rows["index build"]["Counter"]
    ratio = (peer["seconds"] / peer["grids"]) / (ours["seconds"] / ours["grids"])
    lines = []
    for work, ways in rows.items():
        if work.startswith("against"):
            bundled = ways["bundled"]
            large = ways["large"]
            cells = _milliseconds(bundled), _milliseconds(large), _time_ratio(large, bundled)
            lines.append([work.removeprefix("against an index, "), *cells])
    return (
        f"`Index.build` counted and saved {ours['grids']:,} grids of 32×32, keeping "
        f"{ours['keys']:,} keys, in {ours['seconds']:.0f} s and {ours['bytes'] / 1e9:.1f} GB. That "
        f"is {figure(ratio)}× the rate of a `Counter` over the first {peer['grids']:,} grids.\n\n"
        + markdown(["scoring", "bundled index, ms", "that index, ms", "ratio"], lines)
    )


def _gpu_overview(results: Results, rows: Rows) -> str:
    parts = [f"{results['gpu']}; {_versions(results)}.", _comparisons(rows), _modes(rows)]
    of_the_default = [
        [work.removeprefix(DEFAULT_WORK), *map(_milliseconds, ways.values())]
        for work, ways in rows.items()
        if work.startswith(DEFAULT_WORK)
    ]
    if of_the_default:
        parts.append(markdown(["the default reward", "ms", "as a CUDA graph, ms"], of_the_default))
    parts.append(
        f"`Reward()` and its first call took {results['first_call_seconds']:.1f} s "
        "with an empty kernel cache."
    )
    return "\n\n".join(parts)


def _plot(panels: dict[str, dict[str, float]]) -> None:
    heights = [len(ratios) for ratios in panels.values()]
    canvas = Figure((8, 0.27 * sum(heights) + 1.2), layout="constrained")
    grid = canvas.subplots(len(panels), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for axes, (title, ratios) in zip(grid, panels.items(), strict=True):
        bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1)
        axes.bar_label(bars, [f"{figure(ratio)}×" for ratio in ratios.values()], padding=3)
        axes.set(xscale="log", xlim=(1, 1000), title=title)
        axes.invert_yaxis()
    grid[-1].set_xlabel("speed-up over the fastest peer")
    canvas.savefig(PAGE.with_name("speed.png"), dpi=100)


def main() -> None:
    """Rewrites the sections and the plot that come from cpu.json and gpu.json."""
    cpu, cpu_rows = read("cpu.json")
    gpu, gpu_rows = read("gpu.json")
    bodies = {
        "cpu": _cpu_overview(cpu, cpu_rows),
        "cpu floors": _cpu_floors(cpu_rows),
        "hard": _hard_inputs(cpu_rows),
        "growth": _growth(cpu_rows),
        "index": _large_index(cpu_rows),
        "gpu": _gpu_overview(gpu, gpu_rows),
        "gpu floors": _gpu_floors(gpu),
    }
    rewrite_sections(PAGE, bodies)
    _plot({f"CPU, {cpu['threads']} threads": _speedups(cpu_rows), gpu["gpu"]: _speedups(gpu_rows)})


if __name__ == "__main__":
    main()

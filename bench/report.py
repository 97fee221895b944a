"""Rewrites the tables and the plot of docs/performance.md from bench/results."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
Rows = dict[str, dict[str, dict[str, Any]]]  # work -> name -> figures


def read(name: str) -> tuple[dict[str, Any], Rows]:
    results, rows = json.loads((ROOT / "bench" / "results" / name).read_text()), Rows()
    for row in results["rows"]:
        rows.setdefault(row["work"], {})[row["name"]] = row
    return results, rows


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def figure(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def ms(row: dict[str, Any]) -> str:
    return figure(1e3 * row["seconds"])


def peers(names: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    others = (row for name, row in names.items() if not name.startswith("cige_fast"))
    return sorted(others, key=lambda row: row["seconds"])


def speedups(rows: Rows) -> dict[str, float]:
    """Against the fastest peer."""
    return {
        work: peers(names)[0]["seconds"] / names["cige_fast"]["seconds"]
        for work, names in rows.items()
        if "cige_fast" in names and not work.startswith("hard")
    }


def comparisons(rows: Rows) -> str:
    def describe(row: dict[str, Any], ours: float) -> str:
        wrong = f", {row['wrong']:.3%} wrong" if row.get("wrong") else ""
        return f"{row['name']}: {figure(row['seconds'] / ours)}×{wrong}"

    def lines() -> Iterator[list[str]]:
        for work in speedups(rows):
            ours = rows[work]["cige_fast"]
            first, *rest = (describe(row, ours["seconds"]) for row in peers(rows[work]))
            yield [work, ms(ours), f"**{first}**", "; ".join(rest)]

    return table(["work", "ms", "speed-up over the fastest peer", "over the others"], lines())


def modes(rows: Rows) -> str:
    lines = (
        [
            work,
            name.removeprefix("cige_fast, "),
            ms(row),
            figure(row["seconds"] / names["cige_fast"]["seconds"]),
        ]
        for work, names in rows.items()
        for name, row in names.items()
        if name.startswith("cige_fast, ")
    )
    return table(["work", "mode", "ms", "time relative to the default"], lines)


def versions(results: dict[str, Any]) -> str:
    return ", ".join(f"{name} {version}" for name, version in results["versions"].items())


def cpu_sections(results: dict[str, Any], rows: Rows) -> dict[str, str]:
    hard = (
        [
            work.removeprefix("hard lookup, "),
            figure(names["cige_fast"]["seconds"] / peer["seconds"]),
            f"{peer['wrong']:.0%}",
        ]
        for work, names in rows.items()
        if work.startswith("hard")
        for peer in peers(names)
    )
    growth = (
        [name, figure(1e9 * row["seconds"] / row["blocks"])] for name, row in rows["growth"].items()
    )
    command = (
        [
            work,
            ms(names["cige score"]),
            ms(names["Reward"]),
            figure(names["cige score"]["seconds"] / names["Reward"]["seconds"]),
        ]
        for work, names in rows.items()
        if "cige score" in names
    )
    preparation = " and ".join(
        f"{ms(row)} ms for {name}" for name, row in rows["Codebook()"].items()
    )
    memory = rows["memory"]["2,048 pairs"]["bytes"] / 1e6
    return {
        "cpu": f"{results['cpu']} ({results['simd']}), {results['threads']} threads; "
        f"{versions(results)}.\n\n"
        f"{comparisons(rows)}\n\n{modes(rows)}\n\n`Codebook()` takes {preparation}. "
        f"A batch of 2,048 pairs needs {memory:.0f} MB beyond its input.",
        "hard": table(["input", "time relative to chunked BLAS", "wrong codes from BLAS"], hard),
        "index": index_section(rows),
        "growth": table(["token grids", "ns a block"], growth),
        "command": table(["work", "`cige score`, ms", "`Reward` in memory, ms", "ratio"], command),
    }


def index_section(rows: Rows) -> str:
    ours, peer = rows["index build"]["Index.build"], rows["index build"]["Counter"]
    ratio = peer["seconds"] / peer["grids"] / (ours["seconds"] / ours["grids"])
    lines = (
        [
            work.removeprefix("against an index, "),
            *map(ms, both),
            figure(both[1]["seconds"] / both[0]["seconds"]),
        ]
        for work, names in rows.items()
        if work.startswith("against")
        for both in [(names["bundled"], names["large"])]
    )
    return (
        f"`Index.build` counted and saved {ours['grids']:,} grids of 32×32, keeping "
        f"{ours['keys']:,} keys, in {ours['seconds']:.0f} s and {ours['bytes'] / 1e9:.1f} GB. That "
        f"is {figure(ratio)}× the rate of a `Counter` over the first {peer['grids']:,} grids.\n\n"
        + table(["scoring", "bundled index, ms", "that index, ms", "ratio"], lines)
    )


def gpu_sections(results: dict[str, Any], rows: Rows) -> dict[str, str]:
    kernels = (
        [row["work"], " + ".join(f"{time} `{name}`" for name, time in row["microseconds"].items())]
        for row in results["tiles"]
        if not row["change"]
    )
    ceilings = results["ceilings"]
    return {
        "gpu": f"{results['gpu']}; {versions(results)}.\n\n"
        f"{comparisons(rows)}\n\n{modes(rows)}\n\n"
        f"`Reward()` and its first call took {results['first_call_seconds']:.1f} s "
        "with an empty kernel cache.",
        "kernels": table(["256 images or pairs", "device time, µs"], kernels)
        + f"\n\nThere, an fp16 product ran at {ceilings['fp16_flops'] / 1e12:.0f} TFLOP/s, "
        f"and a copy at {ceilings['bytes_per_second'] / 1e12:.1f} TB/s.",
    }


def plot(panels: dict[str, dict[str, float]]) -> None:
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
    (cpu, cpu_rows), (gpu, gpu_rows) = read("cpu.json"), read("gpu.json")
    text = PAGE.read_text()
    for name, body in (cpu_sections(cpu, cpu_rows) | gpu_sections(gpu, gpu_rows)).items():
        before, _, after = re.split(rf"(?s)(<!-- {name} -->.*?<!-- end -->)", text)
        text = f"{before}<!-- {name} -->\n{body}\n<!-- end -->{after}"
    PAGE.write_text(text)
    plot({f"CPU, {cpu['threads']} threads": speedups(cpu_rows), gpu["gpu"]: speedups(gpu_rows)})


if __name__ == "__main__":
    main()

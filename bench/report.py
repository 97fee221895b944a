"""Rewrites the tables and the plot of docs/performance.md from bench/results."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from cige_fast.report.tables import markdown

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
ENCODER_MACS = 1024 * 64 * (768 + 576 + 128 + 128)
Rows = dict[str, dict[str, dict[str, Any]]]  # work -> name -> figures


def read(name: str) -> tuple[dict[str, Any], Rows]:
    results, rows = json.loads((ROOT / "bench" / "results" / name).read_text()), Rows()
    for row in results["rows"]:
        rows.setdefault(row["work"], {})[row["name"]] = row
    return results, rows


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

    return markdown(["work", "ms", "speed-up over the fastest peer", "over the others"], lines())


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
    return markdown(["work", "mode", "ms", "time relative to the default"], lines)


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
        "hard": markdown(["input", "time relative to chunked BLAS", "wrong codes from BLAS"], hard),
        "index": index_section(rows),
        "cpu floors": cpu_floors(rows),
        "growth": markdown(["token grids", "ns a block"], growth),
        "command": markdown(
            ["work", "`cige score`, ms", "`Reward` in memory, ms", "ratio"], command
        ),
    }


def floors(cases: Iterable[tuple[str, str, float, float]]) -> str:
    lines = (
        [op, work, figure(1e3 * floor), figure(seconds / floor)]
        for op, work, floor, seconds in cases
    )
    return markdown(["op", "the least that it must do", "floor, ms", "time over the floor"], lines)


def cpu_floors(rows: Rows) -> str:
    dense = "lookup, Gaussian 16384×256, 256 images"
    rate = 256 * 1024 * 16384 * 256 / peers(rows[dense])[0]["seconds"]
    cases = [  # in float32 multiply-adds, of which a vector operation is 16
        ("encoder, 32 images", "its multiply-adds", 32 * ENCODER_MACS),
        (dense, "the whole product, in bytes", 256 * 1024 * 16384 * 256 / 4),
        ("lookup, Gaussian 8192×64, 16 images", "the same", 16 * 1024 * 8192 * 64 / 4),
        (
            "lookup, trained 8192×64, 16 images",
            "project on 16 axes and measure one code, in float64",
            16 * 1024 * 17 * 64 * 2,
        ),
        (
            "token scoring, n = 2, 256 pairs",
            "read 16 vectors of bitmap a block",
            256 * 1922 * 16 * 16,
        ),
    ]
    return (
        f"The fastest peer reached {rate / 1e9:.0f} billion float32 multiply-adds a second on the "
        "largest product. At that rate:\n\n"
        + floors(
            (op, work, macs / rate, rows[op]["cige_fast"]["seconds"]) for op, work, macs in cases
        )
    )


def gpu_floors(results: dict[str, Any]) -> str:
    flops, bandwidth = (results["ceilings"][name] for name in ("fp16_flops", "bytes_per_second"))
    shipped = {
        row["work"]: sum(row["microseconds"].values()) / 1e6
        for row in results["tiles"]
        if not row["change"]
    }
    latents = 256 * 1024
    cases = [
        ("lookup trained", "the whole product", 2 * latents * 8192 * 64 / flops),
        ("lookup 16384×256", "the same", 2 * latents * 16384 * 256 / flops),
        ("patches", "read and write the pixels", 2 * latents * 768 / bandwidth),
        ("conv 0", "three fp16 products", 6 * latents * 768 * 64 / flops),
        ("conv 1", "the same", 6 * latents * 576 * 64 / flops),
        ("conv 2", "read and write the features", latents * 768 / bandwidth),
        ("conv 3", "the same", latents * 768 / bandwidth),
        ("score", "read the tokens", 2 * latents * 8 / bandwidth),
    ]
    return (
        f"In the same run an fp16 product reached {flops / 1e12:.0f} TFLOP/s, and a copy "
        f"{bandwidth / 1e12:.1f} TB/s. At those rates, for 256 images or pairs in device time:\n\n"
        + floors((op, work, floor, shipped[op]) for op, work, floor in cases)
    )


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
        + markdown(["scoring", "bundled index, ms", "that index, ms", "ratio"], lines)
    )


def gpu_sections(results: dict[str, Any], rows: Rows) -> dict[str, str]:
    return {
        "gpu": f"{results['gpu']}; {versions(results)}.\n\n"
        f"{comparisons(rows)}\n\n{modes(rows)}\n\n"
        f"`Reward()` and its first call took {results['first_call_seconds']:.1f} s "
        "with an empty kernel cache.",
        "gpu floors": gpu_floors(results),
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

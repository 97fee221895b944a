"""Rewrites the tables of docs/results/speed.md that come from bench/speed.py."""

import json
from typing import Any, NamedTuple

from bench.report import PAGE, ROOT, figure, rewrite_sections
from cige_fast.report.tables import Markup, markdown

SECTIONS = {
    "speed": "speed.json",
    "speed with avx512": "speed-avx512.json",
    "speed on a gpu": "speed-gpu.json",
}


class Row(NamedTuple):
    """One comparison, with the seconds that each side takes for a pair."""

    table: str
    work: str
    against: str
    ours: float
    theirs: float

    def cells(self) -> list[str]:
        """The row as the tables show it."""
        ratio = self.theirs / self.ours if self.table == "peers" else self.ours / self.theirs
        times = figure(1e3 * self.ours), figure(1e3 * self.theirs)
        return [Markup(self.work), times[0], self.against, times[1], f"{figure(ratio)}×"]


def section(results: dict[str, Any]) -> str:
    """The two tables of one run, with its hardware and versions."""
    rows = [Row(**row) for row in results["rows"]]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [f"{results['hardware']}; {versions}."]
    for table, ratio in ("peers", "speed-up"), ("sizes", "our time over that"):
        header = ["work", "ms a pair", "against", "its ms a pair", ratio]
        parts.append(markdown(header, [row.cells() for row in rows if row.table == table]))
    startup = results["startup"]
    parts.append(
        f"`cige --help` takes {startup['cige --help']:.2f} s, "
        f"and a usage error {startup['a usage error']:.2f} s."
    )
    return "\n\n".join(parts)


def main() -> None:
    """Rewrites the section of each run that is stored."""
    files = {name: ROOT / "bench" / "results" / file for name, file in SECTIONS.items()}
    stored = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    rewrite_sections(PAGE, {name: section(results) for name, results in stored.items()})


if __name__ == "__main__":
    main()

"""How commands print results and remarks."""

import json
import math
import sys
from collections.abc import Mapping, Sequence

from cige_fast.base import ranks
from cige_fast.base.choices import TableFormat
from cige_fast.report.statistics import LEVEL, Interval
from cige_fast.report.tables import Row, printable, table

INTERVAL = f"{LEVEL:.0%} interval"


def remark(text: str | None) -> None:
    """Tells the user something on standard error, once however many processes there are."""
    if text and ranks.rank() == 0:
        print(f"cige: {printable(text)}", file=sys.stderr)


def counted(count: int, noun: str) -> str:
    """Such as "1 pair" or "2 pairs"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def interval_text(interval: Interval | None, style: str = ".4f") -> str | None:
    """Such as "0.1000 to 0.2000", with both ends in the given format."""
    return interval and f"{interval[0]:{style}} to {interval[1]:{style}}"


def as_json(result: Mapping[str, object]) -> str:
    """One line of strict JSON, which has no infinity: a figure that is not finite is null."""
    return json.dumps(_finite(result))


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _finite(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(
    header: Sequence[str], rows: Sequence[Row], form: TableFormat, footer: Sequence[str]
) -> None:
    """The footer's lines follow a table of text. Any other form has standard output to itself."""
    print(table(header, rows, form))
    for line in footer:
        print(printable(line), file=sys.stdout if form == "text" else sys.stderr)

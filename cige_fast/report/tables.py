"""Tables of results as text, Markdown, CSV or LaTeX. Whatever a cell holds stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from cige_fast.base.choices import TableFormat

Row = Sequence[object]

_NUMERIC = re.compile(r"[\[(<+-]?(\d|inf\b|nan\b)")
_MARKDOWN = re.compile(r"[\\|`*\[<&~$]|(?<![^\W_])_|_(?![^\W_])")  # _ inside a word is plain
_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        # At the start of a row, these would be read as options of the line break before it.
        **{sign: f"{{{sign}}}" for sign in "[*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Strong(str):
    """A cell that is bold in Markdown and LaTeX."""


class Markup(str):
    """A cell of our own Markdown, which is not escaped there."""


def table(header: Sequence[str], rows: Iterable[Row], form: TableFormat = "text") -> str:
    """A table with no newline at its end.

    None is an empty cell. A float gets four significant digits, or in CSV all of them.
    """
    writers = {"text": _text, "markdown": markdown, "csv": _csv, "latex": _latex}
    return writers[form](header, rows)


def markdown(header: Sequence[str], rows: Iterable[Row]) -> str:
    """`table` in Markdown."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_markdown_cell, line))} |" for line in lines)


def printable(text: str) -> str:
    """The text on one line, with control characters and undecodable bytes as escapes."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda sign: ascii(sign[0])[1:-1], text)


def _cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value))


def _numeric_columns(rows: Sequence[Row], count: int) -> list[bool]:
    """Which columns are set to the right. The first names the rows, and never is."""
    return [
        column > 0 and all(_NUMERIC.match(_cell(row[column]) or "0") for row in rows)
        for column in range(count)
    ]


def _text(header: Sequence[str], rows: Iterable[Row]) -> str:
    body = list(rows)
    numeric = _numeric_columns(body, len(header))
    lines = [[_cell(value) for value in row] for row in (header, *body)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def aligned(line: list[str]) -> str:
        cells = (
            cell.rjust(width) if right else cell.ljust(width)
            for cell, width, right in zip(line, widths, numeric, strict=True)
        )
        return "  ".join(cells).rstrip()

    return "\n".join(map(aligned, lines))


def _markdown_cell(value: object) -> str:
    if isinstance(value, Markup):
        return value
    text = _MARKDOWN.sub(r"\\\g<0>", _cell(value))
    return f"**{text}**" if isinstance(value, Strong) else text


def _csv_cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"  # or a spreadsheet would run it
    return value


def _csv(header: Sequence[str], rows: Iterable[Row]) -> str:
    lines = []
    for row in (header, *rows):
        line = io.StringIO()
        # The writer's own line ending stays, as it quotes only the characters of that ending.
        csv.writer(line).writerow(map(_csv_cell, row))
        lines.append(line.getvalue().removesuffix("\r\n"))
    return "\n".join(lines)


def _latex(header: Sequence[str], rows: Iterable[Row]) -> str:
    body = list(rows)
    numeric = _numeric_columns(body, len(header))

    def cell(value: object, is_number: bool) -> str:
        text = _cell(value).translate(_LATEX)
        if is_number:
            text = text.replace("-", "$-$")
        return f"\\textbf{{{text}}}" if isinstance(value, Strong) else text

    def line(row: Row, numbers: Sequence[bool]) -> str:
        return " & ".join(map(cell, row, numbers)) + r" \\"

    columns = "".join("r" if right else "l" for right in numeric)
    return "\n".join(
        [
            f"\\begin{{tabular}}{{{columns}}}",
            r"\hline",
            line(header, [False] * len(header)),
            r"\hline",
            *(line(row, numeric) for row in body),
            r"\hline",
            r"\end{tabular}",
        ]
    )

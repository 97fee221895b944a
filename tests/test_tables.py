import csv
import io

from hypothesis import given
from hypothesis import strategies as st

from cige_fast.report.tables import Markup, Strong, table

HEADER = ["model", "p-value"]


def test_text_is_aligned_and_holds_no_control_characters():
    rows = [["a\x1b[2J", 0.123456], ["b", None], ["c\udcff", -12]]
    assert table(HEADER, rows).splitlines() == [
        "model     p-value",
        r"a\x1b[2J   0.1235",
        "b",
        r"c\udcff       -12",
    ]


def test_markdown_is_escaped():
    rows = [["<b>|*_x4_a\n[l](u)", Strong("1")], [Markup("`code`"), 2]]
    assert table(HEADER, rows, "markdown").splitlines()[2:] == [
        r"| \<b>\|\*\_x4_a\\n\[l](u) | **1** |",
        "| `code` | 2 |",
    ]


def test_latex_is_escaped():
    lines = table(HEADER, [[r"[a_1] 5% & \input{x}", Strong("-1")]], "latex").splitlines()
    assert lines[0] == r"\begin{tabular}{lr}" and lines[2] == r"model & p-value \\"
    assert lines[4] == r"{[}a\_1] 5\% \& \textbackslash{}input\{x\} & \textbf{$-$1} \\"


@given(st.text('a,"\r\n =-é'), st.floats(allow_nan=False))
def test_csv_reads_back_and_holds_no_formula(name, value):
    _, [text, number] = csv.reader(io.StringIO(table(HEADER, [[name, value]], "csv"), ""))
    assert text.removeprefix("'") == name and not text.startswith(("=", "-", "\r"))
    assert float(number) == value

"""Exports tables as CSV, Markdown and LaTeX, and escapes user input in each format."""

import csv
from collections.abc import Iterator, Sequence
from io import StringIO
from math import isfinite, nan

from attack_client.report.blocks import Cell, Quantity, Table
from attack_client.report.formatting import replace_unprintable
from attack_client.report.markdown import render_markdown_table
from zoogate.csv_export import escape_formula

_CSV_SIGNIFICANT_DIGITS = 10
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "]": "{]}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "*": "{*}", "–": "--", "−": "$-$"}
    | {"∞": r"$\infty$", "≤": r"$\le$", "ε": r"$\varepsilon$", "κ": r"$\kappa$", "×": r"$\times$", "√": r"$\surd$"}
)


def render_table(table: Table) -> dict[str, bytes]:
    """Return the table's file contents by suffix: "csv", "md" and "tex"."""
    markdown = f"{render_markdown_table(table)}\n"
    return {"csv": render_csv(table), "md": markdown.encode(), "tex": _render_latex(table).encode()}


def render_csv(table: Table) -> bytes:
    """Return the table as UTF-8 CSV with a byte order mark, and without its caption.

    Percentages become fractions. Interval limits, and the text of cells without a number, get columns of their own.
    """
    csv_columns: list[list[object]] = []
    for index, name in enumerate(table.columns):
        cells = [row[index] for row in table.rows]
        if table.numeric_flags[index]:
            csv_columns += _split_numeric_column(name, cells)
        else:
            csv_columns.append([_escape_csv(str(cell)) for cell in (name, *cells)])
    buffer = StringIO()
    csv.writer(buffer).writerows(zip(*csv_columns, strict=True))
    return buffer.getvalue().encode("utf-8-sig")  # Excel reads UTF-8 only after a byte order mark.


def _split_numeric_column(name: str, cells: Sequence[Cell]) -> Iterator[list[object]]:
    """Yield the CSV columns for `cells`, each starting with its header.

    `name` has the values. "NAME lower" and "NAME upper" follow if any cell has an interval, and "NAME note" if a cell
    has text but no finite value.
    """
    quantities = [cell if isinstance(cell, Quantity) else Quantity(cell, nan) for cell in cells]
    yield [_escape_csv(name), *(_format_csv_number(quantity.value) for quantity in quantities)]
    if any(quantity.interval for quantity in quantities):
        intervals = [quantity.interval or (nan, nan) for quantity in quantities]
        yield [_escape_csv(f"{name} lower"), *(_format_csv_number(low) for low, _ in intervals)]
        yield [_escape_csv(f"{name} upper"), *(_format_csv_number(high) for _, high in intervals)]
    notes = ["" if isfinite(quantity.value) else str(quantity) for quantity in quantities]
    if any(notes):
        yield [_escape_csv(text) for text in (f"{name} note", *notes)]


def _format_csv_number(value: float) -> str:
    """Return `value` for CSV, or an empty string for NaN and infinity, which spreadsheets would read as text."""
    if isinstance(value, int):
        return str(value)
    return f"{value:.{_CSV_SIGNIFICANT_DIGITS}g}" if isfinite(value) else ""


def _escape_csv(text: str) -> object:
    """Return `text` as a CSV cell that is printable, and that a spreadsheet does not run as a formula."""
    return escape_formula(replace_unprintable(text))


def _escape_latex(text: str) -> str:
    return replace_unprintable(text).translate(_LATEX_ESCAPES)


def _render_latex(table: Table) -> str:
    """Return `table` as a LaTeX `table` environment, with its caption."""
    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in (table.columns, *table.format_rows()))
    alignments = "".join("r" if is_numeric else "l" for is_numeric in table.numeric_flags)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escape_latex(table.caption)}}}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\hline",
        header,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"

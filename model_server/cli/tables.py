"""Prints the rows of a report as text, JSON or CSV, once or whenever they change."""

import csv
import json
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from zoogate.cli import print_stderr, print_table
from zoogate.csv_export import escape_formula
from zoogate.errors import InvalidInput, Unavailable

JsonOption = Annotated[bool, Option("--json", help="Print the rows as a JSON list.")]
CsvOption = Annotated[bool, Option("--csv", help="Print the rows as CSV.")]

type Row = dict[str, Any]  # By column name.

_CLEAR_SCREEN = "\x1b[H\x1b[J"


def check_output_options(as_json: bool, as_csv: bool, html: Path | None = None) -> None:
    """Raise InvalidInput for --json with --csv, or for an --html path that does not end in .html or .htm."""
    if as_json and as_csv:
        raise InvalidInput("--json and --csv are mutually exclusive.", code="conflicting_options", parameter="--csv")
    if html and html.suffix.lower() not in (".html", ".htm"):
        raise InvalidInput(
            f"--html must end with .html or .htm; got {html}.",
            code="invalid_file_extension",
            parameter="--html",
            value=html,
        )


def print_rows(header: Sequence[str], rows: list[Row], as_json: bool = False, as_csv: bool = False) -> None:
    """Print `rows` to stdout: as JSON, as CSV with spreadsheet formulas escaped, or by default as a table.

    The values of each row must be in the order of `header`.
    """
    if as_json:
        print(json.dumps(rows, indent=1))
    elif as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(map(escape_formula, row.values()) for row in rows)
    else:
        print_table(header, (list(row.values()) for row in rows))


def watch_rows(
    header: Sequence[str], read_rows: Callable[[], list[Row]], interval_seconds: float, as_json: bool, as_csv: bool
) -> None:
    """Call `read_rows` every `interval_seconds` until Ctrl-C, and print the rows at first and whenever they change.

    Unavailable is raised from the first read. From a later one, it is printed as a warning.
    """
    with suppress(KeyboardInterrupt):
        rows = read_rows()
        _print_update(header, rows, as_json, as_csv)
        while True:
            time.sleep(interval_seconds)
            try:
                new_rows = read_rows()
            except Unavailable as error:
                print_stderr(f"warning: {error}")
                continue
            if new_rows != rows:
                rows = new_rows
                _print_update(header, rows, as_json, as_csv)


def _print_update(header: Sequence[str], rows: list[Row], as_json: bool, as_csv: bool) -> None:
    """Print one line of JSON, or a table and an empty line. On a terminal, the table replaces the previous one."""
    if as_json:
        print(json.dumps(rows), flush=True)
        return
    if sys.stdout.isatty():
        print(_CLEAR_SCREEN, end="")
    print_rows(header, rows, as_csv=as_csv)
    print(flush=True)

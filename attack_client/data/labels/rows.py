"""Splits the text of a labels file into rows of cells."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from attack_client.data.labels.columns import FILE_COLUMN, LABEL_COLUMN, TARGET
from zoogate.errors import InvalidInput

LABELS_FILE_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_FILE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Row:
    line: int  # The line number at which the row starts.
    cells: list[str]

    def get_cell(self, column: int) -> str:
        """Return the cell in `column`, or "" if the row is shorter."""
        return self.cells[column] if column < len(self.cells) else ""

    def get_column_names(self) -> dict[int, str]:
        """Return each cell by column index, case-folded and with only its letters and digits, to match a `Role`."""
        return {column: re.sub(r"[\W_]", "", cell.casefold()) for column, cell in enumerate(self.cells)}

    def count_roles(self) -> int:
        """Return how many of the roles file, label and target this row names if it is a header."""
        names = self.get_column_names().values()
        return sum(any(map(role.matches_name, names)) for role in (FILE_COLUMN, LABEL_COLUMN, TARGET))

    def count_non_empty_cells(self) -> int:
        return sum(map(bool, self.cells))


def read_text(path: Path) -> str:
    """Return the text of a labels file. Raise InvalidInput if it is not UTF-8, or exceeds `MAX_FILE_BYTES`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InvalidInput(
            f"{path} exceeds the limit of {MAX_FILE_BYTES >> 20} MiB for a labels file.",
            code="labels_file_too_large",
            hint="Keep only the rows to evaluate.",
        )
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"{path} is not UTF-8 text (at byte {error.start}).",
            code="invalid_encoding",
            hint="Save it as 'CSV UTF-8'.",
        ) from error


def split_rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """Yield the non-empty rows of `text`, which was read from `path`. Raise InvalidInput at a CSV syntax error."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    raw_cells: list[str] = []
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                yield Row(line, cells)
            line = reader.line_num + 1
        # The csv module's strict mode detects this too, but also rejects a space after a closing quote.
        if raw_cells and "\n" in raw_cells[-1] and text.count('"') % 2:
            line -= raw_cells[-1].count("\n")
            raise csv.Error("a quoted cell is not closed")
    except csv.Error as error:
        raise InvalidInput(
            f"{path}, line {line}: {error}.", code="invalid_csv", hint="Check the quotation marks on that line."
        ) from error

"""Detects the delimiter, the header and the column roles of a labels file."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from attack_client.data.classes import parse_integer
from attack_client.data.image_formats import is_image_name
from attack_client.data.labels.columns import FILE_COLUMN, LABEL_COLUMN, TARGET, reject_ambiguous_target
from attack_client.data.labels.path_resolver import ImagePathResolver
from attack_client.data.labels.rows import Row, read_text, split_rows
from zoogate.errors import InvalidInput

_SNIFFED_ROW_COUNT = 30
_DELIMITERS = ",;\t| "
_HEADER_HINT = "Start the file with the header 'file,label', followed by one row per image."


@dataclass(frozen=True)
class Table:
    """The data rows of a labels file, and the column index of each role."""

    rows: list[Row]
    file_column: int
    label_column: int | None
    target_column: int | None
    notes: tuple[str, ...] = ()
    is_label_column_inferred: bool = False  # The header has no known name for the labels.
    has_class_indices: bool = False  # Another column has the class names, so a numeric label is an index.


def parse_table(path: Path, resolver: ImagePathResolver) -> Table:
    """Return the data rows of the labels file at `path`, with the indices of its file, label and target columns.

    `resolver` identifies the cells that name images. Raise InvalidInput if none does, or the columns are ambiguous.
    """
    text = read_text(path)
    delimiter = max(_DELIMITERS, key=lambda delimiter: _score_delimiter(text, delimiter, resolver, path))
    rows = list(split_rows(text, delimiter, path))
    first_image_index = _find_first_image_row(rows, resolver)
    if first_image_index is None:
        raise InvalidInput(
            f"{path} names no image under {resolver.directory} in its first {_SNIFFED_ROW_COUNT} rows.",
            code="images_not_found",
            hint=_HEADER_HINT,
        )
    header, start = _find_header(rows, first_image_index)
    if header is None:
        return _assign_columns_by_position(rows[start:], resolver, path)
    data_rows = [row for row in rows[start:] if row.cells != header.cells]  # Concatenated files repeat the header.
    return _assign_columns_by_name(header, data_rows, resolver, path)


def _score_delimiter(text: str, delimiter: str, resolver: ImagePathResolver, path: Path) -> tuple[int, int, int]:
    """Return three counts over the first rows of `text` split at `delimiter`; the largest tuple is the best.

    They are the rows with a cell that matches an image, the most roles (file, label, target) that one row names, and
    the rows with an image that have several cells.
    """
    rows = []
    with suppress(InvalidInput):  # A wrong delimiter can cause a syntax error.
        for row in islice(split_rows(text, delimiter, path), _SNIFFED_ROW_COUNT):
            rows.append(row)
    image_rows = [row for row in rows if any(map(resolver.find_matches, row.cells))]
    role_count = max((row.count_roles() for row in rows), default=0)
    return len(image_rows), role_count, sum(len(row.cells) > 1 for row in image_rows)


def _find_first_image_row(rows: list[Row], resolver: ImagePathResolver) -> int | None:
    """Return the index of the first of the leading rows that names an image and is no header; None if none does."""
    for index, row in enumerate(rows[:_SNIFFED_ROW_COUNT]):
        if row.count_roles() < 2 and any(is_image_name(cell) or resolver.find_matches(cell) for cell in row.cells):
            return index
    return None


def _find_header(rows: list[Row], first_image_index: int) -> tuple[Row | None, int]:
    """Return the header, or None without one, and the index of the first data row.

    That index can precede `first_image_index`: a row whose image is missing must be reported, not skipped as a title.
    """
    has_several_columns = rows[first_image_index].count_non_empty_cells() > 1
    min_header_width = 2 if has_several_columns else 1
    header_indices = [
        index
        for index, row in enumerate(rows[:first_image_index])
        if row.count_roles() and row.count_non_empty_cells() >= min_header_width
    ]
    if header_indices:
        header_index = max(reversed(header_indices), key=lambda index: rows[index].count_roles())
        return rows[header_index], header_index + 1
    start = first_image_index
    while start > 0 and _resembles_data_row(rows[start - 1], rows[start]):
        start -= 1
    if start > 0 and has_several_columns:
        previous_row = rows[start - 1]
        if all(previous_row.get_cell(column) for column in _list_used_columns(rows[start:])):
            return previous_row, start
    return None, start


def _resembles_data_row(row: Row, data_row: Row) -> bool:
    """Return whether `row` may be data like `data_row`, as opposed to a title or a header.

    It must have integers wherever `data_row` does. If that has none, the two must fill the same columns, and `data_row`
    must have no name with an image suffix.
    """
    integer_columns = [column for column, cell in enumerate(data_row.cells) if parse_integer(cell) is not None]
    if integer_columns:
        return all(parse_integer(row.get_cell(column)) is not None for column in integer_columns)
    has_same_columns = _list_used_columns([row]) == _list_used_columns([data_row])
    return has_same_columns and not any(map(is_image_name, data_row.cells))


def _list_used_columns(rows: list[Row]) -> list[int]:
    """Return the indices of the columns that have a non-empty cell in `rows`."""
    return sorted({column for row in rows for column, cell in enumerate(row.cells) if cell})


def _detect_file_column(
    rows: list[Row], resolver: ImagePathResolver, path: Path, excluded_columns: tuple[int | None, ...] = ()
) -> int:
    """Return the index of the column, outside `excluded_columns`, with the most distinct cells that match an image.

    Only the first rows count. Raise InvalidInput if there is no candidate column, or if two tie.
    """
    first_rows = rows[:_SNIFFED_ROW_COUNT]
    scores = {}
    for column in _list_used_columns(first_rows):
        if column not in excluded_columns:
            cells = {row.get_cell(column) for row in first_rows}
            match_count = sum(bool(resolver.find_matches(cell)) for cell in cells)
            scores[column] = (match_count, sum(map(is_image_name, cells)))
    if not scores:
        raise InvalidInput(f"{path} has no column of file names.", code="file_column_not_found", hint=_HEADER_HINT)
    best_columns = [column for column, score in scores.items() if score == max(scores.values())]
    if len(best_columns) > 1:
        raise InvalidInput(
            f"{path}: columns {best_columns[0] + 1} and {best_columns[1] + 1} may each contain the file names.",
            code="ambiguous_columns",
            hint=_HEADER_HINT,
        )
    return best_columns[0]


def _assign_columns_by_name(header: Row, rows: list[Row], resolver: ImagePathResolver, path: Path) -> Table:
    """Return the table of `rows`, with the roles that `header` names.

    A file column without a known name is found by its contents, and a sole other column is read as the labels. Raise
    InvalidInput if the roles are ambiguous.
    """
    location = f"{path}, line {header.line}"
    names = header.get_column_names()
    file_column, label_column, target_column = (
        role.select_key(names, f"{location}: the columns") for role in (FILE_COLUMN, LABEL_COLUMN, TARGET)
    )
    for row in rows:
        if any(row.cells[len(header.cells) :]):
            raise InvalidInput(
                f"{path}, line {row.line}: the row has more cells than the header on line {header.line}.",
                code="invalid_csv",
                hint="Name every column, and put quotation marks around a cell that contains the delimiter.",
            )
    if file_column is None:
        file_column = _detect_file_column(rows, resolver, path, excluded_columns=(label_column, target_column))
    if label_column is not None:
        has_class_indices = "classname" in names.values() and names[label_column] != "classname"
        return Table(rows, file_column, label_column, target_column, has_class_indices=has_class_indices)

    other_columns = [column for column in _list_used_columns(rows) if column not in (file_column, target_column)]
    named_columns = [column for column in other_columns if names[column]]
    if len(named_columns) == 1:
        note = f"column {header.cells[named_columns[0]]!r} is read as the labels"
        return Table(rows, file_column, named_columns[0], target_column, (note,), is_label_column_inferred=True)
    if other_columns:
        raise InvalidInput(
            f"{location}: none of the columns {header.cells} is named as the labels.",
            code="label_column_not_found",
            hint="Name the column of true classes 'label'.",
        )
    if target_column is not None:
        reject_ambiguous_target(names[target_column], f"{location}: the column {header.cells[target_column]!r}")
    return Table(rows, file_column, None, target_column)


def _assign_columns_by_position(rows: list[Row], resolver: ImagePathResolver, path: Path) -> Table:
    """Return the table of `rows` without a header: beside the file column come the label and then the target.

    Raise InvalidInput for any other arrangement.
    """
    file_column = _detect_file_column(rows, resolver, path)
    other_columns = [column for column in _list_used_columns(rows) if column != file_column]
    if not other_columns:
        return Table(rows, file_column, None, None)
    if len(other_columns) == 1:
        return Table(rows, file_column, other_columns[0], None)
    if len(other_columns) == 2 and file_column < other_columns[0]:
        note = "the labels file has no header, so its columns are read as file, label, target"
        return Table(rows, file_column, other_columns[0], other_columns[1], (note,))
    raise InvalidInput(
        f"{path} has {len(other_columns) + 1} columns and no header that identifies the labels.",
        code="ambiguous_columns",
        hint=_HEADER_HINT,
    )

"""Reads the images that a labels file lists, in row order."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from attack_client.data.classes import ClassMapper
from attack_client.data.dataset import NO_TARGET, Dataset
from attack_client.data.image_files import create_file_dataset
from attack_client.data.labels.columns import MISSING_TARGET_VALUES
from attack_client.data.labels.parser import Table, parse_table
from attack_client.data.labels.path_resolver import ImagePathResolver
from attack_client.data.labels.rows import Row
from zoogate.arrays import Ints
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard


@dataclass(frozen=True, eq=False)
class LabelsFile:
    """The validated content of a labels file. `files` are relative to the directory of `path`."""

    path: Path
    files: list[str]
    labels: Ints | None
    targets: Ints | None
    class_mapper: ClassMapper
    is_label_column_inferred: bool  # The header has no known name for the labels.
    notes: list[str]

    def create_dataset(self, card: ModelCard) -> Dataset:
        """Return the listed images with their labels and targets, converted lazily for the model of `card`."""
        dataset = create_file_dataset(self.path.parent, self.files, card, self.class_mapper, self.labels, self.targets)
        return dataset.copy_with_notes(*self.notes)


def read_labels_file(path: Path, card: ModelCard) -> Dataset:
    """Return the images that the labels file at `path` lists, in row order, with their labels and targets."""
    return parse_labels_file(path, card, ImagePathResolver(path.parent)).create_dataset(card)


def parse_labels_file(path: Path, card: ModelCard, resolver: ImagePathResolver) -> LabelsFile:
    """Parse the file at `path`, resolve its file names, and map its labels to the classes of `card`."""
    table = parse_table(path, resolver)
    class_mapper = ClassMapper(card)
    files = resolve_files(table, resolver, path)
    labels = targets = None
    if table.label_column is not None:
        _check_labels_are_present(table.rows, table.label_column, path)
        labels = _map_column(table, table.label_column, class_mapper, path)
        _check_duplicates_agree(table.rows, files, labels, path)
    if table.target_column is not None:
        targets = _map_column(table, table.target_column, class_mapper, path, MISSING_TARGET_VALUES)
    notes = list(table.notes)
    duplicate_count = len(files) - len(set(files))
    if duplicate_count:
        notes.append(f"an earlier row's image is repeated in {duplicate_count:,} of the rows")
    return LabelsFile(path, files, labels, targets, class_mapper, table.is_label_column_inferred, notes)


def resolve_files(table: Table, resolver: ImagePathResolver, path: Path) -> list[str]:
    """Return the image of each row, relative to the directory of the labels file at `path`."""
    return [resolver.resolve_path(row.get_cell(table.file_column), f"{path}, line {row.line}") for row in table.rows]


def _map_column(
    table: Table, column: int, class_mapper: ClassMapper, path: Path, missing_values: Sequence[str] = ()
) -> Ints:
    """Return the class index in `column` of each row, with NO_TARGET for `missing_values`."""
    locations: dict[str, str] = {}
    for row in table.rows:
        label = row.get_cell(column)
        if label not in locations and label.lower() not in missing_values:
            locations[label] = f"{path}, line {row.line}"
    indices = class_mapper.map_labels(locations, table.has_class_indices)
    return np.array([indices.get(row.get_cell(column), NO_TARGET) for row in table.rows], np.int64)


def _check_labels_are_present(rows: list[Row], column: int, path: Path) -> None:
    """Raise InvalidInput at the first row whose label `column` is empty."""
    for row in rows:
        if not row.get_cell(column):
            raise InvalidInput(
                f"{path}, line {row.line}: the label is empty.",
                code="empty_label",
                hint="Add the label, or remove the row.",
            )


def _check_duplicates_agree(rows: list[Row], files: list[str], labels: Ints, path: Path) -> None:
    """Raise InvalidInput if two rows give one image different labels."""
    first_indices: dict[str, int] = {}
    for index, file in enumerate(files):
        first_index = first_indices.setdefault(file, index)
        if labels[first_index] != labels[index]:
            raise InvalidInput(
                f"{path}, line {rows[index].line}: {file} has label {labels[index]}, "
                f"but has label {labels[first_index]} on line {rows[first_index].line}.",
                code="conflicting_labels",
                value=file,
                hint="Remove the incorrect row.",
            )

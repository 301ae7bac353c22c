"""Reads one Parquet file, or the shards of one split in a directory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from attack_client.data.arrays import attach_labels
from attack_client.data.dataset import Dataset
from attack_client.data.image_files import check_channel_count, inspect_images, open_image, read_opened_image
from attack_client.data.parquet.shards import EncodedImages, Shard
from attack_client.data.parquet.splits import list_splits, order_shards
from attack_client.data.shapes import ImageShape, read_file_shape, select_common_shape
from zoogate.arrays import Floats
from zoogate.errors import InvalidInput
from zoogate.formatting import format_count
from zoogate.model_card import ModelCard

_CHECKED_HEADER_COUNT = 100


def count_embedded_images(directory: Path, files: Sequence[str]) -> int:
    """Return the total row count of those Parquet `files` under `directory` that are valid and have an image column."""
    row_count = 0
    for file in files:
        with suppress(InvalidInput):
            shard = Shard(directory / file)
            row_count += shard.row_count if shard.image_columns else 0
    return row_count


def open_parquet_file(path: Path) -> ParquetSplit:
    """Return the Parquet file `path` as a split with one shard."""
    return ParquetSplit([Shard(path)], [])


def open_parquet_directory(directory: Path, files: Sequence[str]) -> ParquetSplit:
    """Return the test split of `files`, which are relative to `directory`, or else the validation or the train split.

    A test split without labels gives way to a validation split. If no path names a split, all `files` are one.
    """
    splits = list_splits(files)

    def open_shards(split: str) -> list[Shard]:
        """Open the files of `split`, in shard order."""
        return [Shard(directory / file) for file in order_shards(directory, splits[split])]

    split = next(iter(splits))
    shards = open_shards(split)
    notes = []
    if split == "test" and "validation" in splits and _read_labels(shards) is None:
        split, shards = "validation", open_shards("validation")
        notes.append("the test split has no labels")
    if split:
        notes.append(f"the {split} split is read, from {format_count(len(shards), 'Parquet file')}")
    return ParquetSplit(shards, notes)


class ParquetSplit:
    """The shards of one dataset, which have an image column and at least one row."""

    def __init__(self, shards: list[Shard], notes: list[str]) -> None:
        """Join `shards` into one split. Raise InvalidInput if they have no image column or no rows."""
        self._shards = shards
        self._notes = notes
        self._location = str(shards[0].path) + (" with its other shards" if len(shards) > 1 else "")
        self._size = sum(shard.row_count for shard in shards)
        self._checked_rows = range(min(self._size, _CHECKED_HEADER_COUNT))
        self._encoded_images = EncodedImages(shards)
        shards[0].select_image_column()
        if not self._size:
            raise InvalidInput(
                f"{self._location} has no rows.", code="images_not_found", hint="Save at least one image."
            )

    def infer_image_shape(self) -> ImageShape:
        """Return the C×H×W that the first images share. Raise InvalidInput if their sizes differ."""
        return select_common_shape({read_file_shape(self._open_row(row)) for row in self._checked_rows}, self._location)

    def create_dataset(self, card: ModelCard, discover_labels: bool) -> Dataset:
        """Return the images, converted lazily for the model of `card`, with their labels and targets.

        With `discover_labels`, raise InvalidInput if there is no label column but another column could hold the labels.
        """
        check_channel_count(card, self._location)
        first_shard = self._shards[0]
        labels = _read_labels(self._shards)
        label_column, target_column = first_shard.select_label_column(), first_shard.select_target_column()
        if label_column is None and discover_labels:
            _reject_possible_label_columns(first_shard, card)
        targets = None if target_column is None else _read_column(self._shards, target_column)
        notes, dataset_peak = inspect_images((self._open_row(row, card) for row in self._checked_rows), card)
        if label_column is not None and labels is None:
            notes.append(f"every value of {label_column!r} is -1 or null, so the data is read as unlabelled")

        def read_image(row: int) -> Floats:
            """Decode the image in `row` as C×H×W floats in [0,1], converted for the model of `card`."""
            with self._open_row(row, card) as image:
                return read_opened_image(image, card, dataset_peak, self._encoded_images.format_location(row))

        dataset = Dataset(self._size, read_image, notes=(*self._notes, *notes))
        return attach_labels(dataset, card, labels, targets, first_shard.get_class_names(label_column), self._location)

    def _open_row(self, row: int, card: ModelCard | None = None) -> AbstractContextManager[Image.Image]:
        """Return a context that yields the image in `row`. Raise InvalidInput if the row embeds no image."""
        content, location = self._encoded_images.read_content(row), self._encoded_images.format_location(row)
        if not content:
            raise InvalidInput(
                f"{location} has no embedded image.",
                code="image_not_embedded",
                hint="Write the file with the images' bytes, not their paths; or pass the image directory.",
            )
        return open_image(BytesIO(content), location, card)


def _read_labels(shards: list[Shard]) -> NDArray[Any] | None:
    """Return the label column, or None if there is none or all its values are missing.

    Raise InvalidInput if the shards differ in their columns or class names.
    """
    first_shard = shards[0]
    column = first_shard.select_label_column()
    for shard in shards[1:]:
        has_same_classes = shard.get_class_names(column) == first_shard.get_class_names(column)
        if set(shard.schema.names) != set(first_shard.schema.names) or not has_same_classes:
            raise InvalidInput(
                f"{shard.path} and {first_shard.path} have different columns or class names.",
                code="inconsistent_shards",
                hint="Keep the shards of one dataset in the directory, or pass one file.",
            )
    if column is None:
        return None
    labels = _read_column(shards, column)
    return None if labels.dtype.kind in "if" and (labels == -1).all() else labels


def _read_column(shards: list[Shard], column: str) -> NDArray[Any]:
    """Return the values of the label or target `column` in all `shards`, with -1 for null."""
    return np.concatenate([shard.read_labels(column) for shard in shards if shard.row_count] or [np.empty(0)])


def _reject_possible_label_columns(shard: Shard, card: ModelCard) -> None:
    """Raise InvalidInput if a column other than the targets may be the labels. Call it if no label column is known.

    Such a column is a ClassLabel, has "label" in its name, or holds only class indices of the model of `card`.
    """

    def may_be_labels(field: pa.Field) -> bool:
        """Return whether the column is a ClassLabel, has "label" in its name, or holds only valid class indices."""
        if shard.get_class_names(field.name) or "label" in field.name.lower():
            return True
        is_integer = pa.types.is_integer(field.type)
        return is_integer and bool(np.isin(shard.read_labels(field.name), range(card.classes)).all())

    columns = [
        field.name for field in shard.schema if field.name != shard.select_target_column() and may_be_labels(field)
    ]
    if columns:
        raise InvalidInput(
            f"{shard.path} has no column named 'label', but {' or '.join(map(repr, columns))} may contain the labels.",
            code="ambiguous_labels",
            value=columns,
            hint="Rename the label column to 'label'. To use the model's predictions as labels, keep only the images.",
        )

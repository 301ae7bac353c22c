"""One Parquet file of images: its columns, its class names, and random access to its encoded images."""

import json
import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from attack_client.data.classes import normalize_name
from attack_client.data.labels.columns import IMAGE_FIELD, LABEL_FIELD, TARGET
from attack_client.data.spool import Spool
from zoogate.errors import InvalidInput

# `datasets` writes 100 images per row group. A larger group than this is buffered on disk, not decoded for each image.
MAX_CACHED_GROUP_BYTES = 32 * 2**20
_BATCH_ROW_COUNT = 64
_READ_BUFFER_BYTES = 2**20
_LFS_POINTER_PREFIX = b"version https://git-lfs"


class Shard:
    """The metadata of one file. It holds no file descriptor, because a dataset can have thousands of shards."""

    def __init__(self, path: Path) -> None:
        """Read the schema and the row groups' sizes of the Parquet file at `path`.

        Raise InvalidInput if it is corrupt.
        """
        self.path = path
        self._absolute_path = path.absolute()
        with self._open_file() as file:
            self.schema = file.schema_arrow
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            self.group_row_counts = [group.num_rows for group in groups]
            self.group_byte_counts = [group.total_byte_size for group in groups]
        self.row_count = sum(self.group_row_counts)
        self._class_names = _parse_class_names(self.schema, path)
        self.image_columns: list[str] = [field.name for field in self.schema if _is_image_field(field)]

    def select_image_column(self) -> str:
        """Return the only image column, or the one with a usual name for images. Otherwise raise InvalidInput."""
        if len(self.image_columns) == 1:
            return self.image_columns[0]
        column = IMAGE_FIELD.select_key({name: normalize_name(name) for name in self.image_columns}, self._location)
        if column is None:
            raise InvalidInput(
                f"{self.path} has {len(self.image_columns)} image columns; its columns are {self.schema.names}.",
                code="images_not_found",
                hint="Store the encoded images in a column named 'image', as bytes or as a Hugging Face Image.",
            )
        return column

    def select_label_column(self) -> str | None:
        """Return the column that is named as the labels, or else the only ClassLabel column, or else None."""
        column = LABEL_FIELD.select_key({name: normalize_name(name) for name in self.schema.names}, self._location)
        if column is None and len(self._class_names) == 1:
            return next(iter(self._class_names))
        return column

    def select_target_column(self) -> str | None:
        """Return the column with the target classes of a targeted attack, or None."""
        label_column = self.select_label_column()
        names = {name: normalize_name(name) for name in self.schema.names if name != label_column}
        return TARGET.select_key(names, self._location)

    def get_class_names(self, column: str | None) -> list[str]:
        """Return the class names of `column` if it is a Hugging Face ClassLabel, and otherwise an empty list."""
        return self._class_names.get(column or "", [])

    def read_labels(self, column: str) -> NDArray[Any]:
        """Return the values of `column`, with -1 for null, as `datasets` marks a missing label.

        Raise InvalidInput if it has lists of different lengths.
        """
        with self._open_file() as file:
            values = file.read([column], use_threads=False).column(0).to_pylist()
        try:
            return np.array([-1 if value is None else value for value in values])
        except ValueError:
            raise InvalidInput(
                f"{self.path}: the column {column!r} has lists of different lengths.",
                code="invalid_labels",
                hint="Give one label per image.",
            ) from None

    def read_encoded_images(self, group_index: int) -> Iterator[bytes]:
        """Yield the image files of one row group. An image that is null or is not embedded gives empty bytes."""
        column = self.select_image_column()
        with self._open_file() as file:
            for batch in file.iter_batches(_BATCH_ROW_COUNT, [group_index], [column], use_threads=False):
                for value in batch.column(0).to_pylist():
                    yield (value["bytes"] if isinstance(value, dict) else value) or b""

    @property
    def _location(self) -> str:
        """The start of an error message that lists some of this file's columns."""
        return f"{self.path}: the columns"

    @contextmanager
    def _open_file(self) -> Iterator[pq.ParquetFile]:
        """Open the file, and convert pyarrow's errors, including those of the body, to InvalidInput."""
        with self._absolute_path.open("rb") as stream:
            if stream.peek().startswith(_LFS_POINTER_PREFIX):
                raise InvalidInput(
                    f"{self.path} is a Git LFS pointer, not the data.",
                    code="lfs_pointer",
                    hint="Run `git lfs pull` in the repository, or download it with `hf download --repo-type dataset`.",
                )
            try:
                yield pq.ParquetFile(stream, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
            except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
                raise InvalidInput(
                    f"{self.path} is corrupt or is not a Parquet file ({str(error).strip()}).",
                    code="corrupt_parquet",
                    hint="Download it again.",
                ) from error


class EncodedImages:
    """Random access to the image files in `shards`, by row index over all of them. Thread-safe."""

    def __init__(self, shards: list[Shard]) -> None:
        """Index the row groups of `shards`, without reading any image."""
        self._groups = [(shard, index) for shard in shards for index in range(len(shard.group_row_counts))]
        self._starts = list(accumulate((shard.group_row_counts[index] for shard, index in self._groups), initial=0))
        self._spool = Spool(str(shards[0].path))
        self._cached_images: dict[int, bytes] = {}  # Of the small row group that was read last.
        self._lock = threading.Lock()

    def read_content(self, row: int) -> bytes:
        """Return the encoded image file in `row`, or empty bytes if it is null or not embedded."""
        with self._lock:
            if row not in self._cached_images and row not in self._spool:
                self._load_group(bisect_right(self._starts, row) - 1)
            return self._cached_images[row] if row in self._cached_images else self._spool.read_array(row).tobytes()

    def format_location(self, row: int) -> str:
        """Return the file of `row` and its index there, for error messages."""
        position = bisect_right(self._starts, row) - 1
        shard, group_index = self._groups[position]
        return f"{shard.path}, row {row - self._starts[position - group_index]}"

    def _load_group(self, position: int) -> None:
        """Read the row group at index `position` over all shards: into memory if it is small, and otherwise to disk."""
        shard, group_index = self._groups[position]
        images = enumerate(shard.read_encoded_images(group_index), self._starts[position])
        if shard.group_byte_counts[group_index] <= MAX_CACHED_GROUP_BYTES:
            self._cached_images = dict(images)
        else:
            for row, content in images:
                self._spool.write_array(row, np.frombuffer(content, np.uint8))


def _is_image_field(field: pa.Field) -> bool:
    """Return whether `field` is Hugging Face's struct of `bytes` and `path`, or bytes under a name for images."""
    if pa.types.is_struct(field.type):
        return "bytes" in field.type.names and _is_binary(field.type.field("bytes").type, allow_null=True)
    name = normalize_name(field.name).removesuffix("bytes").removesuffix(".")
    return _is_binary(field.type) and IMAGE_FIELD.matches_name(name)


def _is_binary(data_type: pa.DataType, allow_null: bool = False) -> bool:
    """Return whether `data_type` is one of Arrow's binary types or, with `allow_null`, the null type."""
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view()) or (allow_null and data_type == pa.null())


def _parse_class_names(schema: pa.Schema, path: Path) -> dict[str, list[str]]:
    """Return the names of each ClassLabel column, from the schema's metadata."""
    try:
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        features = metadata.get("info", {}).get("features") or {}
        return {
            column: [str(name) for name in feature["names"]]
            for column, feature in features.items()
            if column in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidInput(
            f"{path} has invalid Hugging Face metadata ({type(error).__name__}: {error}).",
            code="corrupt_parquet",
            hint="Download or write it again.",
        ) from error

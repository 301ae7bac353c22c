"""Reads the IDX files of MNIST, Fashion-MNIST and KMNIST, which may be compressed with gzip.

A file has two zero bytes, a type code, the number of dimensions, each size as a big-endian uint32, and the values in
big-endian C order.
"""

import gzip
import math
import re
import struct
import tempfile
import zlib
from collections.abc import Sequence
from io import BufferedIOBase
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attack_client.data.arrays import create_array_dataset
from attack_client.data.dataset import Dataset
from attack_client.data.image_arrays import open_image_array
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard

MAX_DECOMPRESSED_BYTES = 4 * 2**30
_CHUNK_BYTES = 2**20
_GZIP_SIGNATURE = b"\x1f\x8b"
_DTYPES_BY_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# The archive has t10k-images-idx3-ubyte.gz, which some tools extract as t10k-images.idx3-ubyte.
_FILE_NAME = re.compile(r"(?P<prefix>.*?)(?P<content>images|labels)[-._]idx\d[-._]ubyte(\.gz)?", re.IGNORECASE)
_TEST_PREFIX = re.compile(r"t10k|test", re.IGNORECASE)


def is_idx_name(name: str) -> bool:
    """Return whether `name` is that of an IDX file of images or labels, such as t10k-images-idx3-ubyte.gz."""
    return _FILE_NAME.fullmatch(name) is not None


def read_idx(path: Path, card: ModelCard) -> Dataset:
    """Return the dataset of the images file and the labels file, such as t10k-labels-idx1-ubyte, that share a prefix.

    `path` is either. Without the labels file the dataset is unlabelled, and without the images InvalidInput is raised.
    """
    images_path, labels_path = _find_images_file(path), _find_paired_file(path, "labels")
    images = open_image_array(open_idx_images(path), card, str(images_path))
    if labels_path is None:
        return create_array_dataset(images).copy_with_notes(f"{images_path.name} has no labels file next to it")
    dataset = create_array_dataset(images, _open_idx_array(labels_path), location=str(labels_path))
    return dataset.copy_with_notes(f"images read from {images_path.name}, and labels from {labels_path.name}")


def open_idx_images(path: Path) -> NDArray[Any]:
    """Return the memory-mapped array of the images file `path`, or of the one paired with the labels file `path`."""
    return _open_idx_array(_find_images_file(path))


def select_idx_file(directory: Path, files: Sequence[str]) -> Path | None:
    """Return the path of the IDX file of test images among `files`, which are relative to `directory`.

    Without a test split any images file qualifies, and the least nested is preferred. Return None if there is none, and
    raise InvalidInput if several remain.
    """
    files_by_dataset: dict[tuple[PurePosixPath, str], str] = {}
    for file in files:
        match = _FILE_NAME.fullmatch(PurePosixPath(file).name)
        if match and match["content"].lower() == "images":
            files_by_dataset.setdefault((PurePosixPath(file).parent, match["prefix"]), file)
    test_files = [file for (_, prefix), file in files_by_dataset.items() if _TEST_PREFIX.search(prefix)]
    candidates = test_files or list(files_by_dataset.values())
    if not candidates:
        return None
    min_depth = min(file.count("/") for file in candidates)  # Kaggle's copy repeats each file in a subdirectory.
    candidates = [file for file in candidates if file.count("/") == min_depth]
    if len(candidates) > 1:
        raise InvalidInput(
            f"{directory} contains several IDX datasets: {', '.join(candidates[:10])}.",
            code="ambiguous_dataset",
            hint="Pass the path of one images file.",
        )
    return directory / candidates[0]


def _find_images_file(path: Path) -> Path:
    """Return the images file of the pair that `path` belongs to. Raise InvalidInput if it is missing."""
    images_path = _find_paired_file(path, "images")
    if images_path is None:
        raise InvalidInput(
            f"{path} contains labels, and its images file is not next to it.",
            code="images_not_found",
            hint="Pass the images file, such as t10k-images-idx3-ubyte.",
        )
    return images_path


def _find_paired_file(path: Path, content: str) -> Path | None:
    """Return the file of `content`, "images" or "labels", with the prefix of `path`; None if there is none.

    It may be `path` itself.
    """
    own_match = _FILE_NAME.fullmatch(path.name)
    assert own_match is not None
    for sibling in (path, *sorted(path.parent.iterdir())):
        match = _FILE_NAME.fullmatch(sibling.name)
        if (
            match
            and (match["prefix"], match["content"].lower()) == (own_match["prefix"], content)
            and sibling.is_file()
        ):
            return sibling
    return None


def _open_idx_array(path: Path) -> NDArray[Any]:
    """Memory-map the array at `path`. Compression is detected by content, since browsers decompress and keep .gz.

    Raise InvalidInput if it is not a valid IDX file.
    """
    try:
        with path.open("rb") as file:
            if not file.peek(2).startswith(_GZIP_SIGNATURE):
                shape, dtype = _read_header(file)
                _check_size(path.stat().st_size - file.tell(), shape, dtype)
                return np.asarray(np.memmap(path, dtype, "r", file.tell(), shape))
            with gzip.GzipFile(fileobj=file) as stream:
                return _decompress_array(stream)
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidInput(
            f"{path} cannot be read as an IDX file: {error}.", code="invalid_idx_file", hint="Download it again."
        ) from error


def _read_header(stream: BufferedIOBase) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Read an IDX header, and return the array's shape and dtype. Raise ValueError if it is invalid."""
    zeros, type_code, dimension_count = struct.unpack(">HBB", stream.read(4))
    if zeros or type_code not in _DTYPES_BY_CODE or not 1 <= dimension_count <= 4:
        raise ValueError("it does not begin with an IDX magic number")
    shape = struct.unpack(f">{dimension_count}I", stream.read(4 * dimension_count))
    if 0 in shape:
        raise ValueError(f"its shape {shape} is empty")
    return shape, np.dtype(_DTYPES_BY_CODE[type_code])


def _check_size(byte_count: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Raise ValueError unless `byte_count` is exactly the size of an array of `shape` and `dtype`."""
    expected_bytes = math.prod(shape) * dtype.itemsize
    if byte_count != expected_bytes:
        comparison = "fewer" if byte_count < expected_bytes else "more"
        raise ValueError(f"it has {comparison} than the {expected_bytes:,} bytes of its shape {shape}")


def _decompress_array(stream: BufferedIOBase) -> NDArray[Any]:
    """Return the array in the gzip `stream`, memory-mapped from an anonymous temporary file.

    It reads the whole stream, which verifies its checksum. Raise ValueError if the size is wrong or over the limit.
    """
    shape, dtype = _read_header(stream)
    expected_bytes = math.prod(shape) * dtype.itemsize
    if expected_bytes > MAX_DECOMPRESSED_BYTES:
        raise ValueError(f"its shape {shape} exceeds the limit of {MAX_DECOMPRESSED_BYTES >> 30} GiB for a .gz file")
    with tempfile.TemporaryFile() as file:
        while file.tell() <= expected_bytes and (chunk := stream.read(_CHUNK_BYTES)):
            file.write(chunk)
        _check_size(file.tell(), shape, dtype)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r", 0, shape))

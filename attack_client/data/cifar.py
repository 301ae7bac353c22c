"""Reads the binary versions of CIFAR-10 and CIFAR-100: records of label bytes and 3×32×32 pixel bytes."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from attack_client.data.arrays import create_array_dataset
from attack_client.data.dataset import Dataset
from attack_client.data.image_arrays import open_image_array
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard


class _CifarFormat(NamedTuple):
    record_dtype: np.dtype[Any]
    class_count: int
    test_file: str
    names_file: str


CIFAR_SHAPE = (3, 32, 32)
_IMAGE_FIELD = ("image", np.uint8, CIFAR_SHAPE)
_FORMATS = (
    _CifarFormat(np.dtype([("label", np.uint8), _IMAGE_FIELD]), 10, "test_batch.bin", "batches.meta.txt"),
    _CifarFormat(
        np.dtype([("coarse_label", np.uint8), ("label", np.uint8), _IMAGE_FIELD]),
        100,
        "test.bin",
        "fine_label_names.txt",
    ),
)


def read_cifar_batch(path: Path, card: ModelCard) -> Dataset:
    """Return the memory-mapped batch at `path` as a dataset for the model of `card`; with fine labels for CIFAR-100.

    Class names come from the dataset's text file next to it, if that exists.
    """
    cifar_format = _detect_format(path)
    records = np.asarray(np.memmap(path, cifar_format.record_dtype, "r"))
    names_path = path.with_name(cifar_format.names_file)
    class_names = names_path.read_text(encoding="utf-8-sig", errors="replace").split() if names_path.is_file() else []
    images = open_image_array(records["image"], card, str(path))
    dataset = create_array_dataset(images, records["label"], None, class_names, str(path))
    return dataset.copy_with_notes("CIFAR-100's fine labels are read") if cifar_format.class_count == 100 else dataset


def find_cifar_test_batch(directory: Path) -> Path | None:
    """Return the binary test batch of CIFAR-10 or CIFAR-100 in `directory`, or None if it has neither."""
    paths = (directory / cifar_format.test_file for cifar_format in _FORMATS)
    return next((path for path in paths if path.is_file()), None)


def list_cifar_test_batches(files: Sequence[str]) -> list[str]:
    """Return those of the relative paths `files` that are named test_batch.bin (CIFAR-10) or test.bin (CIFAR-100)."""
    names = {cifar_format.test_file for cifar_format in _FORMATS}
    return [file for file in files if PurePosixPath(file).name in names]


def reject_pickled_cifar(path: Path) -> None:
    """Raise InvalidInput if `path` is named like a pickled CIFAR batch, or is a directory with only that version."""
    if _is_pickled_cifar(path):
        raise InvalidInput(
            f"{path} is the Python version of CIFAR, whose pickle files can execute code when loaded.",
            code="pickled_data",
            hint="Use the binary version (cifar-10-binary.tar.gz or cifar-100-binary.tar.gz), "
            "or save the images and labels as .npz.",
        )


def _is_pickled_cifar(path: Path) -> bool:
    """Return whether `path` is a batch of a Python version of CIFAR, or a directory with only that version."""
    if path.is_dir():
        return not find_cifar_test_batch(path) and any(
            _is_pickled_batch(path / name) for name in ("test_batch", "test")
        )
    return _is_pickled_batch(path)


def _is_pickled_batch(path: Path) -> bool:
    """Return whether `path` is named like a batch of CIFAR's Python version. The file is not read."""
    is_cifar10 = path.name.startswith(("test_batch", "data_batch_"))
    is_cifar100 = path.name in ("test", "train") and path.with_name("meta").is_file()
    return path.is_file() and not path.suffix and (is_cifar10 or is_cifar100)


def _detect_format(path: Path) -> _CifarFormat:
    """Return the format whose record size divides the file's size. If both do, the label bytes decide.

    Raise InvalidInput if neither does.
    """
    byte_count = path.stat().st_size
    formats = [candidate for candidate in _FORMATS if byte_count and not byte_count % candidate.record_dtype.itemsize]
    if not formats:
        raise InvalidInput(
            f"{path} is not a CIFAR batch: its size is {byte_count:,} bytes, "
            "and a record has 3,073 in CIFAR-10 and 3,074 in CIFAR-100.",
            code="invalid_cifar_batch",
            hint="Extract cifar-10-binary.tar.gz or cifar-100-binary.tar.gz again, or save other data as .npz.",
        )
    if len(formats) > 1 and np.memmap(path, formats[0].record_dtype, "r")["label"].max() >= formats[0].class_count:
        return formats[1]
    return formats[0]

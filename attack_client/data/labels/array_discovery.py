"""Finds labels for an image array that has none: in a file next to it, or under an unknown name in its archive."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attack_client.data.classes import ClassMapper
from attack_client.data.labels.array_values import convert_to_class_indices
from attack_client.data.labels.columns import IMAGES_ARRAY, LABEL_COLUMN, LABELS_ARRAY
from attack_client.data.labels.rows import LABELS_FILE_SUFFIXES, read_text
from attack_client.data.npy import open_npy, open_npz_array
from zoogate.errors import InvalidInput
from zoogate.formatting import format_count
from zoogate.model_card import ModelCard

_LABEL_WORDS = frozenset({"label", "labels", "y", "ys", "gt"})


class LabelsArrayFile(NamedTuple):
    path: Path
    values: NDArray[Any]


def find_labels_file(images_path: Path, image_count: int) -> LabelsArrayFile | None:
    """Return the labels that are stored next to the array at `images_path`, or None.

    A file matches if the names differ only in the words for images and labels, as x_test.npy and y_test.npy do.
    Otherwise a file named labels.npy matches if it has `image_count` rows and matches no other array, as in CIFAR-10-C.
    Raise InvalidInput if several files match.
    """
    siblings = sorted(path for path in images_path.parent.glob("[!.]*") if path != images_path)
    candidates = [path for path in siblings if is_labels_file_name(path) and path.is_file()]
    dataset_name = _get_dataset_name(images_path)
    matches = [path for path in candidates if _get_dataset_name(path) == dataset_name]
    if not matches and not any(_is_default_image_array(path) for path in siblings):
        shared_arrays = [path for path in candidates if path.suffix.lower() == ".npy" and not _get_dataset_name(path)]
        matches = [path for path in shared_arrays if open_npy(path).shape[0] == image_count]
    if len(matches) > 1:
        raise InvalidInput(
            f"{' and '.join(path.name for path in matches)} may each contain the labels of {images_path}.",
            code="ambiguous_labels",
            hint="Keep one of them, or save the images and labels in one .npz file as 'images' and 'labels'.",
        )
    if not matches:
        return None
    (path,) = matches
    values = open_npy(path)[:] if path.suffix.lower() == ".npy" else _read_label_lines(path, image_count)
    return LabelsArrayFile(path, values)


def reject_possible_label_arrays(path: Path, keys: Sequence[str], image_count: int, card: ModelCard) -> None:
    """Raise InvalidInput if one of the unused arrays `keys` of the archive at `path` may be the labels.

    Such an array has a valid class for each of `image_count` images, or that many rows and "label" in its name.
    """
    possible_keys = [key for key in keys if _may_be_labels(path, key, image_count, card)]
    if possible_keys:
        raise InvalidInput(
            f"{path} has no array named 'labels', but {' or '.join(map(repr, possible_keys))} may contain the labels.",
            code="ambiguous_labels",
            value=possible_keys,
            hint="Rename the label array to 'labels'. To use the model's predictions as labels, save only the images.",
        )


def is_labels_file_name(path: Path) -> bool:
    """Return whether `path` is an array or text file with a word for labels in its name."""
    has_label_word = not _LABEL_WORDS.isdisjoint(_split_words(path))
    return has_label_word and path.suffix.lower() in (".npy", *LABELS_FILE_SUFFIXES)


def _may_be_labels(path: Path, key: str, image_count: int, card: ModelCard) -> bool:
    """Return whether the archive's array `key` has one valid class for each image, or is named and sized as labels."""
    try:
        array = open_npz_array(path, key)
        if len(array.shape) > 2 or math.prod(array.shape) > image_count * card.classes:
            return False
        if "label" in key.lower() and array.shape[0] == image_count:
            return True
        convert_to_class_indices(array[:], image_count, ClassMapper(card), (), key)
    except InvalidInput:
        return False
    return True


def _read_label_lines(path: Path, image_count: int) -> NDArray[np.str_]:
    """Return the labels of a text file with one label per line and an optional header.

    Raise InvalidInput unless there are `image_count` labels.
    """
    lines = [line.strip().strip('"') for line in read_text(path).splitlines() if line.strip()]
    if lines and (LABEL_COLUMN.matches_name(lines[0].lower()) or LABELS_ARRAY.matches_name(lines[0].lower())):
        del lines[0]
    if len(lines) != image_count:
        raise InvalidInput(
            f"{path} is named as the labels of an array, but has {format_count(len(lines), 'row')} "
            f"for {format_count(image_count, 'image')}.",
            code="label_count_mismatch",
            hint="Write one label per line. If the file belongs to other data, move the array to another directory.",
        )
    return np.array(lines)


def _is_default_image_array(path: Path) -> bool:
    """Return whether `path` has a name such as images.npy or x.npy, which pairs it with labels.npy."""
    return path.suffix.lower() == ".npy" and not is_labels_file_name(path) and not _get_dataset_name(path)


def _get_dataset_name(path: Path) -> list[str]:
    """Return the sorted words of a file name without those for images and labels: ["test"] for x_test.npy."""
    return sorted(
        word for word in _split_words(path) if word not in _LABEL_WORDS and not IMAGES_ARRAY.matches_name(word)
    )


def _split_words(path: Path) -> list[str]:
    """Return the lowercase words of the file's name, without its suffix."""
    return re.findall(r"[^\W_]+", path.stem.casefold())

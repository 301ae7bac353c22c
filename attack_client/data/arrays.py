"""Reads .npz and .npy files, and selects their images, labels, targets and class names by array name."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from attack_client.data.classes import ClassMapper, normalize_name
from attack_client.data.dataset import Dataset
from attack_client.data.image_arrays import ImageArray, open_image_array
from attack_client.data.labels.array_discovery import find_labels_file, reject_possible_label_arrays
from attack_client.data.labels.array_values import convert_to_class_indices, convert_to_strings
from attack_client.data.labels.columns import (
    CLASS_NAMES_ARRAY,
    IMAGES_ARRAY,
    LABELS_ARRAY,
    MISSING_TARGET_VALUES,
    TARGET,
    reject_ambiguous_target,
)
from attack_client.data.npy import LazyArray, list_npz_keys, open_npy, open_npz_array
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard

_SPLIT_AFFIX = re.compile(r"^(test|train|validation|valid|val)|(test|train|validation|valid|val)$")


def read_npy(path: Path, card: ModelCard, discover_labels: bool) -> Dataset:
    """Return the images in the .npy file `path` as a dataset for the model of `card`.

    With `discover_labels`, the labels come from a matching file next to it, if any. Otherwise it is unlabelled.
    """
    images = open_image_array(open_npy(path), card, str(path))
    labels_file = find_labels_file(path, len(images)) if discover_labels else None
    if labels_file is None:
        return create_array_dataset(images)
    dataset = create_array_dataset(images, labels_file.values, location=str(labels_file.path))
    return dataset.copy_with_notes(f"labels read from {labels_file.path.name}")


def read_npz(path: Path, card: ModelCard, discover_labels: bool) -> Dataset:
    """Return the only split, or else the test split, of the archive at `path` as a dataset for the model of `card`.

    If it has no label array, `discover_labels` rejects another array that could be one, and then looks for a labels
    file next to it. Raise InvalidInput if the images are missing, or any array is ambiguous or invalid.
    """
    keys = list_npz_keys(path)
    names, other_splits = _get_split_names(keys, path)
    image_key = _select_image_key(names, keys, path)
    label_key, target_key, class_names_key = (
        role.select_key(names, f"{path}: the arrays") for role in (LABELS_ARRAY, TARGET, CLASS_NAMES_ARRAY)
    )
    if label_key is None and target_key is not None:
        reject_ambiguous_target(names[target_key], f"{path}: the array {target_key!r}")

    images = open_image_array(open_npz_array(path, image_key), card, f"{path}, array {image_key!r}")
    labels, targets, stored_class_names = (
        None if key is None else open_npz_array(path, key)[:] for key in (label_key, target_key, class_names_key)
    )
    used_keys = {image_key, target_key}
    class_names = []
    if stored_class_names is not None and stored_class_names.dtype.kind in "SU":
        class_names = convert_to_strings(stored_class_names.ravel())
        used_keys.add(class_names_key)
    notes = [f"the test split is read; the file also has {', '.join(other_splits)}"] if other_splits else []

    location = str(path)
    if labels is None and discover_labels:
        unused_keys = [key for key in keys if key not in used_keys and _get_split(key) not in other_splits]
        reject_possible_label_arrays(path, unused_keys, len(images), card)
        labels_file = find_labels_file(path, len(images))
        if labels_file is not None:
            labels, location = labels_file.values, str(labels_file.path)
            notes.append(f"labels read from {labels_file.path.name}")
    return create_array_dataset(images, labels, targets, class_names, location).copy_with_notes(*notes)


def open_npz_images(path: Path) -> LazyArray:
    """Open the image array of the .npz file at `path`: that of its only split, or else of its test split."""
    keys = list_npz_keys(path)
    return open_npz_array(path, _select_image_key(_get_split_names(keys, path)[0], keys, path))


def create_array_dataset(
    images: ImageArray,
    labels: NDArray[Any] | None = None,
    targets: NDArray[Any] | None = None,
    class_names: Sequence[str] = (),
    location: str = "",
) -> Dataset:
    """Return a dataset of `images`, with `labels` and `targets` converted as in `attach_labels`."""
    dataset = Dataset(len(images), images.read_image, notes=tuple(images.describe_conversions()))
    return attach_labels(dataset, images.card, labels, targets, class_names, location)


def attach_labels(
    dataset: Dataset,
    card: ModelCard,
    labels: NDArray[Any] | None,
    targets: NDArray[Any] | None,
    class_names: Sequence[str],
    location: str,
) -> Dataset:
    """Return a copy of `dataset` with `labels` and `targets` as class indices of the model of `card`.

    Each has an index, a name or a one-hot row per image, and an index refers to `class_names` unless that is empty.
    Raise InvalidInput, naming `location`, for a value that is not a class.
    """
    class_mapper = ClassMapper(card)
    if class_names:
        class_mapper.map_indices(class_names, (), location)  # Names the model's classes for unlabelled data too.
    label_indices = target_indices = None
    if labels is not None:
        label_indices = convert_to_class_indices(labels, len(dataset), class_mapper, class_names, f"{location}, labels")
    if targets is not None:
        target_indices = convert_to_class_indices(
            targets, len(dataset), class_mapper, class_names, f"{location}, targets", MISSING_TARGET_VALUES
        )
    return replace(
        dataset,
        labels=label_indices,
        targets=target_indices,
        class_names=class_mapper.names,
        notes=tuple(dict.fromkeys([*class_mapper.notes, *dataset.notes])),
    )


def _get_split_names(keys: Sequence[str], path: Path) -> tuple[dict[str, str], list[str]]:
    """Return the base name of each array to read by its key, as in {"X_test": "x"}, and the other splits' names.

    The arrays to read are those of the split from `_select_split`, and those that name no split.
    """
    split, other_splits = _select_split(keys, path)
    return {key: _get_base_name(key) for key in keys if _get_split(key) in (split, "")}, other_splits


def _select_image_key(names: dict[str, str], keys: Sequence[str], path: Path) -> str:
    """Return the key of the image array among `names`, or raise InvalidInput that lists all `keys`."""
    image_key = IMAGES_ARRAY.select_key(names, f"{path}: the arrays")
    if image_key is None:
        raise InvalidInput(
            f"{path} has no image array; its arrays are {keys}.",
            code="images_not_found",
            hint="Name the image array 'images' and the label array 'labels'.",
        )
    return image_key


def _select_split(keys: Sequence[str], path: Path) -> tuple[str, list[str]]:
    """Return the split to read ("" if the images name none), and the other splits that have images.

    Of several splits it is "test". Raise InvalidInput if there is no such split, or if some images name none.
    """
    image_keys = [key for key in keys if IMAGES_ARRAY.matches_name(_get_base_name(key))]
    splits = {_get_split(key) for key in image_keys}
    if len(splits) <= 1:
        return next(iter(splits), ""), []
    if "" in splits or "test" not in splits:
        raise InvalidInput(
            f"{path}: each of the arrays {image_keys} may be the images.",
            code="ambiguous_names",
            hint="Save a file with only one of them.",
        )
    return "test", sorted(splits - {"test"})


def _get_split(key: str) -> str:
    """Return the split in an array name: "test" for "X_test", and "" for "X"."""
    match = _SPLIT_AFFIX.search(normalize_name(key))
    return match[0] if match else ""


def _get_base_name(key: str) -> str:
    """Return an array name without its split: "x" for "X_test"."""
    return _SPLIT_AFFIX.sub("", normalize_name(key), count=1)

"""Converts an array of labels (class indices, one-hot rows or class names) to the model's class indices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attack_client.data.classes import ClassMapper, parse_integer
from attack_client.data.dataset import NO_TARGET
from zoogate.arrays import Ints
from zoogate.errors import InvalidInput


def convert_to_class_indices(
    array: NDArray[Any],
    image_count: int,
    class_mapper: ClassMapper,
    class_names: Sequence[str],
    location: str,
    missing_values: Sequence[str] = (),
) -> Ints:
    """Return one class index per image, with NO_TARGET for `missing_values`.

    Integers in `array` refer to the data's `class_names` if there are any, and otherwise to the model's classes. Raise
    InvalidInput for a wrong shape, or a value that is not a class.
    """
    values = _flatten_labels(array, image_count, location)
    unique_values, first_rows, inverse = np.unique(values, return_index=True, return_inverse=True)
    labels = convert_to_strings(unique_values)
    locations = {
        label: f"{location}[{row}]"
        for label, row in zip(labels, first_rows, strict=True)
        if label.lower() not in missing_values
    }
    parsed_labels = {label: parse_integer(label) for label in locations}
    integers = {label: integer for label, integer in parsed_labels.items() if integer is not None}
    non_integers = [label for label in locations if label not in integers]
    if values.dtype.kind in "SU" and (non_integers or not class_names):
        indices = class_mapper.map_labels(locations)
    elif non_integers:
        raise InvalidInput(
            f"{locations[non_integers[0]]} is {non_integers[0]}, which is not a class index.",
            code="invalid_labels",
            value=non_integers[0],
            hint="Use integers.",
        )
    elif class_names:
        model_indices = class_mapper.map_indices(class_names, integers.values(), location)
        indices = {label: model_indices[integer] for label, integer in integers.items()}
    else:
        indices = {label: class_mapper.map_label(label, locations[label]) for label in locations}
    return np.array([indices.get(label, NO_TARGET) for label in labels], np.int64)[inverse]


def convert_to_strings(values: NDArray[Any]) -> list[str]:
    """Return the items of a one-dimensional array as strings without surrounding whitespace."""
    strings = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in values.tolist()]
    return [string.strip() for string in strings]


def _flatten_labels(array: NDArray[Any], image_count: int, location: str) -> NDArray[Any]:
    """Return `array` as a vector with one value per image, decoding one-hot rows.

    Raise InvalidInput for any other shape or dtype.
    """
    if array.dtype.kind not in "biufSU":
        raise InvalidInput(
            f"{location} have dtype {array.dtype}.", code="invalid_labels", hint="Use class indices or class names."
        )
    if array.shape in ((image_count,), (image_count, 1), (1, image_count)):
        return array.ravel().astype(np.int64) if array.dtype.kind == "b" else array.ravel()
    if array.ndim != 2 or len(array) != image_count or array.dtype.kind in "SU":
        raise InvalidInput(
            f"{location} have shape {array.shape}, and the image count is {image_count}.",
            code="label_count_mismatch",
            value=array.shape,
            hint="Give one label per image.",
        )
    is_one_hot = ((array == 1).sum(1) == 1) & ((array != 0).sum(1) == 1)
    if not is_one_hot.all():
        raise InvalidInput(
            f"{location}[{is_one_hot.argmin()}] is not one-hot.",
            code="invalid_labels",
            hint="Give one label per image, such as the argmax.",
        )
    return np.asarray(array.argmax(1))

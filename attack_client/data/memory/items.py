"""Splits what a dataset or a data loader yields into samples: an image and its optional label."""

import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from attack_client.data.classes import normalize_name
from attack_client.data.image_arrays import check_pixel_dtype, check_pixel_range
from attack_client.data.image_files import PREPROCESSED_KEY, decode_image, open_image
from attack_client.data.labels.columns import IMAGE_FIELD, LABEL_FIELD
from zoogate.arrays import Pixels
from zoogate.errors import InvalidInput

type Label = int | float | str | None

_ITEM_HINT = (
    "Yield (image, label), an image, or a dict with 'image' and 'label'. An image is a tensor, array or PIL image."
)


class RawSample(NamedTuple):
    """An image and a label, of the types that the user's code gave."""

    image: Any
    label: Any


class Sample(NamedTuple):
    pixels: Pixels  # H×W×C or H×W uint8 for a PIL image, and otherwise in the user's layout.
    is_pil_image: bool  # Whether it is preprocessed as an image file is.
    label: Label


def is_tensor(value: object) -> bool:
    """Return whether `value` is a torch tensor, without importing torch."""
    return hasattr(value, "detach") and hasattr(value, "numpy")


def convert_to_array(value: Any, location: str) -> NDArray[Any]:
    """Return a tensor on any device, an array or a nested list as a NumPy array, without a copy where possible.

    Raise InvalidInput if its elements have different shapes.
    """
    if is_tensor(value):
        is_narrow_float = value.is_floating_point() and value.element_size() < 4  # NumPy has no bfloat16.
        return np.asarray((value.detach().float() if is_narrow_float else value).numpy(force=True))
    if isinstance(value, list | tuple) and value and is_tensor(value[0]):
        value = [convert_to_array(element, location) for element in value]
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidInput(
            f"{location} has elements of different shapes.", code="ragged_array", hint="Give them all one shape."
        ) from None
    if array.dtype.hasobject and all(isinstance(element, str) for element in array.flat):  # As pandas stores strings.
        return array.astype(str)
    return array


def split_item(item: Any, is_batch: bool, location: str) -> list[RawSample]:
    """Return the samples of `item`. It is a batch if `is_batch` is set, or if its image has four dimensions.

    Raise InvalidInput if it has no image, or if a batch does not have one label per image.
    """
    if is_batch and isinstance(item, list | tuple) and all(map(_is_sample, item)):  # A collate function did not stack.
        return [_select_fields(element, location) for element in item]
    images, labels = _select_fields(item, location)
    if not is_batch and getattr(images, "ndim", 0) != 4:
        return [RawSample(images, labels)]
    if labels is None:
        return [RawSample(image, None) for image in images]
    labels = convert_to_array(labels, location)
    if labels.shape[:1] != (len(images),):
        raise InvalidInput(
            f"{location} is a batch of {len(images)} images with labels of shape {labels.shape}.",
            code="label_count_mismatch",
            value=labels.shape,
            hint="Give one label per image.",
        )
    return [RawSample(image, label) for image, label in zip(images, labels, strict=True)]


def convert_sample(sample: RawSample, location: str) -> Sample:
    """Return `sample` with its pixels decoded and its label converted. Raise InvalidInput if either is invalid."""
    label = _convert_label(sample.label, location)
    if isinstance(sample.image, Mapping) and sample.image.get("bytes"):  # Hugging Face's Image(decode=False).
        with open_image(io.BytesIO(sample.image["bytes"]), location) as image:
            return _decode_sample(image, label, location)
    if isinstance(sample.image, Image.Image):
        return _decode_sample(sample.image, label, location)
    pixels = convert_to_array(sample.image, location)
    if pixels.ndim not in (2, 3) or not pixels.size:
        raise InvalidInput(
            f"{location} is not an image: it has type {type(sample.image).__name__} and shape {pixels.shape}.",
            code="invalid_image_shape",
            value=pixels.shape,
            hint=_ITEM_HINT,
        )
    check_pixel_dtype(pixels.dtype, location)
    check_pixel_range(pixels, location)
    return Sample(pixels, False, label)


def _select_fields(item: Any, location: str) -> RawSample:
    """Return the image and the label of a sample, or the images and the labels of a batch.

    Raise InvalidInput for a mapping without an image key.
    """
    if isinstance(item, Mapping):
        names = {key: normalize_name(str(key)) for key in item}
        image_key, label_key = (role.select_key(names, f"{location}: the keys") for role in (IMAGE_FIELD, LABEL_FIELD))
        if image_key is None:
            raise InvalidInput(
                f"{location} has no image; its keys are {list(item)}.", code="images_not_found", hint=_ITEM_HINT
            )
        return RawSample(item[image_key], None if label_key is None else item[label_key])
    if isinstance(item, list | tuple) and item:
        return RawSample(item[0], item[1] if len(item) > 1 else None)
    return RawSample(item, None)


def _is_image(value: object) -> bool:
    """Return whether `value` is a PIL image, or an array or a tensor with at least two dimensions."""
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 2


def _is_sample(value: object) -> bool:
    """Return whether `value` is one sample, as opposed to the image or label column of a batch."""
    if isinstance(value, list | tuple):
        return len(value) > 1 and _is_image(value[0]) and not _is_image(value[1])
    return isinstance(value, Mapping | Image.Image)


def _decode_sample(image: Image.Image, label: Label, location: str) -> Sample:
    """Decode a PIL image into 8-bit grayscale or RGB pixels. Raise InvalidInput if it is corrupt."""
    try:
        decoded_image = decode_image(image, 0, location)
    except InvalidInput:
        raise
    except (OSError, ValueError) as error:
        raise InvalidInput(
            f"{location} cannot be decoded: {error}.", code="corrupt_image", hint="Replace or remove it."
        ) from error
    is_grayscale = Image.getmodebase(image.mode) == "L"
    pixels = np.asarray(decoded_image.convert("L" if is_grayscale else "RGB"))
    return Sample(pixels, PREPROCESSED_KEY not in image.info, label)


def _convert_label(value: Any, location: str) -> Label:
    """Return `value` as a Python number or string, or the index of a one-hot vector. It is not checked as a class.

    None stays None, and any other value raises InvalidInput.
    """
    if value is None:
        return None
    array = convert_to_array(value, location).ravel()
    if array.size == 1 and array.dtype.kind in "biufU":
        label: Label = array.item()
        return label
    if array.dtype.kind in "biuf" and np.count_nonzero(array) == 1 and array.max() == 1:
        return int(array.argmax())
    raise InvalidInput(
        f"{location} has a label of type {type(value).__name__} and size {array.size}, "
        "which is not a class index, a class name or a one-hot vector.",
        code="invalid_labels",
        hint="Give one label per image, such as the argmax.",
    )

"""Converts the `images` and `labels` of a Python caller to a `Dataset`, and adversarial examples back."""

import math
import sys
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from attack_client.data.arrays import attach_labels
from attack_client.data.dataset import Dataset
from attack_client.data.image_arrays import (
    BYTES_CHECKED_ON_OPEN,
    check_pixel_dtype,
    check_pixel_range,
    convert_pixels,
    describe_pixel_conversions,
    detect_channels_last,
    move_channels_first,
    open_image_array,
)
from attack_client.data.image_files import check_channel_count, preprocess_image
from attack_client.data.memory.buffer import SampleBuffer
from attack_client.data.memory.item_sources import create_item_source
from attack_client.data.memory.items import convert_to_array, is_tensor
from attack_client.data.preprocessing import describe_preprocessing
from attack_client.data.shapes import ImageShape, infer_array_shape, select_common_shape
from zoogate.arrays import Floats, Ints, Pixels
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard


def open_memory_source(images: Any, labels: Any = None, *, limit: int | None = None) -> MemorySource:
    """Return a validated source of `images`: a tensor, an array, a dataset, a data loader or another iterable.

    `labels` has a class index, a class name or a one-hot row for each image. It is None if the samples include their
    labels, or have none. `limit` is the number of samples that will be evaluated. A stream ends there, and other
    sources keep all their samples, among which `order_samples` selects.
    """
    label_array = None if labels is None else convert_to_array(labels, "labels")
    if is_tensor(images) or (isinstance(images, np.ndarray) and not images.dtype.hasobject):
        return _ArraySource(images, label_array)
    return _ItemSequence(images, label_array, limit)


class MemorySource(ABC):
    """Images whose pixel values are validated, but that are not converted for a model yet."""

    @abstractmethod
    def infer_image_shape(self) -> ImageShape:
        """Return C×H×W, for a model that declares no input shape. Raise InvalidInput if the images' sizes differ."""

    @abstractmethod
    def create_dataset(self, card: ModelCard) -> Dataset:
        """Return the samples in input order, converted for the model of `card`. No image is copied until it is read."""

    def restore_examples(self, examples: Floats, source_indices: Ints) -> Any:
        """Return the N×C×H×W `examples` sorted by `source_indices`, which has each one's index in the input.

        For a tensor or an array, the result has its type, device and layout. It is float32, or float64 if the input is,
        because a narrower dtype would round the verified values. Other sources give a float32 N×C×H×W array.
        """
        return np.asarray(examples)[np.argsort(source_indices, kind="stable")]


class _ArraySource(MemorySource):
    """A tensor or an array. It is its own `LazyArray`, so a tensor leaves its device a few rows at a time."""

    def __init__(self, images: Any, labels: NDArray[Any] | None) -> None:
        """Wrap `images` and `labels`. Raise InvalidInput for an invalid shape, dtype or pixel range."""
        self.shape = tuple(images.shape)
        self._images = images
        self._labels = labels
        self._is_channels_last = False
        if len(self.shape) not in (3, 4) or 0 in self.shape:
            raise InvalidInput(
                f"images has shape {self.shape}, which is not a batch of images.",
                code="invalid_image_shape",
                parameter="images",
                value=self.shape,
                hint="Pass N×C×H×W, N×H×W×C or N×H×W with at least one image.",
            )
        self.dtype = self[:1].dtype
        check_pixel_dtype(self.dtype, "images")
        chunk_size = max(1, BYTES_CHECKED_ON_OPEN // (math.prod(self.shape[1:]) * self.dtype.itemsize))
        for start in range(0, self.shape[0], chunk_size):
            check_pixel_range(self[start : start + chunk_size], "images")

    def __getitem__(self, rows: slice, /) -> NDArray[Any]:
        return convert_to_array(self._images[rows], "images")

    def infer_image_shape(self) -> ImageShape:
        """Return the (channels, height, width) of one image of the array."""
        return infer_array_shape(self.shape[1:], "images")

    def create_dataset(self, card: ModelCard) -> Dataset:
        """Return the array and its labels as a dataset for the model of `card`, and record its channel layout."""
        images = open_image_array(self, card, "images")
        self._is_channels_last = images.is_channels_last
        dataset = Dataset(len(images), images.read_image, notes=tuple(images.describe_conversions()))
        return attach_labels(dataset, card, self._labels, None, (), "the data")

    def restore_examples(self, examples: Floats, source_indices: Ints) -> Any:
        """Return `examples` in the order and the layout of the original array."""
        ordered_examples = super().restore_examples(examples, source_indices)
        if len(self.shape) == 3 and ordered_examples.shape[1] == 1:
            ordered_examples = ordered_examples[:, 0]
        elif self._is_channels_last:
            ordered_examples = ordered_examples.transpose(0, 2, 3, 1)
        array = np.ascontiguousarray(ordered_examples, np.float64 if self.dtype == np.float64 else np.float32)
        return sys.modules["torch"].from_numpy(array).to(self._images.device) if is_tensor(self._images) else array


class _ItemSequence(MemorySource):
    """A dataset, a data loader or another iterable."""

    def __init__(self, data: Any, labels: NDArray[Any] | None, limit: int | None) -> None:
        """Read the labels of `data`, or take `labels`. Raise InvalidInput if it has no samples.

        `limit` is the number of samples that are read from a stream.
        """
        source = create_item_source(data, limit is not None)
        self._class_names = source.class_names
        self._buffer = SampleBuffer(source, limit)
        self._size = len(self._buffer.labels)
        if not self._size:
            raise InvalidInput(
                "images has no samples.",
                code="images_not_found",
                parameter="images",
                hint="Pass at least one image. An iterator can be read only once.",
            )
        is_truncated = source.fetch_item is None and self._size == limit
        self._labels = self._select_labels(labels[:limit] if labels is not None and is_truncated else labels)

    def infer_image_shape(self) -> ImageShape:
        """Return the (channels, height, width) that the items have in common."""
        shapes = {
            (math.prod(shape[2:]), shape[0], shape[1]) if is_pil_image else infer_array_shape(shape, "images")
            for shape, is_pil_image in self._buffer.formats
        }
        return select_common_shape(shapes, "images")

    def create_dataset(self, card: ModelCard) -> Dataset:
        """Return the items and their labels as a dataset that converts each image for the model of `card`."""

        def read_image(sample: int) -> Floats:
            """Return the image `sample` as C×H×W floats in [0,1], converted for the model of `card`."""
            pixels, is_pil_image = self._buffer.read_pixels(sample)
            if is_pil_image:
                return preprocess_image(Image.fromarray(pixels), card)
            return convert_pixels(_orient_pixels(pixels, card), card)

        pil_sizes = {(shape[1], shape[0]) for shape, is_pil_image in self._buffer.formats if is_pil_image}
        array_shapes = {
            _orient_pixels(np.empty(shape, np.uint8), card).shape
            for shape, is_pil_image in self._buffer.formats
            if not is_pil_image
        }
        notes = [*self._buffer.notes, *describe_pixel_conversions(array_shapes, card)]
        if pil_sizes:
            check_channel_count(card, "images")
            notes += describe_preprocessing(pil_sizes, card)

        class_names = self._class_names
        if not card.class_names:  # Then integer labels are the model's indices, as in the caller's own code.
            class_names = class_names if len(class_names) == card.classes else ()
            card = replace(card, class_names=class_names)
        dataset = Dataset(self._size, read_image, notes=tuple(notes))
        return attach_labels(dataset, card, self._labels, None, class_names, "the data")

    def _select_labels(self, separate_labels: NDArray[Any] | None) -> NDArray[Any] | None:
        """Return the labels of the samples, or `separate_labels` if the samples have none.

        The result is None for unlabelled data. Raise InvalidInput if both have labels, or only some samples do.
        """
        labels = self._buffer.labels
        if all(label is None or label == -1 for label in labels):  # Hugging Face marks a hidden label with -1.
            if separate_labels is None and -1 in labels:
                self._buffer.notes.append("every label is -1, so the data is read as unlabelled")
            return separate_labels
        if separate_labels is not None:
            raise InvalidInput(
                "labels is set, but the samples of images include their labels.",
                code="ambiguous_labels",
                parameter="labels",
                hint="Omit `labels`.",
            )
        if None in labels:
            raise InvalidInput(
                f"images[{labels.index(None)}] has no label, and other samples have one.",
                code="invalid_labels",
                parameter="images",
                hint="Label every sample, or none.",
            )
        return np.array(labels)


def _orient_pixels(pixels: Pixels, card: ModelCard) -> Pixels:
    """Return a C×H×W view of one image in any layout."""
    is_channels_last = pixels.ndim == 2 or detect_channels_last((1, *pixels.shape), card, "a sample of images")
    return move_channels_first(pixels) if is_channels_last else pixels

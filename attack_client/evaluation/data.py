"""The data of an evaluation, which is a path or a Python object."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from attack_client.data import Dataset, infer_image_shape, open_dataset
from attack_client.data.classes import ClassMapper
from attack_client.data.labels.array_values import convert_to_class_indices
from attack_client.data.memory import open_memory_source
from attack_client.data.memory.items import convert_to_array
from attack_client.data.ordering import order_samples
from attack_client.jobs.options import validate_data_path
from zoogate.arrays import Floats, Ints
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard

_EXAMPLE_COUNT = 16


class EvaluationData:
    """The arguments `images` and `labels`, and any per-image `target`, validated before any model is opened."""

    def __init__(self, images: Any, labels: Any = None, limit: int | None = None, targets: Any = None) -> None:
        """Open `images`, which is a path or data in memory. Raise InvalidInput for a path together with `labels`."""
        self._targets = None if targets is None else convert_to_array(targets, "target")
        is_path = isinstance(images, str | os.PathLike)
        self.path = Path(images) if is_path else Path(type(images).__name__)  # Results name the data after it.
        self._array_shape = tuple(getattr(images, "shape", ()))
        self._source = None if is_path else open_memory_source(images, labels, limit=limit)
        if is_path:
            validate_data_path(self.path)
        if is_path and labels is not None:
            raise InvalidInput(
                f"labels is set, but images is the path {self.path}, whose labels are read from its files.",
                code="ambiguous_labels",
                parameter="labels",
                hint="Omit `labels`.",
            )

    @property
    def is_in_memory(self) -> bool:
        """Whether the images are a Python object, and not a path."""
        return self._source is not None

    @property
    def is_channels_last(self) -> bool:
        """Whether the images are a tensor or an array of shape N×H×W×C."""
        return len(self._array_shape) == 4 and self._array_shape[1:] != self.infer_image_shape()

    def infer_image_shape(self, size: tuple[int, int] | None = None) -> tuple[int, int, int]:
        """Return C×H×W for a torch module, which declares no input shape: that of the images, resized to `size`.

        `size` is (height, width). Without it, raise InvalidInput if the images differ in size.
        """
        try:
            shape = self._source.infer_image_shape() if self._source else infer_image_shape(self.path)
        except InvalidInput as error:
            if error.code != "mixed_image_sizes":
                raise
            if size is None:
                error.hint = "Pass the module's input size as `size=`."
                raise
            return 3, *size
        return (shape[0], *size) if size else shape

    def create_dataset(self, card: ModelCard) -> Dataset:
        """Return the images in their input order, converted for the model of `card`, with any labels and targets."""
        dataset = self._source.create_dataset(card) if self._source else open_dataset(self.path, card)
        if self._targets is None:
            return dataset
        class_mapper = ClassMapper(replace(card, class_names=card.class_names or dataset.class_names))
        targets = convert_to_class_indices(self._targets, len(dataset), class_mapper, (), "the targets")
        return replace(dataset, targets=targets)

    def read_labelled_images(self, shape: tuple[int, int, int], class_count: int) -> tuple[Floats, Ints] | None:
        """Return up to 16 clean images of `shape` and their labels, to probe a module's conventions.

        Return None if the data has no labels, or does not fit `shape` and `class_count`.
        """
        try:
            dataset = order_samples(self.create_dataset(ModelCard(shape, class_count)))
        except InvalidInput:
            return None
        if dataset.labels is None:
            return None
        labels = dataset.labels[:_EXAMPLE_COUNT]
        return np.stack([dataset.read_image(sample) for sample in range(len(labels))]), labels

    def restore_examples(self, examples: Floats, source_indices: Ints) -> Any:
        """Return the N×C×H×W `examples` in input order, where row `i` belongs to the input image `source_indices[i]`.

        If the images are a tensor or an array, the result has their type, layout and device.
        """
        if self._source:
            return self._source.restore_examples(examples, source_indices)
        return examples[np.argsort(source_indices)]

"""The interface that every data source is read into."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

import numpy as np
from blake3 import blake3

from zoogate.arrays import Floats, Ints

NO_TARGET = -1


class SampleOrder(StrEnum):
    """The order in which samples are evaluated. Manifests store the value, so that a run resumes in the same order."""

    STORED = "stored"
    STRATIFIED = "stratified"  # As STORED, but data that is grouped by class is interleaved.
    SPREAD = "spread"  # As STRATIFIED, and every prefix of unlabelled data is spread over the whole dataset.


DEFAULT_SAMPLE_ORDER = SampleOrder.SPREAD


def compute_image_digest(image: Floats) -> int:
    """Return a 48-bit hash of `image`, which every JSON parser represents exactly."""
    return int.from_bytes(blake3(image.tobytes()).digest(6))


@dataclass(frozen=True, eq=False)
class Dataset:
    """Lazily read images with optional labels. `sample` is an image's index in the order of evaluation.

    It is the same on every machine, and can differ from the image's index in the stored data.
    """

    size: int
    read: Callable[[int], Floats] = field(repr=False)  # As `read_image`, without the bounds check.
    labels: Ints | None = None
    targets: Ints | None = None  # NO_TARGET for a sample that has none.
    files: tuple[str, ...] = field(default=(), repr=False)
    class_names: tuple[str, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = ()  # The assumptions that were made in reading the data, for the user.
    order: SampleOrder = SampleOrder.STORED
    source: Dataset | None = field(default=None, repr=False)  # In stored order, if this is a selection from it.
    source_indices: Ints | None = field(default=None, repr=False)  # Each sample's index in `source`.
    unrounded: Dataset | None = field(default=None, repr=False)  # The same samples, if `read` rounds them to 8 bits.

    def __len__(self) -> int:
        return self.size

    def read_image(self, sample: int) -> Floats:
        """Return a new float32 C×H×W array in [0,1] with the model's input shape. Thread-safe, in any order.

        Raise IndexError if `sample` is out of range.
        """
        if not 0 <= sample < self.size:
            raise IndexError(f"sample {sample} is out of range for a dataset of size {self.size}")
        return self.read(sample)

    def get_label(self, sample: int) -> int | None:
        """Return the class index of `sample`, or None if the data is unlabelled."""
        return None if self.labels is None else int(self.labels[sample])

    def get_source_index(self, sample: int) -> int:
        """Return the index that `sample` has in the stored data, before any reordering or selection."""
        return sample if self.source_indices is None else int(self.source_indices[sample])

    def get_file_name(self, sample: int) -> str:
        """Return the path of `sample` relative to the data directory, or "" if the data is an array."""
        return self.files[sample] if self.files else ""

    def get_digest(self, sample: int) -> int:
        """Return the hash of the preprocessed image. The first call for a sample reads the image."""
        if self._digests[sample] < 0:
            self._digests[sample] = compute_image_digest(self.read_image(sample))
        return int(self._digests[sample])

    def compute_digest(self, sample_count: int | None = None) -> str:
        """Return a hash of the pixels and labels of the first `sample_count` samples, by default of all.

        It is the same for every container, dtype and layout that holds these samples in this order.
        """
        samples = range(self.size)[:sample_count]
        content = [(self.get_digest(sample), self.get_label(sample)) for sample in samples]
        return blake3(json.dumps(content).encode()).hexdigest(16)

    def copy_with_notes(self, *notes: str) -> Dataset:
        """Return a copy with `notes` appended."""
        return replace(self, notes=(*self.notes, *notes))

    @cached_property
    def _digests(self) -> Ints:
        """The cache of `get_digest`, with -1 for a sample that has not been read."""
        return np.full(self.size, -1)

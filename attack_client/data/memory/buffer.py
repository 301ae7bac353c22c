"""Gives random access to the samples of an `ItemSource`, in bounded memory."""

import math
import threading
from bisect import bisect_right

import numpy as np

from attack_client.data.image_arrays import create_pixel_scale_error
from attack_client.data.memory.item_sources import ItemSource
from attack_client.data.memory.items import Label, Sample, convert_sample, split_item
from attack_client.data.spool import Spool
from zoogate.arrays import Pixels
from zoogate.errors import InvalidInput

MAX_STREAM_BYTES = 32 * 2**30  # A stream can be infinite.
MAX_PREFETCH_BYTES = 2**30  # Further samples of a map-style source are read again if they are evaluated.
_INSPECTED_SAMPLE_COUNT = 32  # Of a source that is not scanned, to find its image sizes and a wrong scale.


class SampleBuffer:
    """Reads every label at once, and keeps pixels in a temporary file.

    The pixels of a sample never change once they are stored, even if the source applies a random transform.
    """

    def __init__(self, source: ItemSource, limit: int | None) -> None:
        """Collect the labels of `source`: the declared ones, checked on a few items, or else by reading every item.

        A stream is read up to `limit` samples. Invalid data raises InvalidInput.
        """
        self.labels: list[Label] = []
        self.formats: set[tuple[tuple[int, ...], bool]] = set()  # The shape and `is_pil_image` of the samples so far.
        self.notes = list(source.notes)
        self._source = source
        self._spool = Spool("images")
        self._pil_samples: set[int] = set()
        self._item_starts: list[int] = []  # The first sample of each item.
        self._lock = threading.Lock()
        if source.declared_labels:
            self.labels = list(source.declared_labels)
            self._item_starts = list(range(len(self.labels)))
            for item_index in range(0, len(self.labels), math.ceil(len(self.labels) / _INSPECTED_SAMPLE_COUNT)):
                self._fetch_item(item_index)
        else:
            self._scan_items(limit)

    def read_pixels(self, sample: int) -> tuple[Pixels, bool]:
        """Return the stored pixels of `sample`, and whether they need the preprocessing of an image file. Thread-safe.

        That holds for a PIL image unless it is marked as preprocessed. The pixels are not converted for a model.
        """
        with self._lock:
            if sample not in self._spool:
                self._fetch_item(bisect_right(self._item_starts, sample) - 1)
        return self._spool.read_array(sample), sample in self._pil_samples

    def _scan_items(self, limit: int | None) -> None:
        """Validate every sample and collect its label. A stream ends after `limit` samples.

        It also stores the pixels, all of a stream's and the first of other sources, and records each format. Raise
        InvalidInput for a stream above MAX_STREAM_BYTES, or integer pixels whose maximum is 1.
        """
        is_stream = self._source.fetch_item is None
        peak = 0.0  # The largest value so far, where an image that is not an integer array counts as infinity.
        for item in self._source.items:
            self._item_starts.append(len(self.labels))
            for sample in self._convert_item(item, len(self.labels)):
                if is_stream or self._spool.byte_count < MAX_PREFETCH_BYTES:
                    self._store_sample(len(self.labels), sample)
                self.formats.add((sample.pixels.shape, sample.is_pil_image))
                self.labels.append(sample.label)
                is_integer_array = sample.pixels.dtype.kind in "iu" and not sample.is_pil_image
                peak = max(peak, float(sample.pixels.max()) if is_integer_array else np.inf)
            if is_stream and limit is not None and len(self.labels) >= limit:
                del self.labels[limit:]
                self.notes.append(f"the data is a stream, so its first {limit:,} samples are read")
                break
            if self._spool.byte_count > MAX_STREAM_BYTES:
                raise InvalidInput(
                    f"images yielded more than {MAX_STREAM_BYTES >> 30} GiB of pixels, and may be infinite.",
                    code="stream_too_large",
                    parameter="images",
                    hint="Set `limit`, or pass a map-style dataset.",
                )
        if peak == 1:
            raise create_pixel_scale_error("images")

    def _fetch_item(self, item_index: int) -> None:
        """Store the samples of one item that are not stored yet.

        Raise InvalidInput if their labels differ from those that were read before.
        """
        assert self._source.fetch_item is not None
        start = self._item_starts[item_index]
        stop = self._item_starts[item_index + 1] if item_index + 1 < len(self._item_starts) else len(self.labels)
        samples = self._convert_item(self._source.fetch_item(item_index), start)
        if [sample.label for sample in samples] != self.labels[start:stop]:
            raise InvalidInput(
                f"images[{start}] has another label each time that it is read.",
                code="nondeterministic_data",
                parameter="images",
                value=start,
                hint="Remove random sampling and label mixing from the dataset and the collate function.",
            )
        for index, sample in enumerate(samples, start):
            if index not in self._spool:
                self._store_sample(index, sample)

    def _convert_item(self, item: object, start: int) -> list[Sample]:
        """Return the validated samples of one item. `start` is the index of the first, for error messages."""
        raw_samples = split_item(item, self._source.has_batches, f"images[{start}]")
        return [convert_sample(sample, f"images[{index}]") for index, sample in enumerate(raw_samples, start)]

    def _store_sample(self, index: int, sample: Sample) -> None:
        """Write the pixels of sample `index` to the temporary file, and record their format."""
        self.formats.add((sample.pixels.shape, sample.is_pil_image))
        if sample.is_pil_image:
            self._pil_samples.add(index)
        self._spool.write_array(index, sample.pixels)

"""answers.bin: a model's clean predictions, which all attacks of a study share."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from attack_client.data.dataset import compute_image_digest
from attack_client.engine.verification import get_verification_draw_count
from attack_client.remote.model_metadata import ModelMetadata
from zoogate.access import Access
from zoogate.arrays import Columns, Floats, Ints


class PredictionCacheFile:
    """One fixed-size record for each sample: its image's digest, and the label or the logits of each draw."""

    def __init__(self, path: Path, model: ModelMetadata) -> None:
        """Derive the record layout of the file at `path` from `model`: a digest, and labels or scores for each draw."""
        draw_count = get_verification_draw_count(model.random)
        if model.access == Access.LABEL:
            predictions_type = np.dtype(("<i8", (draw_count,)))
        else:
            predictions_type = np.dtype(("<f4", (draw_count, model.card.classes)))
        self._path = path
        self._record_type = np.dtype([("digest", "<i8"), ("predictions", predictions_type)])

    def get_predictions(self, sample: int, image: Floats) -> Ints | Floats | None:
        """Return the label or the logits of each draw for `sample`, or None if none were stored for this `image`.

        The shape is (draws,) with label access, and otherwise (draws, classes).
        """
        if not self._path.exists():
            return None
        record_bytes = self._record_type.itemsize
        with self._path.open("rb", buffering=0) as file:
            content = os.pread(file.fileno(), record_bytes, record_bytes * sample)
        if len(content) < record_bytes:
            return None
        record = np.frombuffer(content, self._record_type)[0]
        return np.array(record["predictions"]) if record["digest"] == compute_image_digest(image) else None

    def put_predictions(self, samples: Sequence[int], images: Sequence[Floats], predictions: Columns) -> None:
        """Store `predictions` for `samples`, with the digests of their clean `images`.

        The shape is (samples, draws) with label access, and otherwise (samples, draws, classes).
        """
        self._path.touch()
        with self._path.open("rb+") as file:
            for sample, image, sample_predictions in zip(samples, images, predictions, strict=True):
                file.seek(self._record_type.itemsize * sample)
                file.write(np.array((compute_image_digest(image), sample_predictions), self._record_type).tobytes())

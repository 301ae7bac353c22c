"""The job that predicts each clean image once, so that all attacks of a study can reuse the prediction."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from attack_client.data import Dataset
from attack_client.engine.result import SampleResult, Status, StopReason
from attack_client.engine.verification import get_majority_label, get_verification_draw_count, vote_on_label
from attack_client.jobs.base import Job, ModelHandle
from attack_client.jobs.measurement import MeasuredSample, QueryMeter, measure_samples
from attack_client.jobs.recorder import Recorder
from attack_client.remote.backends.protocol import LABELS, SCORES
from attack_client.storage.manifest import JobKind, RunIdentity
from attack_client.storage.prediction_cache import PredictionCacheFile
from zoogate.access import Access
from zoogate.arrays import Floats
from zoogate.tensors import compute_labels


def build_clean_identity(handle: ModelHandle) -> RunIdentity:
    """Return the identity of the model's clean pass, which differs between label access and score access."""
    has_scores = handle.metadata.access != Access.LABEL
    return RunIdentity(
        model=handle.name, fingerprint=handle.metadata.fingerprint, attack=JobKind.CLEAN, has_scores=has_scores
    )


def create_clean_job(handle: ModelHandle, data: Dataset, data_name: str, image_count: int) -> Job:
    """Return the job that classifies the first `image_count` images, and fills the prediction cache."""
    identity = build_clean_identity(handle)
    draw_count = get_verification_draw_count(handle.metadata.random)
    spec = SCORES if identity.has_scores else LABELS

    def predict_batch(
        cache: PredictionCacheFile, meter: QueryMeter, samples: Sequence[int], images: list[Floats]
    ) -> Iterator[MeasuredSample]:
        """Query each image once for each draw, store the predictions in `cache`, and yield the results."""
        repeated_samples = np.repeat(samples, draw_count).tolist()
        predictions = meter.run_query(spec, np.repeat(images, draw_count, axis=0), repeated_samples).predictions
        cache.put_predictions(samples, images, predictions.reshape(len(samples), draw_count, *predictions.shape[1:]))
        predicted_labels = compute_labels(predictions) if identity.has_scores else predictions
        for sample, draw_labels in zip(samples, predicted_labels.reshape(-1, draw_count), strict=True):
            label = get_majority_label(draw_labels) if data.labels is None else int(data.labels[sample])
            vote = vote_on_label(label, draw_labels)
            result = SampleResult(
                sample,
                Status.MEASURED,
                StopReason.END,
                label,
                clean_correct=vote.passed,
                clean_prediction=vote.prediction,
                check_queries=draw_count,
            )
            yield result, None

    def run_samples(samples: Sequence[int], recorder: Recorder) -> None:
        """Classify `samples` in batches, and store their rows and their predictions."""
        cache = PredictionCacheFile(recorder.directory.prediction_cache_path, handle.metadata)
        batch_size = max(QueryMeter(handle.model).get_batch_size(spec) // draw_count, 1)
        measure_batch = partial(predict_batch, cache)
        measure_samples(measure_batch, data, samples, recorder, max_cost=draw_count, batch_size=batch_size)

    return Job(JobKind.CLEAN, identity, [handle], data, data_name, image_count, [draw_count], run_samples)

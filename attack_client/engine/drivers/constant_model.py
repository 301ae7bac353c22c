"""Tells a robust victim from a constant one in a transfer attack, whose own queries show only the clean label."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from attack_client.data import Dataset
from attack_client.engine.candidates import MAX_VERIFICATIONS
from attack_client.engine.contract import Step
from attack_client.engine.drivers.search import iterate_other_images
from attack_client.engine.quantization import quantize_uint8
from attack_client.engine.result import StopReason
from attack_client.engine.sample_state import SampleState, create_sample_rng
from zoogate.arrays import Floats
from zoogate.tensors import REJECTED_LABEL

_DATASET_PROBE_COUNT = 4


def share_clean_labels(samples: Sequence[SampleState]) -> None:
    """Mark every sample's feedback as informative if their clean checks gave two different labels.

    The model is then not constant, so none of them needs `probe_for_other_label`.
    """
    labels = {sample.clean_prediction for sample in samples if sample.clean_prediction is not None}
    if sum(label >= 0 for label in labels) > 1:
        for sample in samples:
            sample.feedback.is_informative = True


def probe_for_other_label(sample: SampleState, data: Dataset, stop: str) -> Step[str]:
    """If `sample.needs_constant_model_check(stop)`, query unrelated images until the victim's label changes.

    A change marks the feedback as informative. Return `stop`, or BUDGET if the reserved queries run out. The at most
    MAX_VERIFICATIONS probes are check queries, in place of verifications, since the sample has no candidate.
    """
    if not sample.needs_constant_model_check(stop):
        return stop
    for image in islice(_iterate_probe_images(sample, data), MAX_VERIFICATIONS):
        if not sample.budget.can_afford_check:
            return StopReason.BUDGET
        result = yield quantize_uint8(image)[None]
        sample.budget.counts.check += 1
        sample.budget.counts.refused += REJECTED_LABEL in result.labels
        sample.feedback.record_labels(result.labels)
        if sample.feedback.is_informative:
            break
    return stop


def _iterate_probe_images(sample: SampleState, data: Dataset) -> Iterator[Floats]:
    """Yield noise, images of other classes, the inverted image, black and white, and then solid colours."""
    rng, shape = create_sample_rng(sample.config.seed, sample.index, 0), sample.image.shape
    yield rng.random(shape, np.float32)
    yield from islice(iterate_other_images(sample, data, rng), _DATASET_PROBE_COUNT)
    yield from (1 - sample.image, np.zeros(shape, np.float32), np.ones(shape, np.float32))
    while True:
        yield np.broadcast_to(rng.random((shape[0], 1, 1), np.float32), shape)

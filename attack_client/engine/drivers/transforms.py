"""The driver of attacks that query a finite set of transforms of each image. It needs only labels."""

from dataclasses import replace
from functools import partial

import numpy as np

from attack_client.data import Dataset
from attack_client.engine.candidates import MAX_VERIFICATIONS, Candidate
from attack_client.engine.config import AttackConfig
from attack_client.engine.contract import Step
from attack_client.engine.drivers.constant_model import probe_for_other_label
from attack_client.engine.drivers.sample_loop import SampleLoop
from attack_client.engine.endpoints import Endpoints
from attack_client.engine.quantization import quantize_uint8
from attack_client.engine.result import SampleResult, Status, StopReason
from attack_client.engine.sample_queue import SampleQueue
from attack_client.engine.sample_state import SampleAssignment, SampleState
from attack_client.engine.transform_contract import TransformSet
from zoogate.arrays import Floats
from zoogate.tensors import REJECTED_LABEL

# A search's request has at most this fraction of its earlier queries, which bounds the queries after a success.
_BATCH_GROWTH = 0.25
_FLOAT32_TOLERANCE = 1e-3  # For interpolation at float32 coordinates. It is a quarter of an 8-bit level.


class TransformSample(SampleState):
    """A sample whose candidates are transforms. A candidate's `stage` is the name of its transform."""

    def __init__(self, transform_set: TransformSet, config: AttackConfig, assignment: SampleAssignment) -> None:
        """Start the state of one sample, whose candidates are the transforms of `transform_set`."""
        super().__init__(config, assignment)
        self._transform_set = transform_set
        self._error_indices: list[int] = []  # Of the transforms whose prediction is not the label.

    def check_clean_image(self) -> Step[StopReason | None]:
        """Classify the clean image. Return why it is not to be attacked, or None if it is.

        An exhaustive set is queried for a misclassified image too, since its accuracies cover all images.
        """
        stop = yield from super().check_clean_image()
        if stop == StopReason.MISCLASSIFIED and self._transform_set.is_exhaustive:
            yield from self.query_transforms()
        return stop

    def query_transforms(self) -> Step[StopReason]:
        """Query the transforms in order: all of an exhaustive set, and otherwise until an example is verified.

        It records the misclassified ones. Return END once all are queried; before that, EXAMPLE or the budget's reason.
        """
        transform_set, counts = self._transform_set, self.budget.counts
        while counts.attack < len(transform_set.transforms):
            if self.example is not None and not transform_set.is_exhaustive:
                return StopReason.EXAMPLE
            row_count = min(self.config.max_rows_per_query, self.budget.remaining_queries)
            if row_count < 1:
                return self.budget.get_stop_reason(1)
            if not transform_set.is_exhaustive:
                row_count = min(row_count, 1 + int(_BATCH_GROWTH * counts.attack))
            start = counts.attack
            points = self._apply_transforms(start, row_count)
            result = yield points
            self.record_query(points, replace(result, adversarial=np.zeros(len(points), bool)))
            self.feedback.record_labels(result.labels)
            is_error = (result.labels != self.criterion.label) & (result.labels != REJECTED_LABEL)
            self._error_indices += (start + np.flatnonzero(is_error)).tolist()
            if not transform_set.is_exhaustive:
                for row in np.flatnonzero(result.adversarial).tolist():
                    self._add_candidate(start + row, points[row])
                yield from self.verify_candidates(attack_ended=False)
        return StopReason.END

    def verify_errors(self) -> Step[None]:
        """Verify at most MAX_VERIFICATIONS misclassified transforms of an exhaustive set, until one passes.

        The smallest comes first; on a stochastic model the largest, which is the most likely to repeat.
        """
        sizes = {index: self._transform_set.transforms[index].size for index in self._error_indices}
        for index in sorted(sizes, key=sizes.__getitem__, reverse=self.config.model.random)[:MAX_VERIFICATIONS]:
            if self.example is None:
                self._add_candidate(index, self._apply_transforms(index, 1)[0])
                yield from self.verify_candidates(attack_ended=True)

    def _apply_transforms(self, start: int, count: int) -> Floats:
        """Return up to `count` transformed images, from the transform at index `start`, as they are sent."""
        transforms = self._transform_set.transforms[start : start + count]
        points = self._transform_set.apply_transforms(self.index, self.image, transforms)
        return quantize_uint8(points) if self.threat.is_uint8 else points

    def _add_candidate(self, index: int, pixels: Floats) -> None:
        """Offer `pixels`, the result of the transform at `index`, for verification. Smaller transforms rank higher."""
        name, size, _ = self._transform_set.transforms[index]
        self.candidates.add_candidate(Candidate(pixels, size, index + 1, name), -size)

    def compute_allowed_distance(self, candidate: Candidate) -> float | None:
        """Return the size of the candidate's transform, if that is allowed and its reference image matches the pixels.

        Otherwise return None, and set the sample's inconclusive reason to OUTSIDE.
        """
        transform = next(transform for transform in self._transform_set.transforms if transform.name == candidate.stage)
        reference = self._transform_set.compute_reference(self.index, self.image, transform)
        tolerance = _FLOAT32_TOLERANCE + self.threat.is_uint8 * 0.5 / 255
        if reference is not None and np.abs(candidate.pixels - reference).max() <= tolerance:
            return transform.size
        self.inconclusive_reason = StopReason.OUTSIDE
        return None

    def build_result(self, stop: str) -> SampleResult:
        """Return the sample's result, with the name of its successful transform.

        For an exhaustive set, it is unfinished unless every transform was queried, and lists the misclassified
        transforms only if none was rejected.
        """
        result = super().build_result(stop)
        result = replace(result, transform=result.stage, stage=None)
        if not self._transform_set.is_exhaustive:
            return result
        if result.queries < len(self._transform_set.transforms) and stop != StopReason.REFUSED:
            return replace(result, status=Status.UNFINISHED, stop=StopReason.BUDGET)
        if result.refused_queries:
            return result
        error_names = (self._transform_set.transforms[index].name for index in self._error_indices)
        return replace(result, corruption_errors=tuple(error_names))


def run_transform_attack(endpoints: Endpoints, queue: SampleQueue, transform_set: TransformSet) -> None:
    """Query `transform_set` for every sample of `queue`."""
    attack = partial(_attack_sample, queue.data, transform_set.is_exhaustive)
    SampleLoop(queue.config, endpoints, queue, attack, partial(TransformSample, transform_set)).run_until_done()


def _attack_sample(data: Dataset, is_exhaustive: bool, sample: SampleState) -> Step[str]:
    """Query the transforms of a correctly classified image, and check that a survivor's model is not constant.

    Return the stop reason of `query_transforms`, or BUDGET if that check runs out of queries.
    """
    assert isinstance(sample, TransformSample)
    stop = yield from sample.query_transforms()
    if is_exhaustive:
        yield from sample.verify_errors()
    return (yield from probe_for_other_label(sample, data, stop))

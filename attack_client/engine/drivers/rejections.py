"""Replaces an attack whose query a detector rejected, and decides whether the run's result is still conclusive."""

import sys
from collections.abc import Callable

from attack_client.engine.contract import RejectionFallback, RejectionState, Search, Task
from attack_client.engine.result import Diagnosis
from attack_client.engine.sample_state import SampleState
from attack_client.engine.threat_model import QueryResult
from zoogate.arrays import Floats
from zoogate.tensors import REJECTED_LABEL


class RejectionHandler:
    """Follows the attack's own queries in one run on one sample. It never handles a rejected verification."""

    def __init__(self, sample: SampleState) -> None:
        """Start a run of `sample` at its current query count, with no rejections and no fallback."""
        self._sample, self._first_query = sample, sample.budget.counts.attack
        self._fallback: RejectionFallback | None = None
        self._state: RejectionState | None = None
        self._rejected_count = 0
        self.is_fallback_due = self.has_started_fallback = False

    @property
    def max_query_budget(self) -> int:
        """The sample's remaining queries once a fallback has started, and unlimited before that.

        A fallback must query its last candidate before they run out.
        """
        return self._sample.budget.remaining_queries if self.has_started_fallback else sys.maxsize

    def set_fallback(self, fallback: RejectionFallback) -> None:
        """Set the attack that takes over after the first rejected query."""
        self._fallback = fallback

    def record_rejections(self, points: Floats, result: QueryResult, rejected_count: int) -> None:
        """Count the `rejected_count` rejections in `result`. With a fallback set, the first call makes that due.

        The fallback gets the sample's last rejected example, or else the first rejected row of `points`.
        """
        self._rejected_count += rejected_count
        if self._fallback and not self._state:
            rejected_point = self._sample.rejected_example  # Such as one that an earlier stage found by gradients.
            if rejected_point is None:
                rejected_point = points[(result.labels == REJECTED_LABEL).argmax()].copy()
            self._state = RejectionState(rejected_point, self._sample.budget.counts.attack - self._first_query)
            self.is_fallback_due = True

    def start_fallback(self) -> Callable[[Task], Search]:
        """Return the attack that continues the run, once `is_fallback_due`.

        It marks the fallback as started, and records the diagnosis REJECTED_QUERIES.
        """
        fallback, state = self._fallback, self._state
        assert fallback and state
        self.is_fallback_due, self.has_started_fallback = False, True
        self._sample.record_diagnosis(Diagnosis.REJECTED_QUERIES)
        return lambda task: fallback(task, state)

    def finish_run(self, has_succeeded: bool) -> None:
        """Mark the run's rejections as handled, if it has a fallback and has succeeded or was conclusive."""
        if self._state and (has_succeeded or self._state.is_conclusive):
            self._sample.handled_rejection_count += self._rejected_count

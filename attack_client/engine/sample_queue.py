"""The queue of samples to attack. It reserves each sample's queries and memory, and collects the results."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from threading import Condition
from typing import Protocol

from attack_client.data import Dataset
from attack_client.engine.caches import StudyCaches
from attack_client.engine.config import AttackConfig
from attack_client.engine.query_budget import compute_check_cost, compute_max_cost
from attack_client.engine.result import SampleResult, Status, StopReason
from attack_client.engine.sample_state import SampleAssignment
from zoogate.arrays import Floats
from zoogate.host_memory import read_host_memory_bytes

_MAX_HOST_BYTES = 8 * 2**30


class ResultListener(Protocol):
    """Called by one thread at a time."""

    def record_clean_check(self, is_correct: bool, prediction: int | None) -> None:
        """Receive a sample's predicted label and whether it is correct, before its attack starts.

        If a detector rejected the clean image, `prediction` is None and `is_correct` is true.
        """

    def record_result(self, result: SampleResult, image: Floats, example: Floats | None) -> None:
        """Receive a sample's result, its clean `image`, and its verified `example` if it has one."""


class SampleSource(Protocol):
    """What a driver needs of the queue. A worker process has a proxy."""

    def take_samples(self, max_count: int, wait: bool = False) -> list[SampleAssignment]: ...

    def record_clean_check(self, is_correct: bool, prediction: int | None) -> None: ...

    def record_result(self, result: SampleResult, example: Floats | None) -> None: ...


def get_host_memory_limit() -> int:
    """Return the bytes that the samples in flight may hold: an eighth of the memory, and at most 8 GiB."""
    return min(read_host_memory_bytes() // 8, _MAX_HOST_BYTES)


class SampleQueue:
    """A sample starts only once its maximum cost is reserved, so a budget that runs out wastes one sample's work.

    That last sample runs alone, on the remaining budget. The queue is thread-safe.
    """

    def __init__(
        self,
        config: AttackConfig,
        data: Dataset,
        sample_indices: Iterable[int],
        fetch_remaining_budget: Callable[[], int],
        listener: ResultListener,
        caches: StudyCaches,
        sample_budgets: Sequence[int] = (),
    ) -> None:
        """Queue the samples of `data` at `sample_indices`, and fetch the key's remaining budget.

        `listener` receives each result. `sample_budgets` has the victim's remaining queries for each sample, if the key
        is in a challenge.
        """
        self.config, self.data, self.caches = config, data, caches
        self.max_in_flight = max(get_host_memory_limit() // config.bytes_per_sample, 1)
        self._pending_indices, self._listener = deque(sample_indices), listener
        self._fetch_remaining_budget, self._unreserved_queries = fetch_remaining_budget, fetch_remaining_budget()
        self._max_cost = compute_max_cost(config)
        self._sample_max_costs = [budget + config.max_surrogate_queries for budget in sample_budgets]
        if sample_budgets:
            self._max_cost = min(self._max_cost, max(self._sample_max_costs))
        self._reservations: dict[int, int] = {}  # By sample in flight.
        self._images: dict[int, Floats] = {}
        self._changed = Condition()

    def __len__(self) -> int:
        """Return how many samples have not started."""
        return len(self._pending_indices)

    def take_samples(self, max_count: int, wait: bool = False) -> list[SampleAssignment]:
        """Return up to `max_count` new samples. With `wait`, an empty list means that no more will come.

        Each sample reserves queries from the key's budget. If that is spent, the pending samples are cancelled.
        """
        reservations: dict[int, int] = {}
        with self._changed:
            if wait:
                self._changed.wait_for(lambda: self._can_start(min(max_count, len(self))) or not len(self))
            if len(self) and self._unreserved_queries < self._max_cost and not self._reservations:
                self._unreserved_queries = self._fetch_remaining_budget()  # The key may have been topped up.
                if self._unreserved_queries <= 2 * compute_check_cost(self.config):
                    self.cancel_pending_samples()
            while len(self) and len(reservations) < max_count and self._can_start(1):
                index = self._pending_indices.popleft()
                reservations[index] = self._reservations[index] = min(
                    self._get_max_cost(index), self._unreserved_queries
                )
                self._unreserved_queries -= reservations[index]
            if reservations and not len(self):
                self._changed.notify_all()
        return [self._load_sample(index, reserved_queries) for index, reserved_queries in reservations.items()]

    def record_clean_check(self, is_correct: bool, prediction: int | None) -> None:
        """Pass the outcome of a sample's clean check to the listener, which may raise for a model at chance level."""
        with self._changed:
            self._listener.record_clean_check(is_correct, prediction)

    def record_result(self, result: SampleResult, example: Floats | None) -> None:
        """Release the sample's reservation, and pass its result on. A spent budget drops the pending samples."""
        spent_queries = result.queries + result.check_queries + result.surrogate_queries
        with self._changed:
            reserved_queries = self._reservations.pop(result.sample)
            self._unreserved_queries += reserved_queries - spent_queries
            if result.stop == StopReason.BUDGET:
                if not self._is_sample_budget_spent(result.sample, reserved_queries, spent_queries):
                    self._pending_indices.clear()
                elif result.clean_prediction is not None:  # Without its clean check, a row cannot be final.
                    status = Status.BROKEN if result.success else Status.UNFINISHED
                    result = replace(result, status=status, stop=StopReason.SAMPLE_BUDGET)
            self._changed.notify_all()
            self._listener.record_result(result, self._images.pop(result.sample), example)

    def cancel_pending_samples(self) -> None:
        """Drop the samples that have not started, and wake every thread that waits for one."""
        with self._changed:
            self._pending_indices.clear()
            self._changed.notify_all()

    def _get_max_cost(self, index: int) -> int:
        """Return the most queries that sample `index` can cost, within its own budget in a challenge."""
        return min(self._max_cost, self._sample_max_costs[index]) if self._sample_max_costs else self._max_cost

    def _is_sample_budget_spent(self, index: int, reserved_queries: int, spent_queries: int) -> bool:
        """Return whether the sample's own budget stopped it: the key's budget covers all that it could have spent."""
        if not self._sample_max_costs or reserved_queries < self._get_max_cost(index):
            return False
        return self._fetch_remaining_budget() >= reserved_queries - spent_queries

    def _can_start(self, sample_count: int) -> bool:
        """Return whether there is memory for `sample_count` more samples, and budget for at least one.

        It is always true while no sample is in flight.
        """
        has_memory = len(self._reservations) + sample_count <= self.max_in_flight
        return not self._reservations or (has_memory and self._unreserved_queries >= self._max_cost)

    def _load_sample(self, index: int, reserved_queries: int) -> SampleAssignment:
        """Read the image, the label and any cached clean predictions of sample `index`."""
        image = self._images[index] = self.data.read_image(index)
        cached_predictions = self.caches.predictions.get_predictions(index, image) if self.caches.predictions else None
        return SampleAssignment(index, image, self.data.get_label(index), reserved_queries, cached_predictions)

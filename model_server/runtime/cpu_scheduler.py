"""Shares the CPU between keys, across all models: the key with the least recent usage runs first.

Preemption is cooperative. A batch pauses, or stops if it is cancelled, between two passes of a network.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from threading import Event, Lock

from model_server.request_context import RequestCancelled, RequestContext

_USAGE_HALF_LIFE_SECONDS = 2
_TIME_SLICE_SECONDS = 0.05
# A request's CPU time is weighted by 1 plus its age in seconds. With equal weights, a short request next to a long one
# would get half the CPU, and take more than twice its usual time.
_MAX_USAGE_WEIGHT = 4
# A paused batch keeps its activations, so the started batches are limited, in multiples of the slot count: those of one
# key, those of all keys, and those of all keys when a key starts its first.
_MAX_STARTED_PER_KEY, _MAX_STARTED, _MAX_STARTED_FOR_FIRST_BATCH = 2, 3, 4


@dataclass(slots=True, eq=False)
class _Batch:
    """One call of `run_batch`. It is scheduled while it may run, and started once it has been scheduled."""

    scheduler: CpuScheduler
    requests: Sequence[RequestContext]
    key_name: str
    is_preemptible: bool
    is_started: bool = False
    is_scheduled: bool = False
    running_since: float | None = None  # The time up to which its usage is recorded. None while it waits.
    wakeup: Event | None = None


_current_batch: ContextVar[_Batch | None] = ContextVar("current_batch", default=None)


def yield_cpu() -> None:
    """Block this thread's batch while other keys have priority; do nothing outside `CpuScheduler.run_batch`.

    Raise RequestCancelled if all of the batch's requests are cancelled.
    """
    batch = _current_batch.get()
    if batch:
        batch.scheduler.wait_until_scheduled(batch)


class CpuScheduler:
    """Decides which batches run, by their API keys' recent CPU time. A slot is the capacity for one running batch."""

    def __init__(self, slot_count: int) -> None:
        """Start with no batches and no usage. Batches are paused only while there are more than `slot_count`."""
        self._slot_count = slot_count
        self._batches: list[_Batch] = []  # In order of arrival.
        self._usage: dict[str, tuple[float, float]] = {}  # By key: weighted seconds, and the time of that value.
        self._schedule_time = 0.0
        self._lock = Lock()

    def run_batch[Result](
        self, compute: Callable[[], Result], requests: Sequence[RequestContext], is_preemptible: bool
    ) -> Result:
        """Return `compute()`, run on this thread, and add its time to the usage of the key of `requests[0]`.

        Only a preemptible batch waits, at its start and in `yield_cpu`. A wait or a `yield_cpu` raises RequestCancelled
        once all `requests` are cancelled.
        """
        batch = _Batch(self, requests, requests[0].key_name, is_preemptible)
        with self._lock:
            self._batches.append(batch)
            self._schedule_batches(time.monotonic())
        token = _current_batch.set(batch)
        try:
            if not batch.is_scheduled:
                self.wait_until_scheduled(batch)
            return compute()
        finally:
            _current_batch.reset(token)
            with self._lock:
                now = time.monotonic()
                self._record_usage(batch, now)
                self._batches.remove(batch)
                self._schedule_batches(now)

    def wait_until_scheduled(self, batch: _Batch) -> None:
        """Block until `batch` may run. Raise RequestCancelled once all of its requests are cancelled."""
        while not all(request.is_cancelled() for request in batch.requests):
            with self._lock:
                now = time.monotonic()
                if now >= self._schedule_time + _TIME_SLICE_SECONDS:
                    self._schedule_batches(now)
                if batch.is_scheduled:
                    return
                self._record_usage(batch, now)
                wakeup = Event()
                batch.running_since, batch.wakeup = None, wakeup
            wakeup.wait(_TIME_SLICE_SECONDS)
        raise RequestCancelled

    def _schedule_batches(self, now: float) -> None:
        """Give the slots to the batches of the keys with the least usage, and mark the others to pause.

        Non-preemptible batches always run, and the key with the least usage may exceed the slot count.
        """
        self._schedule_time = now
        if len(self._batches) <= self._slot_count:
            for batch in self._batches:
                _resume_batch(batch, now)
            return
        for batch in self._batches:
            self._record_usage(batch, now)
        batches = sorted(self._batches, key=lambda batch: (self._get_usage(batch.key_name, now), batch.key_name))
        started_counts = Counter(batch.key_name for batch in batches if batch.is_started and batch.is_preemptible)
        scheduled_count = 0
        for batch in batches:
            # The first key may exceed the slots, so that a model that is loading does not block its other models.
            has_slot = scheduled_count < self._slot_count or batch.key_name == batches[0].key_name
            if batch.is_preemptible and not (has_slot and self._try_start_batch(batch, started_counts)):
                batch.is_scheduled = False
            else:
                _resume_batch(batch, now)
                scheduled_count += 1

    def _try_start_batch(self, batch: _Batch, started_counts: Counter[str]) -> bool:
        """Return whether `batch` has started, or the limits on started batches, per key and in total, let it start.

        In the second case, add it to `started_counts`, the number of started preemptible batches by key.
        """
        if batch.is_started:
            return True
        key_count = started_counts[batch.key_name]
        max_total = (_MAX_STARTED if key_count else _MAX_STARTED_FOR_FIRST_BATCH) * self._slot_count
        if key_count >= _MAX_STARTED_PER_KEY * self._slot_count or started_counts.total() >= max_total:
            return False
        started_counts[batch.key_name] += 1
        return True

    def _record_usage(self, batch: _Batch, now: float) -> None:
        """Add the seconds that `batch` has run since the last call to its key's usage, weighted by request age."""
        if batch.running_since is not None:
            weight = min(1 + now - batch.requests[0].start_time, _MAX_USAGE_WEIGHT)
            usage = self._get_usage(batch.key_name, now) + weight * (now - batch.running_since)
            self._usage[batch.key_name], batch.running_since = (usage, now), now

    def _get_usage(self, key_name: str, now: float) -> float:
        """Return the key's weighted CPU seconds, decayed to the time `now`."""
        usage, usage_time = self._usage.get(key_name, (0.0, now))
        decay: float = 0.5 ** ((now - usage_time) / _USAGE_HALF_LIFE_SECONDS)
        return usage * decay


def _resume_batch(batch: _Batch, now: float) -> None:
    """Mark `batch` as scheduled from `now`, and wake its thread if it is waiting."""
    batch.is_scheduled = batch.is_started = True
    if batch.running_since is None:
        batch.running_since = now
        if batch.wakeup:
            batch.wakeup.set()

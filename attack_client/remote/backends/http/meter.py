"""Counts the requests to one HTTP endpoint, and enforces its concurrency limit, its rate and its query cap."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from threading import Lock
from typing import NamedTuple

from attack_client.remote.backends.external import create_cap_error
from attack_client.remote.backends.http.limits import HttpLimits
from attack_client.remote.backends.http.usage_file import RequestCounts, UsageFile, UsageRecord


@dataclass(frozen=True)
class HttpUsage:
    """What one connection has sent. In a resumed run, `remaining` also accounts for the earlier attempts."""

    spent: int
    budget: int
    remaining: int
    requests: int
    retries: int


class Delay(NamedTuple):
    seconds: float
    is_pause: bool  # The server asked for it. Otherwise `rate` requires it.


class RequestMeter:
    """Counts requests, and enforces the limits on them.

    Thread-safe. While requests are tracked in a file, the limits hold across all processes that use the file.
    """

    def __init__(self, limits: HttpLimits) -> None:
        """Start with zero counts, no usage file, and `limits.concurrency` free request slots."""
        self._limits, self._lock = limits, Lock()
        self._connection_counts = RequestCounts()
        self._untracked_record = UsageRecord()  # What no file has counted yet.
        self._file: UsageFile | None = None
        self._free_slots = SimpleQueue[int]()
        for slot in range(limits.concurrency):
            self._free_slots.put(slot)

    @contextmanager
    def track_requests(self, path: Path, has_workers: bool) -> Iterator[None]:
        """Return a context in which requests are counted in the file `path`, which also gains those counted in memory.

        With `has_workers`, other processes share the concurrency limit. After an exception the file stays in use,
        because the requests that were already queued are still sent.
        """
        if self._file and self._file.path == path and path.exists():
            yield
            return
        self._switch_file(UsageFile(path, self._limits.concurrency if has_workers else 0))
        yield
        self._switch_file(None)

    @contextmanager
    def acquire_slot(self) -> Iterator[None]:
        """Wait until fewer than `concurrency` requests are in flight, and hold a slot for one more."""
        slot = self._free_slots.get()
        try:
            file = self._file
            with file.lock_slot(slot) if file and file.has_slots else nullcontext():
                yield
        finally:
            self._free_slots.put(slot)

    def admit_request(self, cost: RequestCounts) -> Delay | None:
        """Add `cost` to the counts and return None if a request may be sent now; or else return how long to wait.

        After a delay, call it again. Raise BudgetSpent if `cost` would exceed `max_queries`.
        """
        with self._lock, self._update_record() as record:
            if cost.queries > self._count_remaining_queries(record):
                raise create_cap_error(self._limits.max_queries)
            now = time.time()
            if now < record.paused_until:
                return Delay(record.paused_until - now, is_pause=True)
            record.last_request_time = min(record.last_request_time, now)  # The clock may have been set back.
            rate_delay = record.last_request_time + 1 / self._limits.rate - now
            if rate_delay > 0:
                return Delay(rate_delay, is_pause=False)
            record.last_request_time = now
            record.add_counts(cost)
            self._connection_counts.add_counts(cost)
            return None

    def refund_request(self, cost: RequestCounts) -> None:
        """Undo the count of a request that was never sent, because no connection could be opened."""
        with self._lock, self._update_record() as record:
            record.add_counts(cost, sign=-1)
            self._connection_counts.add_counts(cost, sign=-1)

    def pause_requests(self, seconds: float) -> None:
        """Admit no request, from any thread or process, for `seconds`."""
        with self._lock, self._update_record() as record:
            record.paused_until = max(record.paused_until, time.time() + seconds)

    def get_usage(self) -> HttpUsage:
        """Return what this connection has sent, and the queries that remain under the cap."""
        with self._lock, self._update_record() as record:
            counts, remaining = self._connection_counts, self._count_remaining_queries(record)
            return HttpUsage(counts.queries, self._limits.max_queries, remaining, counts.requests, counts.retries)

    def _count_remaining_queries(self, record: UsageRecord) -> int:
        """Return the queries left under `max_queries`, which caps both this connection and the run in `record`."""
        return max(self._limits.max_queries - max(record.queries, self._connection_counts.queries), 0)

    def _update_record(self) -> AbstractContextManager[UsageRecord]:
        """Return a context that yields the usage record to modify: the file's, or else the one in memory."""
        return self._file.update_record() if self._file else nullcontext(self._untracked_record)

    def _switch_file(self, file: UsageFile | None) -> None:
        """Count in `file` from now on, or in memory if it is None.

        The counts in memory move into the file, and the times of the rate limit and the pause carry over.
        """
        with self._lock:
            with self._update_record() as previous:
                last_request_time, paused_until = previous.last_request_time, previous.paused_until
            untracked_record = self._untracked_record
            with file.update_record() if file else nullcontext(UsageRecord()) as record:
                record.add_counts(untracked_record)
                record.last_request_time = max(record.last_request_time, last_request_time)
                record.paused_until = max(record.paused_until, paused_until)
            self._file, self._untracked_record = file, UsageRecord() if file else record

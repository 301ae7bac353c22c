"""Admission control: per-key limits that stop one key from exhausting the server's threads and memory."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from threading import Lock

from zoogate.errors import RateLimitError
from zoogate.limits import MAX_BYTES_PER_KEY, MAX_REQUESTS_PER_KEY

HANDLER_THREAD_COUNT = 512  # Most of them wait in a DynamicBatcher, which merges their requests.

_OVERLOAD_THRESHOLD = HANDLER_THREAD_COUNT // 2  # Requests in flight, over all keys.
_MAX_REQUESTS_PER_KEY_IN_OVERLOAD = 2
_MAX_STREAMS = HANDLER_THREAD_COUNT * 3 // 4
_RETRY_DELAY_SECONDS = 0.1
_MAX_BYTES_PER_GPU = 2**30  # 4 requests of 64 MiB in flight, for each of 4 processes.


def get_max_key_bytes(gpu_count: int) -> int:
    """Return a key's limit in bytes, which applies separately to its shared memory and to its outputs in flight.

    It is 1 GiB for each GPU, and at least `MAX_BYTES_PER_KEY`.
    """
    return max(MAX_BYTES_PER_KEY, gpu_count * _MAX_BYTES_PER_GPU)


def _get_key_limit(in_flight_count: int) -> int:
    """Return how many requests one key may have in flight while the server has `in_flight_count` over all keys.

    It is `MAX_REQUESTS_PER_KEY`, and drops to 2 once half of the handler threads are in use.
    """
    return _MAX_REQUESTS_PER_KEY_IN_OVERLOAD if in_flight_count >= _OVERLOAD_THRESHOLD else MAX_REQUESTS_PER_KEY


@dataclass(slots=True)
class _Permit:
    """Adds `amount` to the key's total within its block. It is a class because `contextmanager` is slower."""

    lock: Lock
    totals: dict[str, int]
    key_name: str
    amount: int
    limit: int
    unit: str
    code: str = "concurrency_limit_exceeded"

    def __enter__(self) -> None:
        """Add `amount` to the key's total, or raise RateLimitError if that would exceed `limit`."""
        with self.lock:
            total = self.totals.get(self.key_name, 0) + self.amount
            if total > self.limit:
                raise RateLimitError(
                    f"the key {self.key_name!r} is limited to {self.limit:,} {self.unit} in flight.",
                    _RETRY_DELAY_SECONDS,
                    code=self.code,
                    hint="Retry after a response arrives.",
                )
            self.totals[self.key_name] = total

    def __exit__(self, *_: object) -> None:
        """Subtract the permit's amount from its key's total, and drop a total of zero."""
        with self.lock:
            total = self.totals.pop(self.key_name, 0) - self.amount
            if total:
                self.totals[self.key_name] = total


class AdmissionController:
    """Counts each key's requests or streams, and bytes, in flight. Over a limit it rejects at once, and never waits."""

    def __init__(self, max_bytes_per_key: int = MAX_BYTES_PER_KEY) -> None:
        """Start with no requests in flight. A key's requests may total `max_bytes_per_key` bytes."""
        self._max_bytes_per_key = max_bytes_per_key
        self._request_counts: dict[str, int] = {}
        self._byte_counts: dict[str, int] = {}
        self._lock = Lock()

    def get_in_flight_count(self) -> int:
        """Return the number of requests in flight, over all keys."""
        with self._lock:
            return sum(self._request_counts.values())

    def admit_request(self, key_name: str) -> AbstractContextManager[None]:
        """Return a context that counts one request in flight. Entering it over the limit raises RateLimitError."""
        limit = _get_key_limit(self.get_in_flight_count())
        return _Permit(self._lock, self._request_counts, key_name, 1, limit, "requests")

    def admit_stream(self, key_name: str) -> AbstractContextManager[None]:
        """Return a context that counts one stream of `key_name`. Entering it raises RateLimitError at the limit.

        The limit is zero from `_MAX_STREAMS` streams on, so that the other threads stay free to reject streams.
        """
        stream_count = self.get_in_flight_count()
        limit = _get_key_limit(stream_count) if stream_count < _MAX_STREAMS else 0
        return _Permit(self._lock, self._request_counts, key_name, 1, limit, "streams", "stream_limit_exceeded")

    def admit_bytes(self, key_name: str, byte_count: int) -> AbstractContextManager[None]:
        """Return a context that counts `byte_count` request bytes of `key_name`.

        Entering it raises RateLimitError if the key would exceed its limit.
        """
        return _Permit(self._lock, self._byte_counts, key_name, byte_count, self._max_bytes_per_key, "request bytes")

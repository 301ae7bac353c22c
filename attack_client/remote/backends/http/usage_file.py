"""http_usage.json: the requests that a run or a study has sent to an HTTP endpoint, in all attempts and processes."""

import fcntl
import json
import os
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from zoogate.errors import InvalidInput

_FILE_STEM = "http_usage"
_RECORD_BYTES = 256  # Every write has this size, so one system call replaces the record.


@dataclass
class RequestCounts:
    """Totals of what was sent to an endpoint. The field names are stored keys."""

    requests: int = 0  # Metadata requests, probes and retries included.
    queries: int = 0  # The images in those requests.
    retries: int = 0  # The requests that repeated an earlier one.

    def add_counts(self, other: RequestCounts, sign: int = 1) -> None:
        """Add each count of `other` to this object's, or subtract it if `sign` is -1."""
        self.requests += sign * other.requests
        self.queries += sign * other.queries
        self.retries += sign * other.retries


@dataclass
class UsageRecord(RequestCounts):
    """The counts, with the state of the rate limit and of a pause, as Unix times that all processes share."""

    last_request_time: float = 0
    paused_until: float = 0  # From the latest 429 response or Retry-After header.


_RECORD_ADAPTER = TypeAdapter(UsageRecord)


class UsageFile:
    """The stored `UsageRecord` of one endpoint, and a lock file for each slot, which is one concurrent request.

    A process that is killed releases its locks.
    """

    def __init__(self, path: Path, slot_count: int) -> None:
        """Open or create the usage file at `path`, and a lock file for each of `slot_count` request slots.

        `slot_count` is 0 if only one process sends requests.
        """
        self.path, self.has_slots = path, slot_count > 0
        lock_directory = path.with_name(f".{path.stem}.locks")
        if self.has_slots:
            lock_directory.mkdir(exist_ok=True)
        paths = [path, *(lock_directory / str(slot) for slot in range(slot_count))]
        descriptors = [os.open(file_path, os.O_RDWR | os.O_CREAT, 0o666) for file_path in paths]
        self._record_descriptor, *self._slot_descriptors = descriptors
        for descriptor in descriptors:  # A request can still hold its slot after the run has ended.
            weakref.finalize(self, os.close, descriptor)

    @contextmanager
    def update_record(self) -> Iterator[UsageRecord]:
        """Yield the record under a lock between processes, and then store it. Threads need a lock of their own."""
        with _lock_file(self._record_descriptor):
            record = _parse_record(os.pread(self._record_descriptor, _RECORD_BYTES, 0), self.path)
            yield record
            os.pwrite(self._record_descriptor, json.dumps(vars(record)).encode().ljust(_RECORD_BYTES), 0)

    def lock_slot(self, slot: int) -> AbstractContextManager[None]:
        """Return the context that waits until no other process has a request in flight in `slot`, and holds it."""
        return _lock_file(self._slot_descriptors[slot])


def get_usage_path(directory: Path, endpoint_hash: str | None) -> Path:
    """Return the file of a run, which has one endpoint, or with `endpoint_hash` that of one endpoint of a study."""
    return directory / (f"{_FILE_STEM}-{endpoint_hash}.json" if endpoint_hash else f"{_FILE_STEM}.json")


def read_request_counts(directory: Path) -> RequestCounts:
    """Return the sum over all HTTP endpoints of the run or study in `directory`."""
    counts = RequestCounts()
    for path in directory.glob(f"{_FILE_STEM}*.json"):
        counts.add_counts(_parse_record(path.read_bytes(), path))
    return counts


def _parse_record(content: bytes, path: Path) -> UsageRecord:
    """Return the JSON record in `content`, or zeros if it is empty. Raise InvalidInput, naming `path`, if damaged."""
    try:
        return _RECORD_ADAPTER.validate_json(content or b"{}")
    except ValidationError:
        raise InvalidInput(
            f"{path} is damaged, so the number of queries that were sent is unknown.",
            code="file_damaged",
            value=path,
            hint='Replace its content with that number, as in {"queries": 1200}, or delete it to count from zero.',
        ) from None


@contextmanager
def _lock_file(descriptor: int) -> Iterator[None]:
    """Hold an exclusive lock between processes on the open file `descriptor`, waiting until it is free."""
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)

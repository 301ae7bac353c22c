"""Per-minute counters of rejections and detector results, in the table `tallies`.

These events cost the client nothing, so they are buffered: a client must not be able to force a write for each.
"""

import logging
from collections import Counter
from contextlib import suppress
from threading import Event, Lock, Thread
from typing import NamedTuple

from model_server.ledger.database import LedgerUnavailableError
from model_server.ledger.schema import MINUTE, tallies
from model_server.ledger.store import Ledger, get_timestamp
from zoogate.errors import RateLimitError

log = logging.getLogger(__name__)

# The stored kinds for images that the detector inspected, and flagged. Any other kind is a rejection's reason.
INSPECTED_KIND = "watched"
NEAR_DUPLICATE_KIND = "alike"
DETECTOR_KINDS = (INSPECTED_KIND, NEAR_DUPLICATE_KIND)

_FLUSH_INTERVAL_SECONDS = 0.2


class _CounterId(NamedTuple):
    """The primary key of `tallies`, in column order."""

    key_name: str
    minute: int
    model: str
    access: str
    kind: str


class EventCounters:
    def __init__(self, ledger: Ledger) -> None:
        """Start the thread that periodically writes the pending counts to `ledger`."""
        self._database = ledger.database
        self._lock = Lock()
        self._closed = Event()
        self._pending_counts = Counter[_CounterId]()
        self._flush_thread = Thread(target=self._flush_periodically, daemon=True)
        self._flush_thread.start()

    def increment_count(self, key_name: str, model: str, access: str, kind: str, count: int = 1) -> None:
        """Add `count` to the current minute's counter for these values. A background thread writes it later.

        `kind` is a rejection's reason, which counts requests, or one of `DETECTOR_KINDS`, which count images.
        """
        counter_id = _CounterId(key_name, get_timestamp() // MINUTE * MINUTE, model, access, kind)
        with self._lock:
            self._pending_counts[counter_id] += count

    def close(self) -> None:
        """Write the pending counts, and stop the background thread."""
        self._closed.set()
        self._flush_thread.join()

    def _flush_periodically(self) -> None:
        """Write the pending counts at every interval, and once more after `close`.

        This runs in the background thread.
        """
        is_closed = False
        while not is_closed:
            is_closed = self._closed.wait(_FLUSH_INTERVAL_SECONDS)
            with suppress(LedgerUnavailableError):  # The counts stay pending until the database is available.
                self._flush_counts()

    def _flush_counts(self) -> None:
        """Add the pending counts to the table `tallies`, and log the rejections other than rate limiting."""
        with self._lock:
            counts = self._pending_counts.copy()
        if not counts:
            return
        sorted_counts = sorted(counts.items())  # Rows are locked in this order, so that two replicas cannot deadlock.
        column_names = tallies.columns.keys()
        rows = [dict(zip(column_names, (*counter_id, count), strict=True)) for counter_id, count in sorted_counts]
        with self._database.begin_write() as connection:
            connection.execute_many(self._database.get_counter_upsert(tallies), rows)
        with self._lock:
            self._pending_counts -= counts
        for (key_name, _, model, _, kind), count in sorted_counts:
            if kind not in (*DETECTOR_KINDS, RateLimitError.reason):
                fields = {"key": key_name, "model": model, "reason": kind, "requests": count}
                log.info("refused", extra={"fields": fields})

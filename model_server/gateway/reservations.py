"""Reserves a request's cost and the bytes of its output while it is computed.

A request that does not fit with its key's other requests waits for them. Only the ledger rejects a request.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Condition

from model_server.ledger.charge_writer import Charge, ChargeWriter
from model_server.ledger.keys import refresh_key
from model_server.ledger.store import Key, Ledger
from model_server.request_context import RequestContext
from zoogate.chain import EntryKind

_POLL_INTERVAL_SECONDS = 0.25  # A waiting request checks for cancellation, and for a top-up, at this interval.
_MAX_UNCHECKED_QUERIES = 64  # The most that is computed before the ledger has checked the request id.


@dataclass(slots=True)
class _KeyReservations:
    """The sum of one key's reservations."""

    request_ids: set[str] = field(default_factory=set)
    query_count: int = 0
    output_bytes: int = 0
    spent_queries: int = 0  # The highest `spent` in this server's receipts.
    last_charge_time: float = 0


@dataclass(slots=True)
class Reservation:
    """The queries and output bytes that one request holds while it is computed. `kind` is its expected ledger entry."""

    charge: Charge
    kind: EntryKind
    query_count: int  # 0 for a replay.
    output_bytes: int
    spent_queries: int = 0  # `spent` in the receipt, once the request is charged.


class ReservationManager:
    def __init__(self, ledger: Ledger, charge_writer: ChargeWriter, max_output_bytes_per_key: int) -> None:
        """Start without reservations. A key's reserved outputs may total `max_output_bytes_per_key` bytes."""
        self._ledger = ledger
        self._charge_writer = charge_writer
        self._max_output_bytes_per_key = max_output_bytes_per_key
        self._reservations_by_key = defaultdict[str, _KeyReservations](_KeyReservations)
        self._condition = Condition()

    def acquire_reservation(
        self,
        charge: Charge,
        get_digest: Callable[[], str],
        output_bytes: int,
        context: RequestContext,
        needs_kind: bool = False,
    ) -> Reservation:
        """Wait until `charge` and `output_bytes` fit the key's limits, and reserve them until `release_reservation`.

        Raise the ledger's rejection, or RequestCancelled. A retry waits for the original request. A small request of a
        cached key is reserved as a new charge without a database read, unless the caller `needs_kind` to distinguish a
        replay. Its charge then makes every check.
        """
        key_read_time = -math.inf  # `charge.key` was read before the request's message, and can be stale.
        if charge.key.is_cached:
            if charge.query_count <= _MAX_UNCHECKED_QUERIES and not needs_kind:
                reservation = Reservation(charge, charge.kind, charge.query_count, output_bytes)
                if self._try_reserve(reservation, key_read_time, timeout=0):
                    return reservation
            charge.key = refresh_key(self._ledger, charge.key)
        while True:
            kind = self._charge_writer.check_charge(charge, get_digest)
            query_count = charge.query_count if kind == EntryKind.CHARGE else 0
            reservation = Reservation(charge, kind, query_count, output_bytes)
            if self._try_reserve(reservation, key_read_time, _POLL_INTERVAL_SECONDS):
                return reservation
            context.raise_if_cancelled()
            key_read_time = time.monotonic()
            charge.key = refresh_key(self._ledger, charge.key)

    def release_reservation(self, reservation: Reservation) -> None:
        """Free the request id, queries and output bytes of `reservation`, and wake all waiting requests.

        If the request was charged, also record the key's spent total and the time, so that no request is admitted on
        the basis of a stale `Key`.
        """
        with self._condition:
            reserved = self._reservations_by_key[reservation.charge.key.name]
            reserved.request_ids.remove(reservation.charge.request_id)
            reserved.query_count -= reservation.query_count
            reserved.output_bytes -= reservation.output_bytes
            if reservation.spent_queries:
                reserved.spent_queries = max(reserved.spent_queries, reservation.spent_queries)
                reserved.last_charge_time = time.monotonic()
            self._condition.notify_all()

    def _try_reserve(self, reservation: Reservation, key_read_time: float, timeout: float) -> bool:
        """Add `reservation` if it fits. Otherwise wait up to `timeout` seconds for a release, and return False."""
        charge = reservation.charge
        with self._condition:
            reserved = self._reservations_by_key[charge.key.name]
            if self._can_reserve(reserved, reservation, charge.key, key_read_time):
                reserved.request_ids.add(charge.request_id)
                reserved.query_count += reservation.query_count
                reserved.output_bytes += reservation.output_bytes
                return True
            if reserved.request_ids:
                self._condition.wait(timeout)
            return False

    def _can_reserve(
        self, reserved: _KeyReservations, reservation: Reservation, key: Key, key_read_time: float
    ) -> bool:
        """Return whether `reservation` fits beside the key's `reserved` ones: by id, output bytes, rate and budget.

        `key_read_time` is when `key` was read from the ledger, on the monotonic clock.
        """
        if reservation.charge.request_id in reserved.request_ids:
            return False
        if reserved.request_ids and reserved.output_bytes + reservation.output_bytes > self._max_output_bytes_per_key:
            return False
        if not reservation.query_count:
            return True
        if key.rate_limit and reserved.query_count > key.rate_limit:  # The ledger would reject it once computed.
            return False
        spent_queries = key.state.spent
        # A later read of the key overrides the receipts, because a restored database has a lower total.
        if key_read_time <= reserved.last_charge_time:
            spent_queries = max(spent_queries, reserved.spent_queries)
        return spent_queries + reserved.query_count + reservation.query_count <= key.state.budget

"""Charges requests to their keys' budgets, and recognizes idempotent retries, which are free."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import bindparam, select, update

from model_server.dynamic_batcher import DynamicBatcher
from model_server.ledger.database import Connection, LedgerUnavailableError
from model_server.ledger.keys import require_active_key
from model_server.ledger.sample_budgets import add_within_budgets, build_usage_rows, build_usage_upsert
from model_server.ledger.schema import SECOND, entries, keys
from model_server.ledger.store import Key, Ledger, create_entry, get_timestamp
from zoogate.chain import Entry, EntryKind, advance_chain
from zoogate.challenge import SampleUsage, parse_sample_costs
from zoogate.errors import BadKey, BudgetSpent, RateLimitError, RequestIdUsed, ZoogateError
from zoogate.formatting import format_count
from zoogate.limits import MAX_REPLAYS
from zoogate.receipts import Receipt

_SELECT_ENTRIES_BY_REQUEST_ID = select(entries.c.digest, entries.c.fingerprint, entries.c.detail).where(
    entries.c.key == bindparam("key"), entries.c.request_id == bindparam("request_id")
)
_UPDATE_READY_AT = update(keys).where(keys.c.key == bindparam("name")).values(ready_at=bindparam("ready_at"))
_MAX_CHARGES_PER_COMMIT = 256
_MAX_TIMESTAMP = 2**62


@dataclass
class Charge:
    """The cost of one request. `Entry` in gateway.proto describes the string fields."""

    key: Key
    query_count: int
    model: str
    fingerprint: str
    access: str
    request_id: str
    digest: str
    run: str
    samples: str
    detail: str = ""
    kind: EntryKind = EntryKind.CHARGE  # Or SUBMIT, whose `query_count` is of examples, and costs the key nothing.
    # For each challenge image that the request has a near copy of, the sample that such a copy names.
    copying_samples: Mapping[int, int] = field(default_factory=dict)


class ChargeResult(NamedTuple):
    receipt: Receipt
    kind: EntryKind  # REPLAY, or the kind of the charge.
    detail: str  # From the request's first entry, so that a retry gets the original response.


class _Classification(NamedTuple):
    kind: EntryKind
    detail: str
    new_usage: Mapping[int, SampleUsage] | None = None  # Of the challenge images that the entry changes.


class ChargeWriter:
    """Writes concurrent charges in one group commit, so a slow disk adds latency but does not limit throughput."""

    def __init__(self, ledger: Ledger) -> None:
        """Create the batcher that commits concurrent charges to `ledger` together, one commit at a time."""
        self._ledger = ledger
        self._replace_usage = build_usage_upsert(ledger.database)
        self._batcher = DynamicBatcher(self._commit_charges, _can_share_commit, max_concurrent_batches=1)

    def check_charge(self, charge: Charge, get_digest: Callable[[], str] | None = None) -> EntryKind:
        """Return REPLAY for a retry and else `charge.kind`, or raise BudgetSpent, RateLimitError or RequestIdUsed.

        Nothing is written or reserved, and the budget is that of `charge.key`, which is not read again. `get_digest`
        supplies a digest that is still being computed. It is called only for a known request id.
        """
        with self._ledger.database.connect() as connection:
            return _classify_charge(connection, charge, charge.key, get_digest).kind

    def write_charge(self, charge: Charge) -> ChargeResult:
        """Append the entry for `charge`, and once it is durable, return the result with a signed receipt.

        A retry is recorded as a free REPLAY. Raise BadKey, BudgetSpent, RateLimitError or RequestIdUsed if the ledger
        rejects the charge, and LedgerUnavailableError if it cannot be written.
        """
        (result,) = self._batcher.run_items([charge], charge.key.name)
        if isinstance(result, ZoogateError):
            raise result
        if result.receipt.signature:
            return result
        # Only the new head is signed within the commit, which keeps the transaction short.
        return result._replace(receipt=self._ledger.sign_state(result.receipt))

    def _commit_charges(self, charges: list[Charge]) -> list[ChargeResult | ZoogateError]:
        """Write `charges` in one transaction, and return the result or the rejection of each."""
        charges_by_key: dict[str, list[Charge]] = {}
        for charge in charges:
            charges_by_key.setdefault(charge.key.name, []).append(charge)
        results_by_key = {}
        charged_keys = []
        try:
            with self._ledger.database.begin_write() as connection:
                for name in sorted(charges_by_key):  # Keys are locked in name order, so two replicas cannot deadlock.
                    key, results = self._append_charges(connection, charges_by_key[name])
                    results_by_key[name] = iter(results)
                    # Only a paid request lets the next one skip `check_charge`, so free ones cannot waste computation.
                    if all(isinstance(result, ChargeResult) and result.kind == EntryKind.CHARGE for result in results):
                        charged_keys.append(key)
                    else:
                        self._ledger.key_cache.evict_key(key.token_hash)
        except LedgerUnavailableError as error:
            return [LedgerUnavailableError(error.message, code=error.code) for _ in charges]
        for key in charged_keys:
            self._ledger.key_cache.store_key(key)
        return [next(results_by_key[charge.key.name]) for charge in charges]

    def _append_charges(
        self, connection: Connection, charges: list[Charge]
    ) -> tuple[Key, list[ChargeResult | ZoogateError]]:
        """Append the entries for one key's `charges`. Return its new state, and the result of each.

        A rejection is returned instead of raised, so that the other charges of the transaction are committed.
        """
        key = self._ledger.get_key(connection, charges[0].key.name)
        stored_state = key.state
        new_entries = []
        results: list[ChargeResult | ZoogateError] = []
        for charge in charges:
            try:
                classification = _classify_charge(connection, charge, require_active_key(key))
            except (BadKey, BudgetSpent, RequestIdUsed, RateLimitError) as error:
                results.append(error)
                continue
            if key.rate_limit and classification.kind == EntryKind.CHARGE:
                key = key._replace(ready_at=_compute_ready_time(key, charge.query_count))
                connection.execute(_UPDATE_READY_AT, name=key.name, ready_at=key.ready_at)
            if classification.new_usage:
                connection.execute_many(self._replace_usage, build_usage_rows(key.name, classification.new_usage))
            new_entries.append(_create_charge_entry(key.state, charge, classification))
            key = key._replace(state=advance_chain(key.state, new_entries[-1]))
            last_index = len(results)
            results.append(ChargeResult(key.state, classification.kind, classification.detail))
        if new_entries:
            key = key._replace(state=self._ledger.append_entries(connection, stored_state, new_entries))
            results[last_index] = ChargeResult(key.state, EntryKind(new_entries[-1].kind), new_entries[-1].detail)
        return key, results


def _can_share_commit(batch: list[Charge], charge: Charge) -> bool:
    """Return whether `batch` has room for `charge`, and has no charge with the same request id.

    A retry must not share the commit of its original, whose entry is inserted only after both are classified.
    """
    return len(batch) < _MAX_CHARGES_PER_COMMIT and all(other.request_id != charge.request_id for other in batch)


def _compute_ready_time(key: Key, query_count: int) -> int:
    """Return the timestamp from which the key's rate limit allows a request after one of `query_count` queries."""
    start_time = max(key.ready_at, get_timestamp() - SECOND)  # An idle key accumulates a one-second burst.
    return min(start_time + round(query_count * SECOND / key.rate_limit), _MAX_TIMESTAMP)


def _create_charge_entry(state: Receipt, charge: Charge, classification: _Classification) -> Entry:
    """Return the entry for `charge` that follows the chain `state`, with the kind and detail of `classification`."""
    return create_entry(
        state,
        classification.kind,
        charge.query_count,
        model=charge.model,
        fingerprint=charge.fingerprint,
        access=charge.access,
        request_id=charge.request_id,
        digest=charge.digest,
        run=charge.run,
        samples=charge.samples,
        detail=classification.detail,
    )


def _classify_charge(
    connection: Connection, charge: Charge, key: Key, get_digest: Callable[[], str] | None = None
) -> _Classification:
    """Return the kind and detail of the entry for `charge`, and a challenge key's new usage. Nothing is written.

    A known request id is a REPLAY with the original detail; raise RequestIdUsed if its digest or fingerprint differs,
    or after `MAX_REPLAYS` retries. A new id can raise BudgetSpent or RateLimitError.
    """
    previous_entries = connection.fetch_all(_SELECT_ENTRIES_BY_REQUEST_ID, key=key.name, request_id=charge.request_id)
    if not previous_entries:
        new_usage = None
        if key.challenge:
            costs = parse_sample_costs(charge.kind, charge.samples, charge.detail)
            new_usage = add_within_budgets(connection, key.name, key.challenge, costs, charge.copying_samples)
        if charge.kind == EntryKind.CHARGE:
            _check_budget_and_rate(key, charge.query_count)
        return _Classification(charge.kind, charge.detail, new_usage)
    previous_digest, previous_fingerprint, previous_detail = previous_entries[0]
    digest = get_digest() if get_digest else charge.digest
    if (digest, charge.fingerprint) != (previous_digest, previous_fingerprint):
        raise RequestIdUsed(
            f"request_id {charge.request_id!r} was used for another payload or model.",
            code="request_id_conflict",
            parameter="request_id",
            value=charge.request_id,
            hint="Use a new id.",
        )
    if len(previous_entries) > MAX_REPLAYS:
        raise RequestIdUsed(
            f"request_id {charge.request_id!r} has reached the limit of {MAX_REPLAYS} retries.",
            code="retry_limit_exceeded",
            parameter="request_id",
            value=charge.request_id,
            hint="Use a new id.",
        )
    return _Classification(EntryKind.REPLAY, previous_detail)


def _check_budget_and_rate(key: Key, query_count: int) -> None:
    """Raise BudgetSpent if `query_count` exceeds what the key has left, or RateLimitError if it must wait."""
    if query_count > key.state.remaining:
        raise BudgetSpent(
            f"the request costs {format_count(query_count, 'query', 'queries')}, and the key {key.name!r} has "
            f"{key.state.remaining:,} of its {key.state.budget:,} left.",
            hint="The operator can add more with `model-server keys top-up`.",
        )
    retry_delay = (key.ready_at - get_timestamp()) / SECOND
    if retry_delay > 0:
        raise RateLimitError(
            f"the key {key.name!r} is limited to {key.rate_limit:g} queries per second.",
            retry_delay,
            code="rate_limit_exceeded",
            hint=f"Retry in {retry_delay:.3f} s.",
        )

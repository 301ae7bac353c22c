"""Verifies the ledger's hash chains, and exports a chain for verification by a third party."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, select

from model_server.ledger.database import Connection
from model_server.ledger.sample_budgets import fetch_sample_usage
from model_server.ledger.schema import HOUR, entries, totals
from model_server.ledger.store import QUERY_ENTRY_KINDS, SELECT_ALL_KEYS, SELECT_ENTRIES_AFTER, Key, Ledger
from zoogate.chain import Entry, EntryKind, create_empty_chain, verify_entries
from zoogate.challenge import ChainUsage
from zoogate.errors import CheckFailed
from zoogate.exports import format_export_lines
from zoogate.receipts import Receipt

_SELECT_REFERENCED_KEY_NAMES = select(entries.c.key).union(select(totals.c.key))
_SELECT_TOTALS = select(totals).where(totals.c.key == bindparam("key"))
_MIN_SEQUENCE = -(2**63) + 1  # A forged entry can have a negative sequence number.


@dataclass(frozen=True)
class VerificationResult:
    verified_heads: list[Receipt]  # One for each chain that is intact.
    problems: list[CheckFailed]  # One for each chain that is not.


def verify_ledger(ledger: Ledger, receipts: Sequence[Receipt] = ()) -> VerificationResult:
    """Check each chain against its signed head, and against the `receipts` that clients saved.

    Return the head of each intact chain, and the first problem of each other one. A failed check is not raised.
    """
    verified_heads = []
    problems = []
    with ledger.database.begin_snapshot() as connection:
        key_rows = {row[0]: row for row in connection.fetch_all(SELECT_ALL_KEYS)}
        referenced_names = {name for (name,) in connection.fetch_all(_SELECT_REFERENCED_KEY_NAMES)}
        referenced_names.update(receipt.key for receipt in receipts)
        for name in sorted(referenced_names - key_rows.keys()):
            problems.append(CheckFailed(f"key {name!r} was deleted from the ledger.", code="key_deleted"))
        for name, row in key_rows.items():
            key_receipts = [receipt for receipt in receipts if receipt.key == name]
            try:
                key = Key.from_row(row)
                _verify_chain(connection, key, key_receipts, ledger.public_key)
                verified_heads.append(key.state)
            except CheckFailed as problem:
                problems.append(problem)
            except TypeError, ValueError:
                message = f"key {name!r}: a stored value was edited; it has the wrong type."
                problems.append(CheckFailed(message, code="entry_edited"))
    return VerificationResult(verified_heads, problems)


def export_chain(ledger: Ledger, key_name: str) -> Iterator[str]:
    """Yield the key's chain as JSON lines, from one snapshot: the public key, the signed head and every entry.

    Raise NotFound if there is no key `key_name`.
    """
    with ledger.database.begin_snapshot() as connection:
        head = ledger.get_key(connection, key_name, lock=False).state
        with closing(connection.stream_rows(SELECT_ENTRIES_AFTER, key=key_name, after=0)) as rows:
            yield from format_export_lines(ledger.public_key, head, map(Entry._make, rows))


def _verify_chain(connection: Connection, key: Key, receipts: list[Receipt], public_key: str) -> None:
    """Raise CheckFailed unless the key's entries match its row, its hourly totals, its sample usage and `receipts`."""
    signed_states = [receipt.verify_signature(public_key) for receipt in (key.state, *receipts)]
    entry_count = 0
    grant_fields = None
    usage = ChainUsage()
    hourly_queries = Counter[tuple[Any, ...]]()
    hourly_requests = Counter[tuple[Any, ...]]()
    with closing(connection.stream_rows(SELECT_ENTRIES_AFTER, key=key.name, after=_MIN_SEQUENCE)) as rows:
        for entry in verify_entries(create_empty_chain(key.name), map(Entry._make, rows), signed_states):
            entry_count += 1
            usage.add_entry(entry)
            if entry.kind in QUERY_ENTRY_KINDS:
                group = key.name, entry.time // HOUR * HOUR, entry.model, entry.access, entry.kind
                hourly_queries[group] += entry.count
                hourly_requests[group] += 1
            elif entry.kind == EntryKind.GRANT:
                grant_fields = {field: getattr(entry, field) for field in key.grant_fields}
    if entry_count != key.state.sequence:
        raise CheckFailed(
            f"key {key.name!r}: the entries after {key.state.sequence} are not covered by a signature.",
            code="entries_unsigned",
        )
    if (grant_fields, usage.is_revoked) != (key.grant_fields, key.is_revoked):
        raise CheckFailed(
            f"key {key.name!r}: its token hash, permissions or revocation was edited since the grant.",
            code="key_edited",
        )
    expected_totals = {(*group, hourly_queries[group], requests) for group, requests in hourly_requests.items()}
    if expected_totals != set(map(tuple, connection.fetch_all(_SELECT_TOTALS, key=key.name))):
        raise CheckFailed(
            f"key {key.name!r}: the hourly totals that `audit usage` reads were edited; they differ from the entries.",
            code="totals_edited",
        )
    if usage.samples != fetch_sample_usage(connection, key.name):
        raise CheckFailed(
            f"key {key.name!r}: its usage of the challenge's images was edited; it differs from the entries.",
            code="sample_usage_edited",
        )

"""A key's ledger entries, the hash chain that links them, and its verification."""

import json
from collections.abc import Iterable, Iterator
from enum import StrEnum
from hashlib import sha256
from operator import attrgetter
from typing import NamedTuple

from zoogate.errors import CheckFailed
from zoogate.receipts import Receipt, encode_canonical_json


class EntryKind(StrEnum):
    GRANT = "grant"
    TOP_UP = "top-up"
    REVOKE = "revoke"
    CHARGE = "charge"
    REPLAY = "replay"
    SUBMIT = "submit"


class Entry(NamedTuple):
    """One event in a key's ledger: a grant, a top-up, a revocation, a charge, a replay or a submission.

    The fields, and their order, are those of `Entry` in gateway.proto.
    """

    key: str
    sequence: int
    time: int
    kind: str
    count: int  # type: ignore[assignment]
    model: str = ""
    fingerprint: str = ""
    access: str = ""
    request_id: str = ""
    digest: str = ""
    run: str = ""
    samples: str = ""
    detail: str = ""
    hash: str = ""

    def compute_hash(self, previous_hash: str) -> str:
        """Return the hex SHA-256 of `previous_hash`, the preceding entry's hash, and all fields except `hash`."""
        return sha256(encode_canonical_json(["zoogate-entry-1", previous_hash, *self[:-1]])).hexdigest()

    def get_queries_by_sample(self) -> dict[int, int]:
        """Return each sample index's share of `count`, from the JSON in `samples`; empty if the entry has none."""
        return {int(sample): count for sample, count in json.loads(self.samples or "{}").items()}


def create_empty_chain(key: str) -> Receipt:
    """Return the unsigned state of the chain of the key named `key` before its first entry."""
    return Receipt(key, sequence=0, head="", spent=0, budget=0)


def advance_chain(state: Receipt, entry: Entry) -> Receipt:
    """Return the unsigned state of the chain after `entry` is appended to `state`. `entry` is not verified.

    A charge adds its `count` to `spent`, and a grant or a top-up adds it to `budget`.
    """
    spent = state.spent + (entry.count if entry.kind == EntryKind.CHARGE else 0)
    budget = state.budget + (entry.count if entry.kind in (EntryKind.GRANT, EntryKind.TOP_UP) else 0)
    return Receipt(state.key, entry.sequence, entry.hash, spent, budget)


def verify_entries(start: Receipt, entries: Iterable[Entry], receipts: Iterable[Receipt]) -> Iterator[Entry]:
    """Yield each of `entries`, which must begin directly after the state `start`, once it is verified.

    Raise CheckFailed unless they form a gapless hash chain that passes through the state of each of `receipts`.
    Receipts before `start` are ignored, and no signature is checked.
    """
    pending_receipts = [receipt for receipt in receipts if receipt.sequence >= start.sequence]
    pending_receipts.sort(key=attrgetter("sequence"), reverse=True)
    state = start
    _match_receipts(state, pending_receipts)
    for entry in entries:
        if entry.sequence != state.sequence + 1:
            message = f"key {state.key!r}: entry {state.sequence + 1} was deleted."
            raise CheckFailed(message, code="entry_deleted", value=state.sequence + 1)
        if entry.hash != entry.compute_hash(state.head):
            message = f"key {state.key!r}: entry {entry.sequence} was edited; it does not match its hash."
            raise CheckFailed(message, code="entry_edited", value=entry.sequence)
        state = advance_chain(state, entry)
        _match_receipts(state, pending_receipts)
        yield entry
    if pending_receipts:
        raise CheckFailed(
            f"key {state.key!r}: the ledger was cut off; it ends at entry {state.sequence}, "
            f"but entry {pending_receipts[0].sequence} was signed.",
            code="chain_truncated",
            value=state.sequence,
        )


def _match_receipts(state: Receipt, pending_receipts: list[Receipt]) -> None:
    """Pop the receipts for the sequence number of `state`, and raise CheckFailed if one differs from it.

    `pending_receipts` must be in descending order of sequence number.
    """
    while pending_receipts and pending_receipts[-1].sequence == state.sequence:
        receipt = pending_receipts.pop()
        if receipt.encode_message() != state.encode_message():
            raise CheckFailed(
                f"key {state.key!r}: the entries up to {state.sequence} were rewritten; "
                "they do not produce the signed state.",
                code="chain_rewritten",
                value=state.sequence,
            )

"""The ledger: reads keys, and appends signed entries to their hash chains."""

import time
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import bindparam, insert, select, update

from model_server.data_directory import DataDirectory
from model_server.ledger.backends import create_postgresql_backend, create_sqlite_backend
from model_server.ledger.database import Connection, Database, SecretMismatchError
from model_server.ledger.key_cache import KeyCache
from model_server.ledger.schema import HOUR, entries, keys, totals
from zoogate.access import Access
from zoogate.chain import Entry, EntryKind, advance_chain
from zoogate.challenge import ChallengeRules, parse_challenge_rules
from zoogate.errors import NotFound, suggest_choices
from zoogate.output_policy import NO_POLICY, OutputPolicy
from zoogate.receipts import Receipt, encode_canonical_json

QUERY_ENTRY_KINDS = (EntryKind.CHARGE, EntryKind.REPLAY)  # The kinds that the table `totals` aggregates.
SELECT_ALL_KEYS = select(keys).order_by(keys.c.key)
SELECT_KEY = select(keys).where(keys.c.key == bindparam("key"))
SELECT_ENTRIES_AFTER = (
    select(entries)
    .where(entries.c.key == bindparam("key"), entries.c.sequence > bindparam("after"))
    .order_by(entries.c.sequence)
)
_SELECT_ENTRY_PAGE = SELECT_ENTRIES_AFTER.limit(400)  # An entry has up to 4,096 sample tags; 400 fit in a message.
_SELECT_KEY_FOR_UPDATE = SELECT_KEY.with_for_update()
_INSERT_ENTRY = insert(entries)
_UPDATE_CHAIN_HEAD = (
    update(keys)
    .where(keys.c.key == bindparam("name"))
    .values({column: bindparam(column) for column in ("sequence", "head", "spent", "budget", "signature")})
)


def get_timestamp() -> int:
    """Return the current time in microseconds since 1970."""
    return time.time_ns() // 1000


class Key(NamedTuple):
    """An API key, as one row of the table `keys`."""

    state: Receipt  # The signed head of its chain, with its budget and spending.
    token_hash: str
    access: Access
    model_patterns: str  # Globs, separated by commas.
    is_revoked: bool = False
    expires_at: int = 0  # A timestamp, or 0 for never.
    rate_limit: float = 0  # Queries per second, or 0 for no limit.
    ready_at: int = 0  # The timestamp from which `rate_limit` allows another request.
    output_policy: OutputPolicy = NO_POLICY
    challenge: ChallengeRules | None = None
    is_cached: bool = False  # If it comes from the `KeyCache`, its `state` and `is_revoked` can be stale.

    @staticmethod
    def from_row(row: Any) -> Key:
        """Return the key in a `row` of the table `keys`, whose values are in column order."""
        *state, token_hash, access, models, revoked, expires, rate, ready_at, top_k, decimals, challenge = row
        policy = NO_POLICY if top_k is None and decimals is None else OutputPolicy(top_k, decimals)
        rules = None if challenge is None else parse_challenge_rules(challenge)
        return Key(
            Receipt(*state), token_hash, Access(access), models, bool(revoked), expires, rate, ready_at, policy, rules
        )

    def to_row(self) -> dict[str, Any]:
        """Return the values by column name."""
        return self.state._asdict() | {
            "token_hash": self.token_hash,
            "access": self.access.value,
            "models": self.model_patterns,
            "revoked": self.is_revoked,
            "expires": self.expires_at,
            "rate": self.rate_limit,
            "ready_at": self.ready_at,
            "top_k": self.output_policy.top_k,
            "decimals": self.output_policy.decimals,
            "challenge": self.challenge and encode_canonical_json(self.challenge.to_fields()).decode(),
        }

    @property
    def name(self) -> str:
        return self.state.key

    @property
    def is_expired(self) -> bool:
        return 0 < self.expires_at <= get_timestamp()

    @property
    def grant_fields(self) -> dict[str, str]:
        """The fields of the key's first entry, which put its token hash and permissions under the signature."""
        # A limit that is not set is omitted, so the grants of a format 1 ledger still match.
        limits: dict[str, object] = {"expires": self.expires_at, "rate": float(self.rate_limit)}
        limits |= self.output_policy.to_fields()
        if self.challenge:
            limits["challenge"] = self.challenge.to_fields()
        detail = encode_canonical_json(limits).decode()
        return {"model": self.model_patterns, "access": self.access.value, "digest": self.token_hash, "detail": detail}

    def can_access_model(self, model_name: str) -> bool:
        """Return whether `model_name` matches one of the key's globs."""
        return any(fnmatchcase(model_name, pattern) for pattern in self.model_patterns.split(","))


class Ledger:
    """The API keys and, for each, a hash chain of entries. A chain's state is a `Receipt`, which the server signs."""

    def __init__(self, directory: DataDirectory, create: bool = True) -> None:
        """Open the ledger of `directory`. Audits pass `create=False`, so that a mistyped path is not verified.

        Without `create`, a missing ledger raises NotFound; with it, the ledger and the secret are created. Raise
        SecretMismatchError if the ledger is signed with another secret.
        """
        directory.check_ledger_location()
        if not (create or directory.ledger_url or directory.ledger_file.exists()):
            raise NotFound(
                f"there is no ledger in {directory.path}.",
                code="ledger_not_found",
                parameter="--home",
                value=directory.path,
                hint="Set --home or ZOOGATE_HOME, or create a ledger with `keys create`.",
            )
        had_secret = directory.secret_file.exists()
        self._signing_key = Ed25519PrivateKey.from_private_bytes(directory.derive_secret("receipts"))
        self.public_key = self._signing_key.public_key().public_bytes_raw().hex()
        if directory.ledger_url:
            backend = create_postgresql_backend(directory.ledger_url)
        else:
            backend = create_sqlite_backend(directory.ledger_file)
        try:
            self.database = Database(backend, self.public_key, create)
        except SecretMismatchError:
            if not had_secret:  # The secret that was just generated would block restoring the correct one.
                directory.secret_file.unlink()
            raise
        if directory.ledger_url:
            with suppress(OSError):  # A replica's data directory can be read-only.
                directory.postgresql_marker_file.touch()
        self._add_to_totals = self.database.get_counter_upsert(totals)
        self.key_cache = KeyCache()
        self._last_receipts: dict[str, Receipt] = {}  # By key name. These need no signature check.

    def list_keys(self) -> list[Key]:
        """Return every key, including the revoked and the expired ones, sorted by name."""
        with self.database.connect() as connection:
            return [Key.from_row(row) for row in connection.fetch_all(SELECT_ALL_KEYS)]

    def list_entries(self, key_name: str, after: int) -> list[Entry]:
        """Return up to 400 of the key's entries in order, starting after the sequence number `after`."""
        with self.database.connect() as connection:
            return [Entry(*row) for row in connection.fetch_all(_SELECT_ENTRY_PAGE, key=key_name, after=after)]

    def get_key(self, connection: Connection, name: str, lock: bool = True) -> Key:
        """Return the key called `name`. If `lock`, its row stays locked until the transaction ends.

        Raise NotFound if there is none.
        """
        rows = connection.fetch_all(_SELECT_KEY_FOR_UPDATE if lock else SELECT_KEY, key=name)
        if not rows:
            key_names = [row[0] for row in connection.fetch_all(SELECT_ALL_KEYS)]
            raise NotFound(
                f"there is no key {name!r}.", code="key_not_found", value=name, hint=suggest_choices(name, key_names)
            )
        return Key.from_row(rows[0])

    def sign_state(self, state: Receipt) -> Receipt:
        """Return `state` with the server's signature, unchecked: this process must have appended its last entry."""
        return state.add_signature(self._signing_key)

    def append_entry(
        self, connection: Connection, state: Receipt, kind: EntryKind, count: int = 0, **fields: str
    ) -> Receipt:
        """Append an entry after `state`, which this transaction has read, and return the new signed head.

        `count` and `fields` are as in `create_entry`. The caller's transaction commits it.
        """
        return self.append_entries(connection, state, [create_entry(state, kind, count, **fields)])

    def append_entries(self, connection: Connection, state: Receipt, new_entries: Sequence[Entry]) -> Receipt:
        """Append consecutive `new_entries` from `create_entry` to the chain at `state`, and return its new receipt.

        It verifies the signature of `state`, signs only the new head, and adds queries to the hourly totals.
        """
        if new_entries[0].kind != EntryKind.GRANT and state != self._last_receipts.get(state.key):
            state.verify_signature(self.public_key)  # Otherwise the new signature would legitimize a forged state.
        entry_rows = []
        total_rows: dict[tuple[object, ...], dict[str, Any]] = {}
        for entry in new_entries:
            state = advance_chain(state, entry)
            columns = entry._asdict()
            entry_rows.append(columns)
            if entry.kind in QUERY_ENTRY_KINDS:
                hour = entry.time // HOUR * HOUR
                empty_total = columns | {"time": hour, "count": 0, "requests": 0}
                total = total_rows.setdefault((hour, entry.model, entry.access, entry.kind), empty_total)
                total["count"] += entry.count
                total["requests"] += 1
        receipt = self._last_receipts[state.key] = self.sign_state(state)
        connection.execute_many(_INSERT_ENTRY, entry_rows)
        connection.execute(_UPDATE_CHAIN_HEAD, name=state.key, **receipt._asdict())
        for total in total_rows.values():
            connection.execute(self._add_to_totals, **total)
        return receipt


def create_entry(state: Receipt, kind: EntryKind, count: int, **fields: str) -> Entry:
    """Return the hashed entry that follows `state`, with the current time. Nothing is stored.

    `count` is the queries granted, charged or replayed, or the examples submitted. `fields` are `Entry`'s strings.
    """
    unhashed_entry = Entry(state.key, state.sequence + 1, get_timestamp(), kind.value, count, **fields)
    return Entry._make((*unhashed_entry[:-1], unhashed_entry.compute_hash(state.head)))

"""Creates, tops up, revokes and authenticates API keys."""

import secrets
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from sqlalchemy import bindparam, insert, select, update

from model_server.data_directory import validate_name
from model_server.ledger.schema import keys
from model_server.ledger.store import SELECT_KEY, Key, Ledger, get_timestamp
from model_server.timestamps import format_timestamp
from zoogate.access import Access
from zoogate.chain import EntryKind, create_empty_chain
from zoogate.challenge import ChallengeRules
from zoogate.errors import BadKey, InvalidInput
from zoogate.output_policy import NO_POLICY, OutputPolicy
from zoogate.receipts import Receipt

MAX_BUDGET = 10**15  # Below 2**53, so that every JSON parser represents a count exactly.

_SELECT_KEY_BY_TOKEN = select(keys).where(keys.c.token_hash == bindparam("token_hash"))
_INSERT_KEY = insert(keys)
_REVOKE_KEY = update(keys).where(keys.c.key == bindparam("name")).values(revoked=True)


def create_key(ledger: Ledger, name: str, budget: int, access: Access, models: str, **limits: Any) -> str:
    """Create the key `name` in `ledger`, and return its token. `limits` are the optional arguments of `create_keys`."""
    return create_keys(ledger, [name], budget, access, models, **limits)[name]


def create_keys(
    ledger: Ledger,
    names: Sequence[str],
    budget: int,
    access: Access,
    models: str,
    expires: int | None = None,
    rate: float = 0,
    output_policy: OutputPolicy = NO_POLICY,
    challenge: ChallengeRules | None = None,
) -> dict[str, str]:
    """Create all the keys or none, and return their tokens by name. The ledger stores only the tokens' hashes.

    Each key gets `budget` queries. `models` is a comma-separated list of globs, `expires` is in microseconds since
    1970, and `rate` in queries per second (0 for no limit). Raise InvalidInput for an invalid argument, or a name that
    exists.
    """
    for name in names:
        validate_name(name, "key")
    _check_query_count("--budget", budget, min_count=0, max_count=MAX_BUDGET)
    model_patterns = parse_model_patterns(models)
    if expires is not None and expires <= get_timestamp():
        raise InvalidInput(
            f"--expires must be in the future; got {format_timestamp(expires)}.",
            code="expiry_in_past",
            parameter="--expires",
            value=expires,
            hint="Write a later time, or a duration such as 7d.",
        )
    tokens = {}
    with ledger.database.begin_write() as connection:
        for name in names:
            if connection.fetch_all(SELECT_KEY, key=name):
                raise InvalidInput(
                    f"the key {name!r} {'is named twice' if name in tokens else 'already exists'}.",
                    code="key_exists",
                    parameter="NAME",
                    value=name,
                    hint="Top it up, or choose another name: a name is never reused.",
                )
            tokens[name] = f"zg_{secrets.token_hex(24)}"
            key = Key(
                create_empty_chain(name),
                hash_token(tokens[name]),
                access,
                ",".join(model_patterns),
                expires_at=expires or 0,
                rate_limit=rate,
                output_policy=output_policy,
                challenge=challenge,
            )
            connection.execute(_INSERT_KEY, **key.to_row())
            ledger.append_entry(connection, key.state, EntryKind.GRANT, budget, **key.grant_fields)
    return tokens


def parse_model_patterns(models: str) -> list[str]:
    """Return the globs in the comma-separated value of `--models`.

    Raise InvalidInput if one is empty or unprintable.
    """
    patterns = [pattern.strip() for pattern in models.split(",")]
    if not all(patterns) or not models.isprintable():
        raise InvalidInput(
            f"--models has an empty or unprintable pattern; got {models!r}.",
            code="invalid_model_pattern",
            parameter="--models",
            value=models,
            hint="Write model names or globs, such as 'res*,vit'.",
        )
    return patterns


def add_key_budget(ledger: Ledger, name: str, query_count: int) -> Receipt:
    """Add `query_count` to the key's budget, and return its new state.

    Raise InvalidInput if the key is revoked or expired, or the count is out of range.
    """
    with ledger.database.begin_write() as connection:
        key = ledger.get_key(connection, name)
        if key.is_revoked or key.is_expired:
            status = "revoked" if key.is_revoked else "expired"
            raise InvalidInput(
                f"the key {name!r} is {status}.", code=f"key_{status}", value=name, hint="Create a new key."
            )
        _check_query_count("N", query_count, min_count=1, max_count=MAX_BUDGET - key.state.budget)
        return ledger.append_entry(connection, key.state, EntryKind.TOP_UP, query_count)


def revoke_key(ledger: Ledger, name: str) -> None:
    """Revoke the key called `name`, and record that in its chain. A key that is already revoked is unchanged."""
    with ledger.database.begin_write() as connection:
        key = ledger.get_key(connection, name)
        if not key.is_revoked:
            connection.execute(_REVOKE_KEY, name=name)
            ledger.append_entry(connection, key.state, EntryKind.REVOKE)


def get_key_by_token(ledger: Ledger, token: str) -> Key:
    """Return the key that has `token`, even if it is revoked or expired. Raise BadKey if there is none."""
    return get_key_by_token_hash(ledger, hash_token(token))


def get_key_by_token_hash(ledger: Ledger, token_hash: str) -> Key:
    """Return the key whose token has `token_hash`, even if it is revoked or expired. Raise BadKey if there is none."""
    with ledger.database.connect() as connection:
        rows = connection.fetch_all(_SELECT_KEY_BY_TOKEN, token_hash=token_hash)
    if not rows:
        raise BadKey(
            "the token does not match any key of this gateway.",
            code="unknown_token",
            hint="Use the token that `model-server keys create` printed.",
        )
    return Key.from_row(rows[0])


def refresh_key(ledger: Ledger, key: Key) -> Key:
    """Return the current state of `key` from the database, or raise BadKey if it is no longer active."""
    return require_active_key(get_key_by_token_hash(ledger, key.token_hash))


def require_active_key(key: Key) -> Key:
    """Return `key`, or raise BadKey if it is revoked or expired."""
    if key.is_revoked:
        raise BadKey(f"the key {key.name!r} is revoked.", code="key_revoked", hint="Ask the operator for a new key.")
    if key.is_expired:
        raise BadKey(
            f"the key {key.name!r} expired at {format_timestamp(key.expires_at)}.",
            code="key_expired",
            hint="Ask the operator for a new key; a run can resume with it.",
        )
    return key


def hash_token(token: str) -> str:
    """Return the hex SHA-256 of `token`, which is what the ledger stores."""
    return sha256(token.encode()).hexdigest()  # A token has 192 random bits, so it needs no salt or slow hash.


def _check_query_count(parameter: str, count: int, min_count: int, max_count: int) -> None:
    """Raise InvalidInput, naming `parameter`, unless `count` is from `min_count` to `max_count`."""
    if not min_count <= count <= max_count:
        raise InvalidInput(
            f"{parameter} must be from {min_count} to {max_count:,} queries; got {count:,}.",
            code="budget_out_of_range",
            parameter=parameter,
            value=count,
        )

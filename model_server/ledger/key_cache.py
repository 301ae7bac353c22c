"""The state of recently charged keys, which saves their next query the database reads before its charge."""

import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from model_server.ledger.store import Key

_TTL_SECONDS = 0.1  # Also the longest time after its revocation in which a key can start a computation.


class KeyCache:
    """A cached key never decides a response: a charge reads the key under its lock, and a rejection reads it again."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[Key, float]] = {}  # By token hash: the key, and its monotonic expiry time.

    def get_key(self, token_hash: str) -> Key | None:
        """Return the cached key of `token_hash`, or None if there is none, or its entry has expired."""
        key, expiry_time = self._entries.get(token_hash, (None, 0))
        return key if time.monotonic() < expiry_time else None

    def store_key(self, key: Key) -> None:
        """Cache `key`, as a transaction has just committed it, for `_TTL_SECONDS`.

        A key with a rate limit or a challenge is not cached, because only the database can check those.
        """
        if not (key.rate_limit or key.challenge):
            self._entries[key.token_hash] = key._replace(is_cached=True), time.monotonic() + _TTL_SECONDS

    def evict_key(self, token_hash: str) -> None:
        self._entries.pop(token_hash, None)

"""Request ids."""

from uuid import uuid7


def new_request_id() -> str:
    """Return a unique, time-ordered id. The ledger then inserts at the end of its index, on pages that are cached."""
    return uuid7().hex

"""Prevents a busy writer of a SQLite ledger from starving the other writers."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_POLL_INTERVAL_SECONDS = 0.0005
_TIMEOUT_SECONDS = 1


@contextmanager
def hold_turnstile(directory: Path) -> Iterator[None]:
    """Hold an advisory lock on `directory`, while the block waits for SQLite's write lock.

    SQLite's waiters poll at intervals of up to 100 ms, so they miss the gap between two transactions of a busy server.
    That server needs the turnstile to begin its next transaction, so a waiter that holds it is next. It only orders the
    writers, so after a timeout the block runs without it.
    """
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while _is_locked_by_another(descriptor) and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
        yield
    finally:
        os.close(descriptor)


def _is_locked_by_another(descriptor: int) -> bool:
    """Try to lock `descriptor` without blocking, and return whether another open file description holds the lock."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # NFS cannot lock a directory, and reports EBADF.
        return isinstance(error, BlockingIOError)
    return False

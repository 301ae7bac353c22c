"""The examples of a transfer attack, cached on disk for all its victims."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

import numpy as np

from attack_client.engine.caches import TransferExamples
from zoogate.errors import ZoogateError


class TransferCacheFile:
    """A thread-safe cache in an SQLite file. While no file is open, every lookup misses and nothing is stored.

    The table and column names are stored. `doubt` holds `TransferExamples.inconclusive_reason`.
    """

    def __init__(self) -> None:
        self._database: sqlite3.Connection | None = None
        self._lock = Lock()

    def open_database(self, path: Path) -> None:
        """Open the cache at `path`, creating it if necessary."""
        path.parent.mkdir(exist_ok=True)
        self._path = path
        with self._lock_database():
            self._database = sqlite3.connect(path, check_same_thread=False)
            self._database.execute("CREATE TABLE IF NOT EXISTS crafted (key TEXT PRIMARY KEY, count, pixels, doubt)")

    def get_examples(self, key: str) -> TransferExamples | None:
        """Return the examples under `key`, each flattened to a row; None on a miss, or while no file is open."""
        with self._lock_database():
            if self._database is None:
                return None
            records = self._database.execute("SELECT count, pixels, doubt FROM crafted WHERE key = ?", [key]).fetchall()
        if not records:
            return None
        example_count, content, inconclusive_reason = records[0]
        pixels = np.frombuffer(content, np.float32)
        return TransferExamples(pixels.reshape(example_count, pixels.size // (example_count or 1)), inconclusive_reason)

    def put_examples(self, examples: dict[str, TransferExamples]) -> None:
        """Store `examples` by key in one transaction, replacing earlier ones. It does nothing while no file is open."""
        records = [
            (key, len(entry.examples), entry.examples.tobytes(), str(entry.inconclusive_reason))
            for key, entry in examples.items()
        ]
        with self._lock_database():
            if self._database is not None:
                with self._database:
                    self._database.executemany("INSERT OR REPLACE INTO crafted VALUES (?, ?, ?, ?)", records)

    def close(self) -> None:
        """Close the database if it is open. Thread-safe."""
        with self._lock:
            if self._database:
                self._database.close()
            self._database = None

    @contextmanager
    def _lock_database(self) -> Iterator[None]:
        """Hold the lock, and raise SQLite's errors as ZoogateError."""
        with self._lock:
            try:
                yield
            except sqlite3.Error as error:
                raise ZoogateError(
                    f"cannot use the transfer cache {self._path}: {error}.",
                    code="transfer_cache_unusable",
                    value=str(self._path),
                    hint="Free some disk space, or delete that file.",
                ) from None

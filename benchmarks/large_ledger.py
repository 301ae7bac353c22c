"""The latency of a charge, `audit usage` and `audit verify`, on an empty ledger and on one of ten million entries."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import insert, update

from benchmarks.harness import Harness, measure_command, print_header, print_row
from model_server.data_directory import DataDirectory
from model_server.ledger import schema
from model_server.ledger.charge_writer import Charge, ChargeWriter
from model_server.ledger.keys import MAX_BUDGET, create_key, get_key_by_token
from model_server.ledger.store import Key, Ledger, get_timestamp
from tests.support.postgres import run_postgres
from zoogate.access import Access
from zoogate.chain import Entry, EntryKind, advance_chain
from zoogate.request_ids import new_request_id

_ENTRY_COUNTS = (0, 10**7)
_KEY_COUNT = 20
_MODEL_COUNT = 5
_HISTORY_HOURS = 24 * 30
_TIMED_CHARGE_COUNT = 2000


def measure_ledger(harness: Harness, row_filter: str) -> None:
    """Print the ledger's latencies at each size: on SQLite, or on PostgreSQL for `ledger:postgresql`."""
    audit_columns = "`audit usage`, s", "with `--since 7d`, s", "`audit verify`, s", "its peak memory"
    print_header("entries", "charge, ms", "with random ids, ms", *audit_columns)
    with run_postgres(fsync=True) if row_filter else nullcontext() as postgres:
        homes = [
            DataDirectory(Path(mkdtemp(dir=harness.directory)), postgres.create_database() if postgres else None)
            for _ in _ENTRY_COUNTS
        ]
        ledgers = [_create_ledger(home, count) for home, count in zip(homes, _ENTRY_COUNTS, strict=True)]
        ordered_id_latencies = _measure_charge_latencies(ledgers, new_request_id)
        random_id_latencies = _measure_charge_latencies(ledgers, partial(secrets.token_hex, 12))
        for index, home in enumerate(homes):
            options = [f"--home={home.path}", f"--ledger={home.ledger_url or ''}"]
            usage_seconds, _ = measure_command("model-server", "audit", "usage", *options)
            verify_seconds, verify_megabytes = measure_command("model-server", "audit", "verify", *options)
            week_seconds, _ = measure_command("model-server", "audit", "usage", "--since=7d", *options)
            print_row(
                f"{_ENTRY_COUNTS[index]:,}",
                f"{1000 * ordered_id_latencies[index]:.2f}",
                f"{1000 * random_id_latencies[index]:.2f}",
                f"{usage_seconds:.2f}",
                f"{week_seconds:.2f}",
                f"{verify_seconds:.1f}",
                f"{verify_megabytes:.0f} MB",
            )


def _measure_charge_latencies(ledgers: list[tuple[Ledger, list[Key]]], create_id: Callable[[], str]) -> list[float]:
    """Return each ledger's median seconds per charge. The ledgers are charged alternately, to cancel drift."""
    timers = [_time_charges(ledger, keys, create_id) for ledger, keys in ledgers]
    rounds = [[next(timer) for timer in timers] for _ in range(_TIMED_CHARGE_COUNT)]
    return [median(latencies) for latencies in zip(*rounds, strict=True)]


def _time_charges(ledger: Ledger, keys: list[Key], create_id: Callable[[], str]) -> Iterator[float]:
    """Charge `keys` round-robin, and yield the seconds of each charge."""
    writer = ChargeWriter(ledger)
    for key in cycle(keys):
        charge = Charge(key, 1, "model-0", "f", "label", create_id(), "d", "", "")
        start_time = time.perf_counter()
        writer.check_charge(charge)
        writer.write_charge(charge)
        yield time.perf_counter() - start_time


def _create_ledger(home: DataDirectory, entry_count: int) -> tuple[Ledger, list[Key]]:
    """Return a new ledger in `home` with `entry_count` charges, and the keys that they are divided between."""
    ledger = Ledger(home)
    tokens = [create_key(ledger, f"key-{index}", MAX_BUDGET, Access.LABEL, "*") for index in range(_KEY_COUNT)]
    keys = [get_key_by_token(ledger, token) for token in tokens]
    signing_key = Ed25519PrivateKey.from_private_bytes(home.derive_secret("receipts"))
    for key in keys:
        _insert_history(ledger, key, entry_count // _KEY_COUNT, signing_key)
    return ledger, keys


def _insert_history(ledger: Ledger, key: Key, entry_count: int, signing_key: Ed25519PrivateKey) -> None:
    """Bulk-insert a valid chain of `entry_count` charges spread over `_HISTORY_HOURS`, and sign its head."""
    state = key.state
    hourly_counts = Counter[tuple[int, str]]()
    end_time = get_timestamp() - schema.HOUR
    kind = EntryKind.CHARGE.value

    def generate_entries() -> Iterator[dict[str, object]]:
        """Yield the columns of each entry of the chain, while advancing `state` and adding to `hourly_counts`."""
        nonlocal state
        for index in range(entry_count):
            timestamp = end_time - (entry_count - index) * _HISTORY_HOURS * schema.HOUR // entry_count
            model = f"model-{index % _MODEL_COUNT}"
            request_id = f"{timestamp // 1000:012x}{index:016x}"
            fields = model, "f" * 32, "label", request_id, "d" * 64, "r" * 16, '{"7":1}'
            entry = Entry(key.name, state.sequence + 1, timestamp, kind, 1, *fields)
            entry = entry._replace(hash=entry.compute_hash(state.head))
            state = advance_chain(state, entry)
            hourly_counts[timestamp // schema.HOUR * schema.HOUR, model] += 1
            yield entry._asdict()

    with ledger.database.begin_write() as connection:
        connection.execute_many(insert(schema.entries), generate_entries())
        totals = [
            (key.name, hour, model, "label", kind, count, count) for (hour, model), count in hourly_counts.items()
        ]
        columns = schema.totals.columns.keys()
        connection.execute_many(insert(schema.totals), [dict(zip(columns, total, strict=True)) for total in totals])
        receipt = state.add_signature(signing_key)
        connection.execute(update(schema.keys).where(schema.keys.c.key == key.name).values(receipt._asdict()))

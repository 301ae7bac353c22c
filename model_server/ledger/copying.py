"""Copies a snapshot of a ledger into an empty ledger, in SQLite or PostgreSQL."""

from itertools import batched

from sqlalchemy import insert, select

from model_server.ledger.schema import entries, keys, sample_usage, tallies, totals
from model_server.ledger.store import SELECT_ALL_KEYS, Ledger
from zoogate.errors import InvalidInput

_ROWS_PER_INSERT = 1000


def copy_ledger(source: Ledger, target: Ledger) -> None:
    """Copy every row in one transaction, so that a failure leaves `target` empty.

    Raise InvalidInput if `target` already has keys.
    """
    with source.database.begin_snapshot() as reader, target.database.begin_write() as writer:
        if writer.fetch_all(SELECT_ALL_KEYS):
            raise InvalidInput(
                f"the ledger {target.database.backend.name} already has keys.",
                code="ledger_not_empty",
                parameter="--ledger",
                hint="Pass the URL of an empty database, or --ledger '' for SQLite.",
            )
        for table in (keys, entries, totals, tallies, sample_usage):
            column_names = table.columns.keys()
            rows = (dict(zip(column_names, row, strict=True)) for row in reader.stream_rows(select(table)))
            if table is keys:  # SQLite stores a boolean as an integer, which PostgreSQL rejects.
                rows = (row | {"revoked": bool(row["revoked"])} for row in rows)
            insert_row = insert(table)
            for batch in batched(rows, _ROWS_PER_INSERT, strict=False):
                writer.execute_many(insert_row, batch)

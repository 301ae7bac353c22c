"""The rows of the released ledger, in a database of format 1, as the current code migrates it."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from alembic import command, config
from sqlalchemy import MetaData, insert, select

from model_server.ledger.backends import create_postgresql_backend, create_sqlite_backend
from model_server.ledger.verification import verify_ledger
from tests.released.conftest import copy_fixtures
from tests.support import toys
from tests.support.challenges import add_challenge, create_challenge_key
from tests.support.deployment import Deployment
from tests.support.gateway import write_charge


def write_format_1_ledger(engine, source_path):
    """Create the tables of format 1, and fill them from the SQLite file. Return the tables."""
    metadata = MetaData()
    with engine.connect() as connection, closing(sqlite3.connect(source_path)) as source:
        alembic_config = config.Config(attributes={"connection": connection})
        alembic_config.set_main_option("script_location", "model_server.ledger:migrations")
        command.upgrade(alembic_config, "1")
        metadata.reflect(connection, only=["signer", "keys", "entries", "totals", "tallies"])
        source.execute("INSERT INTO tallies VALUES ('key', 0, 'linear', 'label', 'BUDGET_SPENT', 2)")  # It has none.
        source.row_factory = sqlite3.Row
        for table in metadata.tables.values():
            rows = [dict(row) for row in source.execute(f"SELECT * FROM {table.name}")]
            connection.execute(insert(table), rows)
        connection.commit()
    return metadata.tables.values()


def read_rows(engine, tables):
    with engine.connect() as connection:
        return {table.name: set(connection.execute(select(table))) for table in tables}


@pytest.mark.both_databases
def test_a_ledger_of_format_1_keeps_every_row_and_can_host_a_challenge(tmp_path, ledger_url):
    home = copy_fixtures(tmp_path) / "home"
    source_path = shutil.move(home / "ledger.sqlite", tmp_path / "released.sqlite")
    backend = create_postgresql_backend(ledger_url) if ledger_url else create_sqlite_backend(home / "ledger.sqlite")
    tables = write_format_1_ledger(backend.engine, source_path)
    expected_rows = read_rows(backend.engine, tables)
    assert all(expected_rows.values())

    with closing(Deployment(tmp_path, ledger_url)) as deployment:
        assert deployment.execute_sql("SELECT version_num FROM alembic_version") == [("2",)]
        assert read_rows(backend.engine, tables) == expected_rows
        key = create_challenge_key(deployment, add_challenge(deployment, toys.make_images(2)))
        write_charge(deployment.ledger, key, "request", 3, samples='{"1":3}')
        result = verify_ledger(deployment.ledger)
    backend.engine.dispose()
    assert (result.problems, len(result.verified_heads)) == ([], len(expected_rows["keys"]) + 1)

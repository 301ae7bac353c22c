"""Connections and transactions on the ledger's database, which is migrated to the current schema when it is opened."""

import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import sqlalchemy
from sqlalchemy import Table, insert, inspect, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.pool import PoolProxiedConnection
from sqlalchemy.sql import ClauseElement

from model_server.ledger.backends import Backend
from model_server.ledger.schema import REVISION, signer
from zoogate.errors import InvalidInput, NotFound, Unavailable

_READ_ONLY_SQLSTATE = "25006"
_ROWS_PER_FETCH = 1000


class LedgerUnavailableError(Unavailable):
    """The database cannot be used. The message can name its host, so it is never sent to a client."""


class SecretMismatchError(InvalidInput):
    """The ledger is signed with a different secret than the one in the data directory."""


class Database:
    """Compiles each SQLAlchemy Core statement once, and runs it on the driver, which takes a tenth of the time."""

    def __init__(self, backend: Backend, public_key: str, create: bool) -> None:
        """Open the database, which must be signed with `public_key`. If `create`, an empty one gets the schema.

        An older schema is migrated. Raise LedgerUnavailableError if it cannot be opened, and SecretMismatchError for
        another key.
        """
        self.backend = backend
        self._engine = backend.engine
        self._compiled_statements: dict[ClauseElement, tuple[str, dict[str, Any]]] = {}
        self._upserts: dict[Table, ClauseElement] = {}
        self._idle_connections: list[PoolProxiedConnection] = []  # A checkout from the pool is slower than a query.
        # A command leaves its ledger open until it returns, and a constructor that raises leaves nothing to close.
        weakref.finalize(self, _close_connections, self._engine, self._idle_connections)
        try:
            with backend.migration_lock, self._engine.connect() as connection:
                if self._read_revision(connection) != REVISION:
                    self._migrate_schema(connection, public_key, create)
                stored_public_key = connection.scalar(signer.select())
        except DBAPIError as error:
            raise LedgerUnavailableError(
                f"cannot open the ledger {backend.name}: {_describe_driver_error(error)}.",
                code="ledger_unavailable",
                hint=backend.connection_hint,
            ) from None
        if stored_public_key != public_key:
            raise SecretMismatchError(
                f"the ledger {backend.name} is signed with a different secret than the one in --home.",
                code="secret_mismatch",
                parameter="--home",
                hint="Replicas must share one --home, or copies of it. For a separate gateway, unset ZOOGATE_LEDGER.",
            )

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """Yield a connection, and commit if the block succeeds. Otherwise roll back.

        Until the block begins a transaction, each statement commits alone. A driver's error is raised as
        LedgerUnavailableError.
        """
        try:
            pooled_connection = self._acquire_connection()
            try:
                driver_connection: Any = pooled_connection.driver_connection
                yield Connection(self, driver_connection)
                driver_connection.commit()
            except BaseException as error:
                if isinstance(error, self._engine.dialect.loaded_dbapi.Error):
                    pooled_connection.invalidate()
                pooled_connection.close()  # The pool rolls back the transaction.
                raise
            if self._idle_connections:
                pooled_connection.close()
            else:
                self._idle_connections.append(pooled_connection)
        except (self._engine.dialect.loaded_dbapi.Error, DBAPIError, PoolTimeout) as error:
            raise self._convert_driver_error(error) from None

    @contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Yield a write transaction. No other writer can change a key that it has read with a lock."""
        with self.connect() as connection:
            with self.backend.hold_turnstile():
                connection.execute_sql(self.backend.begin_write_sql)
            self.backend.configure_transaction(connection.driver_connection)
            yield connection

    @contextmanager
    def begin_snapshot(self) -> Iterator[Connection]:
        """Yield a read-only transaction that sees one consistent state, and blocks no writer."""
        with self.connect() as connection:
            connection.execute_sql(self.backend.begin_snapshot_sql)
            yield connection

    def compile_statement(self, statement: ClauseElement) -> tuple[str, dict[str, Any]]:
        """Return the SQL of `statement`, and the parameter values that are bound in it."""
        if statement not in self._compiled_statements:
            compiled = statement.compile(self._engine)
            self._compiled_statements[statement] = str(compiled), dict(compiled.params or {})
        return self._compiled_statements[statement]

    def get_counter_upsert(self, table: Table) -> ClauseElement:
        """Return a statement that inserts a row into `table`, or adds its counts to the row with its primary key."""
        if table not in self._upserts:
            statement = self.backend.build_insert(table)
            sums = {column: column + statement.excluded[column.name] for column in table.c if not column.primary_key}
            self._upserts[table] = statement.on_conflict_do_update(index_elements=table.primary_key, set_=sums)
        return self._upserts[table]

    def close(self) -> None:
        """Close the connections that are not in use, as garbage collection also does. A later call opens new ones."""
        _close_connections(self._engine, self._idle_connections)

    def _acquire_connection(self) -> PoolProxiedConnection:
        """Return the idle connection if there is one, and else a connection from the pool."""
        try:
            return self._idle_connections.pop()
        except IndexError:
            return self._engine.raw_connection()

    def _convert_driver_error(self, error: BaseException) -> LedgerUnavailableError:
        """Return a database driver's `error` as a LedgerUnavailableError that names this ledger."""
        return LedgerUnavailableError(
            f"the ledger {self.backend.name} cannot be used: {_describe_driver_error(error)}.",
            code="ledger_read_only" if _is_read_only_error(error) else "ledger_unavailable",
        )

    def _read_revision(self, connection: sqlalchemy.Connection) -> str | None:
        """Return the stored schema revision, or None for an empty database.

        Raise InvalidInput if it is another program's, or newer than this release.
        """
        if not inspect(connection).has_table("alembic_version"):
            return None
        revision = str(connection.scalar(text("SELECT version_num FROM alembic_version")))
        if not revision.isdecimal():
            raise InvalidInput(
                f"the database {self.backend.name} belongs to another program.",
                code="not_a_ledger",
                hint="Create an empty database for the ledger.",
            )
        if int(revision) > int(REVISION):
            raise InvalidInput(
                f"the ledger {self.backend.name} has format {revision}, but this release reads up to {REVISION}.",
                code="format_too_new",
                value=revision,
                hint="Upgrade zoogate.",
            )
        return revision

    def _migrate_schema(self, connection: sqlalchemy.Connection, public_key: str, create: bool) -> None:
        """Upgrade the schema to the current revision. An empty database also stores `public_key`.

        Raise NotFound for an empty database unless `create`.
        """
        from alembic import command, config

        for statement in self.backend.begin_migration_sql:
            connection.exec_driver_sql(statement)
        self.backend.configure_transaction(connection.connection.driver_connection)
        is_empty = self._read_revision(connection) is None
        if is_empty and not create:
            raise NotFound(
                f"there is no ledger in {self.backend.name}.",
                code="ledger_not_found",
                hint="Create one with `keys create`.",
            )
        alembic_config = config.Config(attributes={"connection": connection})
        alembic_config.set_main_option("script_location", "model_server.ledger:migrations")
        command.upgrade(alembic_config, "head")
        if is_empty:
            connection.execute(insert(signer), {"public_key": public_key})
        connection.commit()


class Connection:
    """Runs SQLAlchemy statements on a driver's connection. `values` are their bound parameters."""

    def __init__(self, database: Database, driver_connection: Any) -> None:
        """Open a cursor on `driver_connection`. `database` compiles the statements."""
        self.driver_connection = driver_connection
        self._database = database
        self._cursor = driver_connection.cursor()

    def execute(self, statement: ClauseElement, **values: object) -> None:
        """Run `statement` with the bound parameters `values`, and discard any rows."""
        sql, bound_values = self._database.compile_statement(statement)
        self._cursor.execute(sql, bound_values | values)

    def execute_sql(self, statements: Iterable[str]) -> None:
        """Run each of the SQL `statements`, which have no parameters."""
        for statement in statements:
            self.driver_connection.execute(statement)

    def execute_many(self, statement: ClauseElement, rows: Iterable[Mapping[str, object]]) -> None:
        """Run `statement` once for each of `rows`, which map parameter names to values."""
        sql, _ = self._database.compile_statement(statement)
        self._cursor.executemany(sql, rows)

    def fetch_all(self, statement: ClauseElement, **values: object) -> list[Any]:
        """Run `statement` with the bound parameters `values`, and return all rows as tuples."""
        sql, bound_values = self._database.compile_statement(statement)
        return list(self._cursor.execute(sql, bound_values | values).fetchall())

    def stream_rows(self, statement: ClauseElement, **values: object) -> Generator[Any]:
        """Yield rows lazily, inside a snapshot. Exhaust or close the generator before starting another."""
        sql, bound_values = self._database.compile_statement(statement)
        with closing(self._database.backend.open_streaming_cursor(self.driver_connection)) as cursor:
            cursor.execute(sql, bound_values | values)
            while rows := cursor.fetchmany(_ROWS_PER_FETCH):
                yield from rows


def _close_connections(engine: sqlalchemy.Engine, idle_connections: list[PoolProxiedConnection]) -> None:
    """Close `idle_connections`, which leaves the list empty, and then the connections in the pool of `engine`."""
    while idle_connections:
        idle_connections.pop().close()
    engine.dispose()


def _is_read_only_error(error: BaseException) -> bool:
    """Return whether `error` is PostgreSQL's rejection of a write in a read-only transaction, as on a standby."""
    return getattr(getattr(error, "orig", error), "sqlstate", None) == _READ_ONLY_SQLSTATE


def _describe_driver_error(error: BaseException) -> str:
    """Return the cause of `error` in one line."""
    if _is_read_only_error(error):
        return "the database is read-only, as a standby is. Use the URL of the primary, or one that lists every host"
    lines = str(getattr(error, "orig", error)).strip().splitlines() or [""]
    host_failures = [line.removeprefix("- ") for line in lines if line.startswith("- host")]  # For a multi-host URL.
    return "; ".join(host_failures or lines[:1]).rstrip(".")

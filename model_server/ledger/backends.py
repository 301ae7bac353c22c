"""The differences between a ledger in SQLite and one in PostgreSQL."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from filelock import FileLock
from sqlalchemy import Engine, Table, create_engine, event, false, make_url, select, update
from sqlalchemy.engine import URL
from sqlalchemy.exc import ArgumentError
from sqlalchemy.sql import ClauseElement

from model_server.ledger.schema import keys, signer
from model_server.ledger.turnstile import hold_turnstile
from zoogate.errors import InvalidInput

_TIMEOUT_SECONDS = 20
_POOL_OPTIONS: dict[str, Any] = {
    "pool_size": 8,
    "max_overflow": 0,
    "pool_timeout": _TIMEOUT_SECONDS,
    "pool_use_lifo": True,
}
# `is_local` is true for one transaction, and false for the session. The idle timeout frees a frozen replica's locks.
_POSTGRESQL_SETTINGS = (
    f"SELECT set_config('lock_timeout', '{_TIMEOUT_SECONDS}s', %(is_local)s), "
    f"set_config('idle_in_transaction_session_timeout', '{_TIMEOUT_SECONDS // 2}s', %(is_local)s), "
    "CASE current_setting('synchronous_commit') "
    "WHEN 'off' THEN set_config('synchronous_commit', 'on', %(is_local)s) END"
)
# libpq's `HOST:PORT,HOST:PORT`, which SQLAlchemy does not parse. The possessive group keeps a password out of `hosts`.
_MULTI_HOST_URL = re.compile(
    r"(?P<prefix>[\w+]+://(?:[^:/]*(?::[^@]*)?@)?+)(?P<hosts>[^/?@]*,[^/?@]*)(?P<suffix>[/?].*)?"
)
_HOST_AND_PORT = re.compile(r"\[?(?P<host>.*?)\]?(?::(?P<port>\d+))?")


@dataclass(frozen=True)
class Backend:
    """The engine of one ledger database, with the SQL and the functions that depend on its dialect."""

    name: str  # The path or URL, without any password, for messages.
    engine: Engine
    connection_hint: str  # The hint of the error if the database cannot be opened.
    begin_write_sql: tuple[str, ...]
    hold_turnstile: Callable[[], AbstractContextManager[None]]  # Held while `begin_write_sql` waits.
    begin_snapshot_sql: tuple[str, ...]
    begin_migration_sql: tuple[str, ...]
    migration_lock: AbstractContextManager[object]
    build_insert: Callable[[Table], Any]  # The dialect's `insert`, which has `on_conflict_do_update`.
    open_streaming_cursor: Callable[[Any], Any]  # Takes the driver's connection.
    configure_transaction: Callable[[Any], None]  # Takes the driver's connection, after a write transaction's BEGIN.
    readiness_probe: ClauseElement  # It changes nothing, and waits for no writer.


def create_sqlite_backend(path: Path) -> Backend:
    """Return the backend for the SQLite file `path`. A missing file is created empty, with the mode 0600."""
    from sqlalchemy.dialects.sqlite import insert

    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        paramstyle="named",
        connect_args={"isolation_level": None, "timeout": _TIMEOUT_SECONDS},
        **_POOL_OPTIONS,
    )
    event.listen(engine, "connect", lambda connection, _: _configure_sqlite_connection(connection))
    if not path.exists():
        path.touch(0o600)  # SQLite gives its other files the same mode.
    return Backend(
        str(path),
        engine,
        connection_hint="Check its disk and permissions, or restore it from a backup.",
        begin_write_sql=("BEGIN IMMEDIATE",),
        hold_turnstile=partial(hold_turnstile, path.parent),
        begin_snapshot_sql=("BEGIN",),
        begin_migration_sql=("PRAGMA journal_mode=WAL", "BEGIN IMMEDIATE"),
        migration_lock=FileLock(path.with_suffix(".lock"), mode=0o600),
        build_insert=insert,
        open_streaming_cursor=lambda connection: connection.cursor(),
        configure_transaction=lambda connection: None,
        readiness_probe=select(signer).where(false()),  # It returns no row, so it holds no read lock afterwards.
    )


def create_postgresql_backend(url_text: str) -> Backend:
    """Return the backend for `--ledger`, without connecting. Errors omit the URL, which can contain a password."""
    from sqlalchemy.dialects.postgresql import insert

    url = _parse_postgresql_url(url_text)
    return Backend(
        unquote(url.difference_update_query(["password", "sslpassword"]).render_as_string()),
        _create_postgresql_engine(url),
        connection_hint="Check the URL, that the database exists, and PGPASSWORD.",
        begin_write_sql=("BEGIN ISOLATION LEVEL READ COMMITTED",),  # Each writer locks the rows of its keys.
        hold_turnstile=nullcontext,  # PostgreSQL queues the waiters for a row lock.
        begin_snapshot_sql=(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
            "SET LOCAL idle_in_transaction_session_timeout = 0",
        ),
        begin_migration_sql=("BEGIN", "SELECT pg_advisory_xact_lock(hashtext('zoogate'))"),
        migration_lock=nullcontext(),
        build_insert=insert,
        open_streaming_cursor=lambda connection: connection.cursor("stream"),  # A named cursor is server-side.
        configure_transaction=_configure_postgresql_transaction,
        # It fails on a standby, in a read-only database, and for a role that may not write.
        readiness_probe=update(keys).where(false()).values(ready_at=keys.c.ready_at),
    )


def _create_postgresql_engine(url: URL) -> Engine:
    """Return an engine for `url` with connection timeouts. Raise InvalidInput for a bad host list or no psycopg."""
    defaults = {"connect_timeout": "5", "tcp_user_timeout": f"{1000 * _TIMEOUT_SECONDS}", "keepalives_idle": "5"}
    has_multiple_hosts = "," in ",".join(url.normalized_query.get("host", ()))
    if has_multiple_hosts:
        defaults["target_session_attrs"] = "read-write"  # libpq's default accepts a standby.
    try:
        engine = create_engine(
            url.set(drivername="postgresql+psycopg", query=defaults | dict(url.query)),
            isolation_level="AUTOCOMMIT",
            client_encoding="utf8",
            **_POOL_OPTIONS,
        )
    except ArgumentError as error:
        raise InvalidInput(
            f"--ledger has an invalid host list: {error}.",
            code="invalid_ledger_url",
            parameter="--ledger",
            hint="Write HOST:PORT,HOST:PORT.",
        ) from None
    except ImportError:
        raise InvalidInput(
            "--ledger needs the PostgreSQL driver psycopg, which is not installed.",
            code="missing_dependency",
            parameter="--ledger",
            hint="Install zoogate with the extra `postgres`.",
        ) from None
    event.listen(engine, "connect", lambda connection, _: _configure_postgresql_connection(connection))
    return engine


def _parse_postgresql_url(url_text: str) -> URL:
    """Parse the value of --ledger. Raise InvalidInput, without showing it, unless it is a PostgreSQL URL."""
    try:
        url = _parse_multi_host_url(url_text)
    except ArgumentError, ValueError:
        url = None
    if url is None or url.get_backend_name() not in ("postgresql", "postgres") or "@" in (url.host or ""):
        raise InvalidInput(
            "--ledger is not a PostgreSQL URL.",
            code="invalid_ledger_url",
            parameter="--ledger",
            hint="Write postgresql://USER@HOST/DATABASE, with any password in PGPASSWORD. Omit it to use SQLite.",
        )
    return url


def _parse_multi_host_url(url_text: str) -> URL:
    """Return the URL, with any list of hosts moved into the query parameters `host` and `port`."""
    match = _MULTI_HOST_URL.fullmatch(url_text)
    if match is None:
        return make_url(url_text)
    url = make_url(match["prefix"] + (match["suffix"] or ""))
    endpoints = list(filter(None, map(_HOST_AND_PORT.fullmatch, match["hosts"].split(","))))
    hosts = ",".join(unquote(endpoint["host"]) for endpoint in endpoints)
    ports = ",".join(endpoint["port"] or str(url.query.get("port", "")) for endpoint in endpoints)
    return url.update_query_dict({"host": hosts, "port": ports})


def _configure_sqlite_connection(connection: Any) -> None:
    """Make each commit of a new SQLite connection durable, and enlarge its page cache."""
    connection.execute("PRAGMA synchronous=FULL")
    connection.execute("PRAGMA cache_size=-16384")  # 16 MB holds the inner index pages of ten million entries.


def _configure_postgresql_connection(connection: Any) -> None:
    """Set the timeouts and durable commits for a new session or, behind a pooler, disable prepared statements.

    A pooler can run each transaction in a different session, so `_configure_postgresql_transaction` applies the
    settings there. It is detected by its process id: it announces its own, since it must route cancel requests.
    """
    (server_pid,) = connection.execute("SELECT pg_backend_pid()").fetchone()
    if server_pid == connection.info.backend_pid:
        connection.execute(_POSTGRESQL_SETTINGS, {"is_local": False})
    else:
        connection.prepare_threshold = None


def _configure_postgresql_transaction(connection: Any) -> None:
    """Apply the timeout and durability settings to this transaction if the connection goes through a pooler."""
    is_pooled = connection.prepare_threshold is None
    if is_pooled:
        connection.execute(_POSTGRESQL_SETTINGS, {"is_local": True})

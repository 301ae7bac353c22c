"""PgBouncer and a hot standby for a temporary PostgreSQL server, each on a Unix socket in its own directory."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support.deployment import wait_until
from tests.support.postgres import PostgresServer

PGBOUNCER_CONFIG = """
[databases]
* = host={server_directory} user=zoogate
[pgbouncer]
unix_socket_dir = {directory}
listen_port = 5432
auth_type = any
pool_mode = transaction
default_pool_size = {pool_size}
server_round_robin = 1
"""


@contextmanager
def create_socket_directory(server):
    """Yield a temporary directory that belongs to the user who runs `server`."""
    with TemporaryDirectory(prefix="zoogate-") as directory:
        shutil.chown(directory, server.directory.stat().st_uid)
        yield Path(directory)


@contextmanager
def run_pgbouncer(server, pool_size):
    """Run PgBouncer in transaction mode in front of `server`, and yield the directory of its socket."""
    executable = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if not executable:
        assert "ZOOGATE_TEST_ALL" not in os.environ, "PgBouncer is not installed"
        pytest.skip("PgBouncer is not installed")
    with create_socket_directory(server) as directory:
        config_path = directory / "pgbouncer.ini"
        config = PGBOUNCER_CONFIG.format(server_directory=server.directory, directory=directory, pool_size=pool_size)
        config_path.write_text(config)
        with subprocess.Popen([executable, "--quiet", config_path], user=directory.stat().st_uid) as process:
            try:
                wait_until((directory / ".s.PGSQL.5432").exists)
                yield directory
            finally:
                process.kill()


@contextmanager
def run_standby(primary):
    """Yield a PostgresServer that replicates `primary`."""
    with create_socket_directory(primary) as directory:
        standby = PostgresServer(directory, fsync=False)
        options = ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
        standby.run_program("pg_basebackup", f"--host={primary.directory}", "--username=zoogate", *options)
        standby.start()
        try:
            yield standby
        finally:
            standby.simulate_crash()

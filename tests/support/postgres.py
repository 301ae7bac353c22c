"""A temporary PostgreSQL server on a private Unix socket, for tests and benchmarks."""

import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

_USER = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.


def find_postgres_programs() -> Path | None:
    """Return the directory of PostgreSQL's programs, which Debian does not put on the PATH."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return Path(initdb).resolve().parent if initdb else None


@dataclass(frozen=True)
class PostgresServer:
    directory: Path
    fsync: bool  # Without it, the data still survives a crash of the server, though not one of the machine.

    def create_database(self) -> str:
        """Create an empty database, and return its URL."""
        name = f"ledger_{secrets.token_hex(4)}"
        self.run_program("createdb", f"--host={self.directory}", "--username=zoogate", name)
        return f"postgresql://zoogate@/{name}?host={self.directory}"

    def start(self) -> None:
        options = f"--options=-c listen_addresses= -c fsync={self.fsync} -k {self.directory}"
        self.run_program("pg_ctl", "start", "--pgdata=data", "--log=log", options)

    def simulate_crash(self) -> None:
        """Stop the server at once, without a checkpoint, so that its next start runs recovery."""
        self.run_program("pg_ctl", "stop", "--pgdata=data", "--mode=immediate")

    def run_program(self, program: str, *arguments: str) -> None:
        command = [f"{find_postgres_programs()}/{program}", *arguments]
        subprocess.run(command, cwd=self.directory, user=_USER, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def run_postgres(fsync: bool) -> Iterator[PostgresServer]:
    """Yield a new PostgreSQL server in a temporary directory, which listens only on a Unix socket."""
    with TemporaryDirectory(prefix="zoogate-") as directory:
        if _USER:
            shutil.chown(directory, _USER)
        server = PostgresServer(Path(directory), fsync)
        server.run_program(
            "initdb", "data", "--username=zoogate", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"
        )
        server.start()
        try:
            yield server
        finally:
            server.simulate_crash()

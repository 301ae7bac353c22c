"""The data directory (`--home`), which holds a server's zoo, ledger and secret."""

import os
import re
import secrets
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from blake3 import blake3
from platformdirs import user_data_path

from zoogate.errors import InvalidInput

NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")

_SECRET_BYTES = 32


def validate_name(name: str, kind: str) -> str:
    """Return `name`, or raise InvalidInput unless it is 1 to 64 of A-Z, a-z, 0-9 and "._-", the first alphanumeric.

    `kind` is "model", "key" or "challenge", for the error message.
    """
    if not NAME_PATTERN.fullmatch(name):
        raise InvalidInput(
            f"{name!r} is not a valid {kind} name.",
            code="invalid_name",
            parameter="NAME",
            value=name,
            hint="Use up to 64 letters, digits, '.', '_' and '-', and start with a letter or digit.",
        )
    return name


@dataclass(frozen=True)
class DataDirectory:
    path: Path
    ledger_url: str | None = field(default=None, repr=False)  # A PostgreSQL URL, or None for SQLite in `path`.

    @staticmethod
    def from_options(path: Path | None, ledger_url: str | None = None) -> DataDirectory:
        """Return the directory for the options `--home` and `--ledger`. The default is the user's data directory."""
        absolute_path = (path or user_data_path("zoogate")).expanduser().absolute()
        # A URL that comes from a file, such as a Kubernetes secret, often ends with a newline.
        return DataDirectory(absolute_path, (ledger_url or "").strip() or None)

    @property
    def zoo_directory(self) -> Path:
        return self.path / "zoo"

    @property
    def challenges_directory(self) -> Path:
        return self.path / "challenges"

    @property
    def compilation_cache(self) -> Path:
        """The directory in which the server caches the networks that it compiles for a GPU."""
        return self.path / "compiled"

    @property
    def ledger_file(self) -> Path:
        return self.path / "ledger.sqlite"

    @property
    def postgresql_marker_file(self) -> Path:
        """The path of a file that exists if the ledger is in PostgreSQL.

        It keeps a command without the URL from creating a second ledger.
        """
        return self.path / "ledger-is-in-postgresql"

    @property
    def secret_file(self) -> Path:
        return self.path / "secret"

    def check_ledger_location(self) -> None:
        """Raise InvalidInput if `ledger_url` selects another kind of database than this directory has used."""
        if self.ledger_url and self.ledger_file.exists():
            raise InvalidInput(
                f"{self.path} has a SQLite ledger, but --ledger or ZOOGATE_LEDGER selects PostgreSQL.",
                code="ledger_is_sqlite",
                parameter="--ledger",
                hint="To use the SQLite ledger, pass --ledger ''. To move it to PostgreSQL, run `backup`, and then "
                "`restore` with a new --home.",
            )
        if not self.ledger_url and self.postgresql_marker_file.exists():
            raise InvalidInput(
                f"the ledger of {self.path} is in PostgreSQL, but neither --ledger nor ZOOGATE_LEDGER is set.",
                code="ledger_is_postgresql",
                parameter="--ledger",
                hint=f"Set its URL. To start a new ledger in SQLite, delete {self.postgresql_marker_file}.",
            )

    def create_directory(self) -> None:
        """Create the directory, accessible only to its owner, unless it exists."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def derive_secret(self, purpose: str) -> bytes:
        """Return a 32-byte key for `purpose`, derived from the secret file, which is created on first use.

        The same `purpose` always gives the same key, which reveals nothing about the keys for other purposes.
        """
        return blake3(self._root_secret, derive_key_context=f"zoogate 1 {purpose}").digest()

    @cached_property
    def _root_secret(self) -> bytes:
        """The contents of the secret file, which is created on first use.

        Raise InvalidInput if it is too short, or if it is missing although a SQLite ledger exists.
        """
        # The ledger is checked first: a concurrent process creates the secret before it writes the ledger.
        has_ledger = self.ledger_file.exists() and self.ledger_file.stat().st_size > 0
        if not self.secret_file.exists():
            if has_ledger:
                raise InvalidInput(
                    f"{self.secret_file} is missing, and the ledger is signed with it.",
                    code="secret_missing",
                    hint="Restore the file from a backup.",
                )
            self._create_secret()
        secret = self.secret_file.read_bytes()
        if len(secret) < _SECRET_BYTES:
            raise InvalidInput(
                f"{self.secret_file} is corrupt: expected {_SECRET_BYTES} bytes; got {len(secret)}.",
                code="secret_corrupt",
                hint="Restore the file from a backup.",
            )
        return secret

    def _create_secret(self) -> None:
        """Write a new random secret durably, unless a concurrent process has created one first."""
        self.create_directory()
        temporary_path = self.path / f".secret.{secrets.token_hex(4)}"
        temporary_path.touch(0o600)
        with temporary_path.open("wb") as file:
            file.write(secrets.token_bytes(_SECRET_BYTES))
            file.flush()
            os.fsync(file.fileno())
        try:
            # Unlike a rename, a hard link never replaces a secret that a concurrent process created first.
            self.secret_file.hardlink_to(temporary_path)
        except FileExistsError:
            pass
        finally:
            temporary_path.unlink()

"""Atomic file writes, and reads of JSON files that have a format version."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zoogate.errors import InvalidInput


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. If the block succeeds, sync that file to disk and rename it to `path`."""
    temporary_path = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def read_versioned_json(path: Path, hint: str, *, version: int) -> Iterator[dict[str, Any]]:
    """Yield the JSON object in `path`, whose `format` must be `version`.

    A KeyError, TypeError or ValueError in the block is reported as a damaged file, with `hint`.
    """
    try:
        fields = json.loads(path.read_bytes())
        check_format_version(path, fields["format"], version)
        yield fields
    except FileNotFoundError, NotADirectoryError:
        raise InvalidInput(f"{path} does not exist.", code="file_not_found", value=path, hint=hint) from None
    except InvalidInput:
        raise
    except (KeyError, TypeError, ValueError) as error:
        message = f"{path} is damaged ({type(error).__name__}: {error})."
        raise InvalidInput(message, code="file_damaged", value=path, hint=hint) from None


def check_format_version(path: Path, version: object, supported_version: int) -> None:
    """Raise InvalidInput unless `version`, the format of the file `path`, is `supported_version`."""
    if version != supported_version:
        message = f"{path} has format {version}, from a later zoogate."
        raise InvalidInput(message, code="unsupported_format", value=version, hint="Upgrade to open it.")

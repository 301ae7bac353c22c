"""Writes into an output directory without overwriting anything, and so that an interrupted export resumes."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from attack_client.export.selection import QUERIES_DIRECTORY
from zoogate.errors import InvalidInput

_STAGING_PREFIX = ".export-"
_HINT = "Set --out to a new or empty directory."


@contextmanager
def stage_files(output_directory: Path, export_hash: str) -> Iterator[Path]:
    """Yield a hidden directory, whose entries move to `output_directory` if the block succeeds.

    The same `export_hash` gives the same directory, so that an export resumes. After a failure, its files stay only if
    it has sent queries. Raise InvalidInput if `output_directory` is not empty, or is locked by another process.
    """
    staging_directory = output_directory / f"{_STAGING_PREFIX}{export_hash}"
    queries_directory = output_directory / QUERIES_DIRECTORY
    root = staging_directory / "files"
    existed = output_directory.exists()
    _require_unused(output_directory, staging_directory)
    root.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(staging_directory / "lock").acquire(timeout=0)
    except Timeout:
        raise _create_output_error(output_directory, "is locked by another process", "output_locked") from None
    with lock:
        try:
            yield root
        except BaseException:
            if not any(queries_directory.glob("**/journal.jsonl")):
                shutil.rmtree(queries_directory, ignore_errors=True)
                shutil.rmtree(staging_directory)
                if not existed and not any(output_directory.iterdir()):
                    output_directory.rmdir()
            raise
        _require_unused(output_directory, staging_directory)
        for path in list(root.iterdir()):
            path.rename(output_directory / path.name)
        shutil.rmtree(staging_directory)


def _require_unused(output_directory: Path, staging_directory: Path) -> None:
    """Raise InvalidInput unless `output_directory` is absent or free for this export.

    It may contain hidden files, and the queries of the unfinished export that owns `staging_directory`.
    """
    if not output_directory.exists():
        return
    if not output_directory.is_dir():
        raise _create_output_error(output_directory, "is a file", "output_not_a_directory")
    own_names = {staging_directory.name, QUERIES_DIRECTORY} if staging_directory.exists() else set()
    for name in sorted({path.name for path in output_directory.iterdir()} - own_names):
        if name.startswith(_STAGING_PREFIX):
            raise _create_output_error(
                output_directory, "contains an unfinished export of other examples", "output_not_empty"
            )
        if not name.startswith("."):
            raise _create_output_error(output_directory, f"is not empty: it contains {name}", "output_not_empty")


def _create_output_error(output_directory: Path, problem: str, code: str) -> InvalidInput:
    """Return an InvalidInput with `code` and the message "--out DIRECTORY `problem`."."""
    message = f"--out {output_directory} {problem}."
    return InvalidInput(message, code=code, parameter="--out", value=str(output_directory), hint=_HINT)

"""Append-only JSON Lines files, from which a killed process loses no completed line."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from zoogate.errors import InvalidInput
from zoogate.receipts import encode_canonical_json


class JsonLinesWriter:
    """Appends each line in a single write, so lines of several threads never interleave."""

    def __init__(self, path: Path) -> None:
        """Open or create `path` for appending, and remove an incomplete last line."""
        self._file = path.open("a+b", buffering=0)
        self._truncate_partial_line()

    def append_record(self, record: dict[str, object]) -> None:
        """Append `record` as one line of canonical JSON. Raise OSError if the disk is full."""
        line = encode_canonical_json(record) + b"\n"
        if self._file.write(line) != len(line):
            raise OSError(f"the disk that holds {self._file.name} is full")

    def close(self) -> None:
        self._file.close()

    def _truncate_partial_line(self) -> None:
        """Remove a last line that a crash or a full disk left without its newline."""
        size = self._file.seek(0, os.SEEK_END)
        while size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
            size -= 1
        self._file.truncate(size)


def read_json_lines[Record](path: Path, parse: Callable[[bytes], Record]) -> Iterator[Record]:
    """Yield `parse(line)` for each complete line of `path`, or nothing if the file does not exist.

    A ValueError of `parse` is raised as InvalidInput.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            if line.endswith(b"\n"):
                yield parse_line(line, path, parse)


def parse_line[Record](line: bytes, path: Path, parse: Callable[[bytes], Record]) -> Record:
    """Return `parse(line)`. Its ValueError is raised as an InvalidInput that says that `path` is corrupt."""
    try:
        return parse(line)
    except ValueError:
        raise create_corrupt_file_error(path) from None


def create_corrupt_file_error(path: Path) -> InvalidInput:
    """Return the error for a JSON Lines file with a line that cannot be parsed."""
    return InvalidInput(
        f"{path} has a corrupt line.",
        code="corrupt_line",
        value=str(path),
        hint="Restore the file, or run into a new output directory.",
    )

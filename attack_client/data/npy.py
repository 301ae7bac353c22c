"""Reads rows of an .npy array, standalone or inside an .npz archive, without loading the array into memory."""

import math
import struct
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from zoogate.errors import InvalidInput

_CHUNK_BYTES = 2**17
# A zip member's local header ends with the lengths of the two fields that precede its data.
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")


class LazyArray(Protocol):
    """The subset of the ndarray interface that does not require loading the whole array."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, rows: slice, /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class _ArrayHeader:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"]

    @property
    def data_bytes(self) -> int:
        """The size of the array's values in bytes, without the header."""
        return math.prod(self.shape) * self.dtype.itemsize

    def map_data(self, file: Path | IO[bytes], offset: int) -> NDArray[Any]:
        """Return a read-only memory map of the array data that starts at byte `offset` of `file`."""
        return np.asarray(np.memmap(file, self.dtype, "r", offset, self.shape, self.order))


def open_npy(path: Path) -> LazyArray:
    """Memory-map the .npy file at `path`, read-only. Raise InvalidInput if it is corrupt, empty or pickled."""
    with _convert_format_errors(str(path)), path.open("rb") as stream:
        header = _read_header(stream, path.stat().st_size, str(path))
        return header.map_data(path, stream.tell())


def list_npz_keys(path: Path) -> list[str]:
    """Return the names of the arrays in the archive at `path`. Raise InvalidInput if it is corrupt."""
    with _convert_format_errors(str(path)), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def open_npz_array(path: Path, key: str) -> LazyArray:
    """Open the array `key` of the archive at `path`: memory-mapped if uncompressed, otherwise decompressed lazily."""
    location = f"{path}, array {key!r}"
    with _convert_format_errors(location), zipfile.ZipFile(path) as archive:
        member = archive.getinfo(f"{key}.npy")
        stream = archive.open(member)  # Keeps the file open after the archive is closed.
        header = _read_header(stream, member.file_size, location)
        if member.compress_type != zipfile.ZIP_STORED:
            return _CompressedArray(stream, header, location)
        with stream, path.open("rb") as file:
            file.seek(member.header_offset)
            field_lengths = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
            return header.map_data(path, file.tell() + sum(field_lengths) + stream.tell())


@contextmanager
def _convert_format_errors(location: str) -> Iterator[None]:
    """Return a context that converts the errors of a corrupt zip or NumPy file to InvalidInput."""
    try:
        yield
    except InvalidInput:
        raise
    # zipfile raises RuntimeError for encryption and unknown compression. NumPy tokenizes a header it cannot parse.
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, TokenError, struct.error) as error:
        raise InvalidInput(
            f"{location} is corrupt or is not a NumPy file ({error}).",
            code="corrupt_array",
            hint="Copy or save it again.",
        ) from error


def _read_header(stream: IO[bytes], file_bytes: int, location: str) -> _ArrayHeader:
    """Read and validate the header of an .npy file of `file_bytes` bytes, leaving `stream` at the array data."""
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, is_fortran_order, dtype = np.lib.format.read_array_header_2_0(stream)
    header = _ArrayHeader(shape or (1,), dtype, "F" if is_fortran_order else "C")
    if dtype.hasobject:
        raise InvalidInput(
            f"{location} contains pickled objects, which can execute code when loaded.",
            code="pickled_data",
            hint="Save numbers or strings.",
        )
    if header.data_bytes == 0:
        raise InvalidInput(
            f"{location} is empty: its shape is {shape}.", code="empty_array", hint="Save at least one image."
        )
    if stream.tell() + header.data_bytes > file_bytes:
        raise EOFError(f"it is too short for its shape {shape}")
    return header


class _CompressedArray:
    """A compressed array that is decompressed into an anonymous temporary file, up to the last row that was read."""

    def __init__(self, stream: IO[bytes], header: _ArrayHeader, location: str) -> None:
        """Map a temporary file for the array of `header`, into which `stream` is decompressed on demand.

        The file and `stream` are closed when this object is collected.
        """
        self.shape = header.shape
        self.dtype = header.dtype
        self._stream = stream
        self._header = header
        self._location = location
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - closed when this object is collected.
        weakref.finalize(self, self._file.close)
        weakref.finalize(self, stream.close)
        self._file.truncate(header.data_bytes)
        self._array = header.map_data(self._file, 0)
        self._file.seek(0)
        self._decompressed_bytes = 0
        self._error: InvalidInput | None = None
        self._lock = threading.Lock()

    def __getitem__(self, rows: slice, /) -> NDArray[Any]:
        """Return `rows`, after decompressing up to the last of them. Thread-safe.

        Raise InvalidInput if the stream is corrupt before that row.
        """
        # In Fortran order, each row spans the whole file.
        row_count = rows.indices(self.shape[0])[1] if self._header.order == "C" else self.shape[0]
        required_bytes = self._header.data_bytes // self.shape[0] * row_count
        with self._lock:
            while self._decompressed_bytes < required_bytes:
                # After an error the stream's offset is undefined, so it would return the pixels of other images.
                if self._error:
                    raise self._error
                try:
                    self._decompress_chunk()
                except InvalidInput as error:
                    self._error = error
        return self._array[rows]

    def _decompress_chunk(self) -> None:
        """Append the stream's next chunk to the temporary file.

        Raise InvalidInput if it is truncated or not writable.
        """
        try:
            with _convert_format_errors(self._location):
                chunk = memoryview(self._stream.read(_CHUNK_BYTES))
                if not chunk:
                    raise EOFError("it is truncated")
            # A write through the memory map would raise SIGBUS on a full disk.
            while chunk:
                written_bytes = self._file.write(chunk)
                chunk = chunk[written_bytes:]
        except OSError as error:
            raise InvalidInput(
                f"{self._location} cannot be decompressed into {tempfile.gettempdir()}: {error}.",
                code="decompression_failed",
                hint="Set TMPDIR to a directory with free space, or save the file uncompressed with numpy.savez.",
            ) from error
        self._decompressed_bytes = self._file.tell()

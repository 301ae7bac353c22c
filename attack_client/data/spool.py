"""An anonymous temporary file of arrays, which gives random access to a source that is slow or sequential."""

import os
import tempfile
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoogate.errors import InvalidInput


class _Extent(NamedTuple):
    offset: int
    byte_count: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Spool:
    """Stores one array per index. It is thread-safe, and only the arrays' offsets are kept in memory."""

    def __init__(self, location: str) -> None:
        """Create an empty temporary file, which is closed with this object. `location` names the data in errors."""
        self.byte_count = 0
        self._location = location
        self._extents: dict[int, _Extent] = {}
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - closed when this object is collected.
        weakref.finalize(self, self._file.close)

    def __contains__(self, index: int) -> bool:
        return index in self._extents

    def write_array(self, index: int, array: NDArray[Any]) -> None:
        """Append `array` to the file, under `index`. Raise InvalidInput if it cannot be written, as on a full disk."""
        content = memoryview(array.tobytes())
        with self._lock:
            extent = _Extent(self.byte_count, len(content), array.shape, array.dtype)
            try:
                while content:
                    written_bytes = os.pwrite(self._file.fileno(), content, self.byte_count)
                    self.byte_count += written_bytes
                    content = content[written_bytes:]
            except OSError as error:
                raise InvalidInput(
                    f"{self._location} cannot be buffered in {tempfile.gettempdir()}: {error.strerror}.",
                    code="buffering_failed",
                    hint="Set TMPDIR to a directory with free space, or evaluate fewer images.",
                ) from error
            self._extents[index] = extent

    def read_array(self, index: int) -> NDArray[Any]:
        """Return a read-only copy of the array that was written at `index`."""
        extent = self._extents[index]
        content = os.pread(self._file.fileno(), extent.byte_count, extent.offset)
        return np.frombuffer(content, extent.dtype).reshape(extent.shape)

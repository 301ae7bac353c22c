"""Memory allocation: the settings of glibc's malloc, on which the memory limit depends, and its failures."""

import ctypes
import platform
import re
import sys

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # From malloc.h.
_OUT_OF_MEMORY = re.compile(
    "out of memory|(can.t|failed to) allocate memory|ALLOC(ATION)?_FAILED|bad_alloc", re.IGNORECASE
)


def tune_allocator() -> None:
    """Make glibc's malloc use one arena, and keep freed memory for reuse. Call it before any thread starts."""
    if _LIBC:
        # Each further arena would keep the top of its heap, which no trim gives back.
        _LIBC.mallopt(_ARENA_MAX, 1)
        # Otherwise each batch's activations go back to the system, and are paged in again for the next.
        _LIBC.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        _LIBC.mallopt(_TRIM_THRESHOLD, 512 * 2**20)


def trim_heap() -> None:
    """Return the free pages of the heap to the operating system. It does nothing without glibc."""
    if _LIBC:
        _LIBC.malloc_trim(0)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is a failed allocation, on the host or on a GPU.

    torch's CPU allocator, CUDA's libraries and ONNX Runtime report it only in the message of a generic error.
    """
    torch = sys.modules.get("torch")  # A server that has not imported it has none of its errors.
    if isinstance(error, MemoryError) or (torch and isinstance(error, torch.OutOfMemoryError)):
        return True
    return bool(_OUT_OF_MEMORY.search(str(error)))

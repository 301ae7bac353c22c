"""Copies a request's images into private memory, and hashes them. Neither operation holds the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from blake3 import blake3

from model_server.runtime.backends.onnxruntime import CORES
from zoogate.arrays import Pixels

Allocator = Callable[[Sequence[int], np.dtype[Any]], Pixels]  # From a shape and a dtype, to an uninitialized array.

_MIN_BACKGROUND_BYTES = 2 * 2**20  # Hashing less takes less time than waking a thread.
_MIN_BYTES_PER_THREAD = 4 * 2**20
_MAX_THREADS = min(4, CORES // 4)  # With few cores, the model needs them all.

_executor = ThreadPoolExecutor(4 * CORES, thread_name_prefix="request")


def copy_array(source: Pixels, allocate: Allocator) -> Pixels:
    """Return a copy of the contiguous `source`, in memory from `allocate`."""
    destination = allocate(source.shape, source.dtype)
    thread_count = _count_threads(source)
    if thread_count == 1:
        destination[...] = source
    else:
        chunks = (np.array_split(array.reshape(-1), thread_count) for array in (destination, source))
        list(_executor.map(np.copyto, *chunks))
    return destination


def start_hashing(header: bytes, images: Pixels, suffixes: Sequence[bytes]) -> Callable[[], str]:
    """Start hashing `header`, `images` and `suffixes`, and return a function that waits for the BLAKE3 hex digest.

    Large `images` are hashed in the background, so they must not change until then.
    """

    def compute_digest() -> str:
        """Return the BLAKE3 hash of `header`, the bytes of `images`, and `suffixes`, in hexadecimal."""
        hasher = blake3(header, max_threads=_count_threads(images))
        hasher.update(images.reshape(-1).view(np.uint8).data)
        for suffix in suffixes:
            hasher.update(suffix)
        return hasher.hexdigest()

    if images.nbytes >= _MIN_BACKGROUND_BYTES:
        return _executor.submit(compute_digest).result
    digest = compute_digest()
    return lambda: digest


def _count_threads(array: Pixels) -> int:
    """Return how many threads copy or hash `array`: one for each 4 MiB, from 1 up to `_MAX_THREADS`."""
    return min(_MAX_THREADS, array.nbytes // _MIN_BYTES_PER_THREAD) or 1

"""Conversions and copies between NumPy arrays and torch tensors on any device. They never import torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zoogate.arrays import Pixels, get_array_namespace
from zoogate.errors import InvalidInput

type AnyArray = Any  # A NumPy array, or a torch tensor on any device.


def as_numpy(values: Any, parameter: str) -> Pixels:
    """Return `values` as a NumPy array on the host, without a copy where possible. A float tensor becomes float32.

    Raise InvalidInput, naming `parameter`, if they cannot be converted.
    """
    if hasattr(values, "detach"):  # A torch tensor, perhaps on a GPU, or of a float type that NumPy lacks.
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    try:
        return np.asarray(values)
    except (ValueError, RuntimeError, TypeError) as error:
        raise InvalidInput(
            f"{parameter} cannot be converted to an array: {error}", code="not_an_array", parameter=parameter
        ) from None


def copy_like(array: Pixels, reference: AnyArray) -> AnyArray:
    """Return a copy of `array` in the library, and on the device, of `reference`."""
    if isinstance(reference, np.ndarray):
        return array.copy()
    return get_array_namespace(reference).tensor(array, device=reference.device)


def concatenate_arrays(arrays: Sequence[AnyArray]) -> AnyArray:
    """Join arrays of one library along the first axis. A single array is returned without a copy."""
    return arrays[0] if len(arrays) == 1 else get_array_namespace(arrays[0]).concatenate(arrays)


def concatenate_on_host(arrays: Sequence[AnyArray], buffer: memoryview | None = None) -> Pixels:
    """Join image batches of any library and device into one NumPy array: uint8 if the first is, and else float32.

    The result is written into `buffer` if one is given. Without one, a single batch is returned as by `as_numpy`.
    """
    first = arrays[0]
    if buffer is None and len(arrays) == 1:
        return as_numpy(first, "images")
    shape = (sum(map(len, arrays)), *first.shape[1:])
    output: Pixels = np.ndarray(shape, np.uint8 if first.itemsize == 1 else np.float32, buffer)
    end = 0
    for array in arrays:
        start, end = end, end + len(array)
        if isinstance(array, np.ndarray):
            output[start:end] = array
        else:
            get_array_namespace(array).from_numpy(output[start:end]).copy_(array)
    return output

"""Array type aliases, and support for code that runs on both NumPy arrays and torch tensors."""

import sys
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Floats = NDArray[np.floating[Any]]  # float32, but NumPy's type stubs widen it in arithmetic.
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Columns = NDArray[Any]  # One column of results, or a structured array of several.
Pixels = NDArray[Any]  # float32 in [0,1], or uint8 in 0..255.

Array = TypeVar("Array", NDArray[Any], "Tensor")


def get_array_namespace(array: object) -> Any:
    """Return the module `numpy` or `torch`, whichever `array` belongs to, without importing torch."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def to_unit_range(pixels: Pixels) -> Floats:
    """Scale uint8 `pixels` to float32 in [0,1]. Floats are returned unchanged."""
    return pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels

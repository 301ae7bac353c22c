"""Input and output conventions that apply to both imported models and external endpoints."""

import numpy as np

from zoogate.arrays import Pixels

INT8_PIXEL_OFFSET = 128  # An int8 input takes the 8-bit level minus this offset.
_IMAGENET_WITH_BACKGROUND = 1001


def encode_integer_pixels(levels: Pixels, dtype: np.dtype) -> Pixels:
    """Return `levels`, from 0 to 255, rounded and cast to the integer `dtype`. For int8, 128 is subtracted."""
    encoded: Pixels = (np.rint(levels) - (INT8_PIXEL_OFFSET if dtype == np.int8 else 0)).astype(dtype)
    return encoded


def has_background_class(output_width: int, requested: bool | None) -> bool:
    """Return whether class 0 is a background class to drop: `requested` or, if None, whether `output_width` is 1001."""
    return output_width == _IMAGENET_WITH_BACKGROUND if requested is None else requested

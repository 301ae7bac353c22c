"""Bilinear resizing for NumPy and torch, as a matrix for each axis, whose transposes carry a gradient back."""

from functools import cache
from typing import Any, cast

import numpy as np

from zoogate.arrays import Array, Floats, get_array_namespace


def resize_images(images: Array, height: int, width: int) -> Array:
    """Resize the last two axes bilinearly, with antialiasing. At the same size, `images` itself is returned."""
    if images.shape[-2:] == (height, width):
        return images
    rows, columns = _get_weights(height, images.shape[-2], images), _get_weights(width, images.shape[-1], images)
    return cast(Array, rows @ images @ columns.T)


def resize_backward(gradients: Array, height: int, width: int) -> Array:
    """Return the gradients for images of `height` and `width`, from those for the resized images."""
    if gradients.shape[-2:] == (height, width):
        return gradients
    rows = _get_weights(gradients.shape[-2], height, gradients)
    return cast(Array, rows.T @ gradients @ _get_weights(gradients.shape[-1], width, gradients))


def _get_weights(new_size: int, old_size: int, reference: Any) -> Any:
    """Return the interpolation matrix in the array library, and on the device, of `reference`."""
    return get_array_namespace(reference).asarray(_compute_weights(new_size, old_size), device=reference.device)


@cache
def _compute_weights(new_size: int, old_size: int) -> Floats:
    """Return the `new_size`×`old_size` interpolation matrix of one axis.

    A triangle about each new pixel's centre, widened when shrinking so that no old pixel is skipped.
    """
    offsets = (np.arange(new_size)[:, None] + 0.5) * old_size / new_size - (np.arange(old_size) + 0.5)
    weights = (1 - abs(offsets) / max(old_size / new_size, 1)).clip(min=0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)

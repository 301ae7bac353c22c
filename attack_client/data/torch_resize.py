"""Reproduces torch's antialiased resize of uint8 images exactly, without importing torch.

The filters are Pillow's, but torch rounds their weights to 16 bits where Pillow keeps 22. That changes some results.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_FILTER_RADII = {"bilinear": 1, "bicubic": 2}
_MAX_WEIGHT_BITS = 22


def resize_like_torch(image: Image.Image, size: tuple[int, int], interpolation: str) -> Image.Image:
    """Return the 8-bit `image` at `size` (width, height). `interpolation` is `bilinear` or `bicubic`."""
    pixels = _resize_rows(np.asarray(image).swapaxes(0, 1), size[0], interpolation)
    return Image.fromarray(_resize_rows(pixels.swapaxes(0, 1), size[1], interpolation))


def _resize_rows(pixels: NDArray[np.uint8], row_count: int, interpolation: str) -> NDArray[np.uint8]:
    """Resample axis 0 of `pixels` to `row_count` in fixed-point arithmetic."""
    if len(pixels) == row_count:
        return pixels
    indices, weights = _compute_filter_taps(len(pixels), row_count, interpolation)
    fraction_bits = 0
    while fraction_bits < _MAX_WEIGHT_BITS and int(0.5 + weights.max() * 2 ** (fraction_bits + 1)) < 2**15:
        fraction_bits += 1
    integer_weights = np.trunc(weights * 2**fraction_bits + np.copysign(0.5, weights)).astype(np.int32)
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    total = np.full((row_count, rows.shape[1]), 2 ** (fraction_bits - 1), np.int32)
    for tap in range(indices.shape[1]):
        total += rows[indices[:, tap]] * integer_weights[:, tap, None]
    return (total >> fraction_bits).clip(0, 255).astype(np.uint8).reshape(row_count, *pixels.shape[1:])


def _compute_filter_taps(
    input_size: int, output_size: int, interpolation: str
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the input indices and their normalized weights, each of shape (output_size, tap_count)."""
    scale = input_size / output_size
    filter_scale = max(scale, 1)
    radius = _FILTER_RADII[interpolation] * filter_scale
    centers = scale * (np.arange(output_size)[:, None] + 0.5)
    starts = np.maximum((centers - radius + 0.5).astype(np.int64), 0)
    stops = np.minimum((centers + radius + 0.5).astype(np.int64), input_size)
    indices = starts + np.arange((stops - starts).max())
    x = np.abs((indices - centers + 0.5) * (1 / filter_scale))
    if interpolation == "bilinear":
        weights = np.maximum(1 - x, 0)
    else:  # Keys' cubic with a = -0.5.
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2) * (x < 2)
    weights = weights * (indices < stops)
    return np.minimum(indices, input_size - 1), weights / weights.sum(axis=1, keepdims=True)

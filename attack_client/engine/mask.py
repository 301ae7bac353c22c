"""The region of the image that an attack may change."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from math import ceil, sqrt

import numpy as np

from zoogate.arrays import Bools, Floats, Ints

_MIN_PACKED_SIDE = 3  # Attacks split an image into tiles and windows.
_UNUSED = -1


@dataclass(frozen=True, eq=False)
class Mask:
    pixels: Bools  # H×W at the model's input size, and true where a pixel may change. At least one is.

    @cached_property
    def label(self) -> str:
        """A hash of the region and its size, such as "3fa29c1e07b4 (256 of 1024 pixels)".

        It identifies the region in a run, whichever file it came from.
        """
        digest = sha256(f"{self.pixels.shape}".encode() + np.packbits(self.pixels).tobytes()).hexdigest()
        return f"{digest[:12]} ({self.pixels.sum()} of {self.pixels.size} pixels)"

    @cached_property
    def cropped_layout(self) -> PixelLayout:
        """The layout of the region's bounding box, in which a square stays a square. Other pixels in it are unused."""
        rows, columns = self.pixels.nonzero()
        indices = np.where(self.pixels, np.arange(self.pixels.size).reshape(self.pixels.shape), _UNUSED)
        return PixelLayout(indices[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1])

    @cached_property
    def packed_layout(self) -> PixelLayout:
        """The region's pixels in a rectangle of about their number. A rectangular region is only cropped.

        Both are traversed in Z-order, so that most neighbors stay neighbors.
        """
        box = self.cropped_layout.indices
        sources = box.ravel()[_compute_z_order(*box.shape)]
        sources = sources[sources != _UNUSED]
        height = max(round(sqrt(len(sources) * box.shape[0] / box.shape[1])), _MIN_PACKED_SIDE)
        width = max(ceil(len(sources) / height), _MIN_PACKED_SIDE)
        height = max(ceil(len(sources) / width), _MIN_PACKED_SIDE)
        indices = np.full(height * width, _UNUSED)
        indices[_compute_z_order(height, width)[: len(sources)]] = sources
        return PixelLayout(indices.reshape(height, width))


class PixelLayout:
    """Converts between images and smaller ones that hold only some of their pixels."""

    def __init__(self, indices: Ints) -> None:
        """Map a small image to pixels of the full one.

        `indices` has the small image's size, with each pixel's flat index in the full image, or -1 if unused.
        """
        self.indices, self.is_used = indices, indices != _UNUSED
        self._positions = np.flatnonzero(self.is_used)
        self._sources = indices.ravel()[self._positions]

    def extract_pixels(self, image: Floats, fill_value: float) -> Floats:
        """Return the small image of `image`, C×H×W, with `fill_value` in its unused pixels."""
        small = np.full((len(image), self.indices.size), fill_value, np.float32)
        small[:, self._positions] = image.reshape(len(image), -1)[:, self._sources]
        return small.reshape(-1, *self.indices.shape)

    def insert_pixels(self, small_images: Floats, image: Floats) -> Floats:
        """Return N×C×H×W: a copy of `image` for each of `small_images`, with its pixels."""
        points = np.repeat(image.reshape(1, len(image), -1), len(small_images), axis=0)
        points[:, :, self._sources] = small_images.reshape(*small_images.shape[:2], -1)[:, :, self._positions]
        return points.reshape(-1, *image.shape)


def _compute_z_order(height: int, width: int) -> Ints:
    """Return the flat indices of a grid in the order of their interleaved row and column bits."""
    rows, columns = np.indices((height, width)).reshape(2, -1)
    bits = np.arange(max(height, width).bit_length())[:, None]
    codes = ((2 * (rows >> bits & 1) + (columns >> bits & 1)) << 2 * bits).sum(axis=0)
    return np.asarray(codes.argsort(), np.int64)

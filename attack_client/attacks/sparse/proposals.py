"""Random pixels for the searches without gradients."""

import numpy as np
from numpy.random import Generator

from zoogate.arrays import Floats, Ints

_NEIGHBOR_OFFSETS = np.array(
    [(0, 1), (1, 0), (0, -1), (-1, 0)] * 2 + [(1, 1), (1, -1), (-1, 1), (-1, -1), (0, 2), (2, 0), (0, -2), (-2, 0)]
)
_CONTRAST_FLOOR = 0.1  # The weight of a bound that a value already has.


def sample_neighbors(rng: Generator, positions: Ints, shape: tuple[int, ...]) -> Ints:
    """Return a random flat pixel index within 2 pixels of each of `positions`, wrapping at the borders of `shape`."""
    _, height, width = shape
    offsets = _NEIGHBOR_OFFSETS[rng.integers(len(_NEIGHBOR_OFFSETS), size=len(positions))]
    rows, columns = (positions // width + offsets[:, 0]) % height, (positions % width + offsets[:, 1]) % width
    neighbors: Ints = rows * width + columns
    return neighbors


def sample_corner_colors(rng: Generator, clean_colors: Floats) -> Floats:
    """Return colours of 0s and 1s for the C×K `clean_colors`. The farther bound of a value is the likelier."""
    probabilities = (1 - clean_colors + _CONTRAST_FLOOR) / (1 + 2 * _CONTRAST_FLOOR)
    return (rng.random(clean_colors.shape) < probabilities).astype(np.float32)

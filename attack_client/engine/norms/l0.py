"""The L0 size: the number of pixels that change, in any channel."""

from math import prod
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from attack_client.engine.norms.base import IMAGE_AXES, Norm
from zoogate.arrays import Array, get_array_namespace


class L0(Norm):
    name = "l0"
    display_name = "L0"
    is_discrete = is_sparse = True

    def __reduce__(self) -> str:
        return "L0_NORM"

    def compute_norm(self, perturbation: Array) -> Array:
        """Return the number of pixels that change in any channel, for each image, with the three axes kept."""
        xp = get_array_namespace(perturbation)
        is_changed = xp.any(perturbation != 0, axis=-3, keepdims=True)
        return cast(Array, xp.sum(is_changed, axis=IMAGE_AXES, keepdims=True, dtype=perturbation.dtype))

    def compute_verified_norm(self, magnitudes: NDArray[np.float64]) -> float:
        """Return the number of pixels at which any channel of the C×H×W `magnitudes` is not zero."""
        return float(np.count_nonzero(magnitudes.max(axis=0)))

    def project_onto_ball(self, perturbation: Array, radius: Any) -> Array:
        """Keep the `radius` pixels of `perturbation` that have the largest L2 norms, and set the others to zero."""
        energies = get_array_namespace(perturbation).sum(perturbation * perturbation, axis=-3, keepdims=True)
        return cast(Array, perturbation * select_top_pixels(energies, radius))

    def compute_diameter(self, shape: tuple[int, ...]) -> float:
        """Return the pixel count of an image of `shape`."""
        return float(prod(shape[1:]))


def select_top_pixels(scores: Any, count: Any) -> Any:
    """Return the mask of the `count` highest of each image's 1×H×W `scores`. `count` is a float or N×1×1×1."""
    xp = get_array_namespace(scores)
    order = xp.argsort(-scores.reshape(*scores.shape[:-3], -1), axis=-1, stable=True)
    ranks = xp.argsort(order, axis=-1).reshape(scores.shape)
    return ranks + 1 <= count


L0_NORM = L0()

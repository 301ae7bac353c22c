"""The size of a patch: the side of the smallest square that contains every changed pixel."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from attack_client.engine.norms.base import Norm
from zoogate.arrays import Array, get_array_namespace


def create_interval_mask(starts: Any, length: Any, size: int) -> Any:
    """Return whether each of `size` indices, along the last axis, is one of the `length` that begin at `starts`."""
    offsets = get_array_namespace(starts).arange(size, device=starts.device) - starts
    return (offsets >= 0) & (offsets < length)


def compute_window_sums(values: Any, side: Any) -> Any:
    """Return the sum of `values` in the square of `side` that has each pixel as its top-left corner.

    The last two axes are the image's, whose border clips the squares. `side` is a float or N×1×1×1.
    """
    xp = get_array_namespace(values)
    row_bands, column_bands = (
        xp.asarray(create_interval_mask(xp.arange(size, device=values.device)[:, None], side, size), dtype=values.dtype)
        for size in values.shape[-2:]
    )
    return row_bands @ values @ column_bands.swapaxes(-1, -2)


class PatchNorm(Norm):
    name = "patch"
    display_name = "patch side"
    is_discrete = is_sparse = True

    def __reduce__(self) -> str:
        return "PATCH_NORM"

    def compute_norm(self, perturbation: Array) -> Array:
        """Return the side of the smallest square around each image's changed pixels, with the three axes kept."""
        xp = get_array_namespace(perturbation)
        is_changed = xp.any(perturbation != 0, axis=-3)
        extents = []
        for axis in (-1, -2):
            has_change = xp.any(is_changed, axis=axis)
            counts = has_change.cumsum(-1)
            is_within_extent = has_change | ((counts > 0) & (counts < counts[..., -1:]))
            extents.append(xp.sum(is_within_extent, axis=-1, keepdims=True, dtype=perturbation.dtype))
        return cast(Array, xp.maximum(*extents)[..., None, None])

    def compute_verified_norm(self, magnitudes: NDArray[np.float64]) -> float:
        """Return the side of the smallest square around the non-zero pixels of the C×H×W `magnitudes`."""
        _, rows, columns = np.nonzero(magnitudes)
        return float(max(np.ptp(rows), np.ptp(columns)) + 1) if rows.size else 0.0

    def project_onto_ball(self, perturbation: Array, radius: Any) -> Array:
        """Return `perturbation`, zeroed outside each image's square of side `radius` with the largest L2 norm."""
        height, width = perturbation.shape[-2:]
        energy = get_array_namespace(perturbation).sum(perturbation * perturbation, axis=-3, keepdims=True)
        sums = compute_window_sums(energy, radius)
        corners = sums.reshape(*sums.shape[:-2], 1, -1).argmax(-1)[..., None]
        in_rows = create_interval_mask(corners // width, radius, height).swapaxes(-1, -2)
        return cast(Array, perturbation * (in_rows & create_interval_mask(corners % width, radius, width)))

    def compute_diameter(self, shape: tuple[int, ...]) -> float:
        return float(max(shape[-2:]))

    def get_initial_radius(self, shape: tuple[int, ...]) -> float:
        """Return an eighth of the image's shorter side in pixels, and at least 1."""
        return float(max(min(shape[-2:]) // 8, 1))


PATCH_NORM = PatchNorm()

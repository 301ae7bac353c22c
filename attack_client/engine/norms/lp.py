"""The L∞, L2 and L1 norms."""

from math import floor, prod, sqrt
from typing import Any, cast

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from attack_client.engine.norms.base import IMAGE_AXES, Norm
from zoogate.arrays import Array, Floats, get_array_namespace

_MIN_DIVISOR = 1e-30


def is_whole_pixel_level(distance: float) -> bool:
    """Return whether `distance` is n/255 for an integer n from 1 to 254, up to float32 rounding."""
    level = distance * 255
    return 0.5 < level < 254.5 and abs(level - round(level)) < 1e-3


class Linf(Norm):
    name = "linf"
    display_name = "L∞"

    def __reduce__(self) -> str:
        return "LINF_NORM"

    @property
    def dual(self) -> Norm:
        return L1_NORM

    def compute_norm(self, perturbation: Array) -> Array:
        """Return the largest absolute value of each image's perturbation, with the three axes kept."""
        return cast(Array, get_array_namespace(perturbation).amax(abs(perturbation), axis=IMAGE_AXES, keepdims=True))

    def compute_verified_norm(self, magnitudes: NDArray[np.float64]) -> float:
        return float(magnitudes.max())

    def compute_steepest_direction(self, gradient: Array) -> Array:
        """Return the sign of `gradient`."""
        return cast(Array, get_array_namespace(gradient).sign(gradient))

    def project_onto_ball(self, perturbation: Array, radius: Any) -> Array:
        """Clip each value of `perturbation` to [−`radius`, `radius`]."""
        if isinstance(radius, float) or isinstance(perturbation, np.ndarray):
            return perturbation.clip(-radius, radius)
        # With two tensors as bounds, one call of torch's clip takes three times as long as these two.
        return perturbation.clip(min=-radius).clip(max=radius)

    def sample_unit_ball(self, rng: Generator, shape: tuple[int, ...]) -> Floats:
        """Return an array of `shape` with independent uniform values in [−1, 1)."""
        perturbation = rng.random(shape, np.float32)
        perturbation *= 2
        perturbation -= 1
        return perturbation

    def compute_diameter(self, shape: tuple[int, ...]) -> float:
        return 1.0

    def get_attack_radius(self, radius: float, is_uint8: bool) -> float:
        """Return the radius to give an attack: for 8-bit pixels, `radius` rounded down to a multiple of 1/255."""
        return floor(radius * 255 + 1e-9) / 255 if is_uint8 else super().get_attack_radius(radius, is_uint8)

    def get_initial_radius(self, shape: tuple[int, ...]) -> float:
        return 8 / 255

    def format_distance(self, distance: float) -> str:
        """Return text such as "8/255" for a distance of whole 8-bit levels."""
        return f"{round(distance * 255)}/255" if is_whole_pixel_level(distance) else super().format_distance(distance)


class L2(Norm):
    name = "l2"
    display_name = "L2"

    def __reduce__(self) -> str:
        return "L2_NORM"

    @property
    def dual(self) -> Norm:
        return self

    def compute_norm(self, perturbation: Array) -> Array:
        """Return the Euclidean length of each image's perturbation, with the three axes kept."""
        xp = get_array_namespace(perturbation)
        return cast(Array, xp.sqrt(xp.sum(perturbation * perturbation, axis=IMAGE_AXES, keepdims=True)))

    def compute_verified_norm(self, magnitudes: NDArray[np.float64]) -> float:
        return float((magnitudes.ravel() ** 2).sum() ** 0.5)

    def compute_steepest_direction(self, gradient: Array) -> Array:
        """Return each image's `gradient` scaled to a length of 1; zero for zero."""
        # Without this scaling, the squares of a small gradient would underflow.
        scaled = gradient / LINF_NORM.compute_norm(gradient).clip(min=_MIN_DIVISOR)
        unit: Array = scaled / self.compute_norm(scaled).clip(min=_MIN_DIVISOR)
        return unit

    def project_onto_ball(self, perturbation: Array, radius: Any) -> Array:
        """Scale each image's `perturbation` down to the length `radius` if it is longer."""
        return cast(Array, perturbation * (radius / self.compute_norm(perturbation).clip(min=_MIN_DIVISOR)).clip(max=1))

    def sample_unit_ball(self, rng: Generator, shape: tuple[int, ...]) -> Floats:
        """Return a uniformly random point of `shape` in the L2 ball of radius 1."""
        direction: Floats = self.compute_steepest_direction(rng.standard_normal(shape, np.float32))
        return direction * float(rng.random() ** (1 / prod(shape)))

    def compute_diameter(self, shape: tuple[int, ...]) -> float:
        return sqrt(prod(shape))


class L1(Norm):
    name = "l1"
    display_name = "L1"
    is_sparse = True

    def __reduce__(self) -> str:
        return "L1_NORM"

    @property
    def dual(self) -> Norm:
        return LINF_NORM

    def compute_norm(self, perturbation: Array) -> Array:
        """Return the sum of the absolute values of each image's perturbation, with the three axes kept."""
        return cast(Array, get_array_namespace(perturbation).sum(abs(perturbation), axis=IMAGE_AXES, keepdims=True))

    def compute_verified_norm(self, magnitudes: NDArray[np.float64]) -> float:
        return float(magnitudes.ravel().sum())

    def compute_steepest_direction(self, gradient: Array) -> Array:
        """Return the perturbation of L1 norm 1 that changes only the values with the largest absolute gradient."""
        largest: Array = get_array_namespace(gradient).sign(gradient) * (
            abs(gradient) == LINF_NORM.compute_norm(gradient)
        )
        unit: Array = largest / self.compute_norm(largest).clip(min=1)
        return unit

    def project_onto_ball(self, perturbation: Array, radius: Any) -> Array:
        """Return `perturbation`, with each image's values soft-thresholded to an L1 norm of at most `radius`."""
        xp, magnitudes = get_array_namespace(perturbation), abs(perturbation)
        if getattr(magnitudes, "is_cpu", True):
            threshold = self._iterate_threshold(magnitudes, radius)
        else:
            threshold = self._sort_for_threshold(magnitudes, radius)
        return cast(Array, xp.sign(perturbation) * (magnitudes - threshold).clip(min=0))

    def _iterate_threshold(self, magnitudes: Any, radius: Any) -> Any:
        """Return each image's amount to subtract from `magnitudes`, clipped at 0, for a sum of at most `radius`.

        It uses Michelot's iteration, which on a CPU is faster than a sort.
        """
        xp = get_array_namespace(magnitudes)
        threshold, support = 0 * self.compute_norm(magnitudes), magnitudes > 0
        while True:
            count = xp.sum(support, axis=IMAGE_AXES, keepdims=True, dtype=magnitudes.dtype)
            threshold = xp.maximum(threshold, (self.compute_norm(magnitudes * support) - radius) / count.clip(min=1))
            previous, support = support, magnitudes > threshold
            if bool((support == previous).all()):
                return threshold

    def _sort_for_threshold(self, magnitudes: Any, radius: Any) -> Any:
        """Return the same threshold as `_iterate_threshold` for torch tensors, by a sort and with no device read."""
        sums = magnitudes.flatten(-3).sort(descending=True).values.cumsum(-1)[..., None, None, :]
        counts = get_array_namespace(sums).arange(1, sums.shape[-1] + 1, device=sums.device)
        return ((sums - radius) / counts).amax(-1, keepdim=True).clip(min=0)

    def sample_unit_ball(self, rng: Generator, shape: tuple[int, ...]) -> Floats:
        """Return a uniformly random point of `shape` in the L1 ball of radius 1."""
        perturbation = rng.laplace(size=shape)
        return np.asarray(perturbation / (abs(perturbation).sum() + rng.exponential()), np.float32)

    def compute_diameter(self, shape: tuple[int, ...]) -> float:
        return float(prod(shape))


LINF_NORM, L2_NORM, L1_NORM = Linf(), L2(), L1()

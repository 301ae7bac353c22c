"""The interface of a threat model's size measure, with the behavior that most of them share."""

from abc import ABC, abstractmethod
from math import floor
from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from zoogate.arrays import Array, Floats
from zoogate.errors import InvalidInput
from zoogate.settings import parse_eps

IMAGE_AXES = (-3, -2, -1)


class Norm(ABC):
    """The size of a perturbation, for NumPy and torch alike. It acts on the last three axes: an image, or a batch.

    Each is a singleton, which attacks compare with `is`, so `__reduce__` pickles it by its name in its module.
    """

    name: ClassVar[str]  # The value of --norm, which runs store.
    display_name: ClassVar[str]
    # The size depends only on which pixels change, and is an integer. Radii are then integers, and rounding to 8 bits
    # cannot increase a size.
    is_discrete: ClassVar[bool] = False
    is_sparse: ClassVar[bool] = False  # Its strongest perturbations saturate a few pixels, and leave the others.

    @abstractmethod
    def __reduce__(self) -> str: ...

    @abstractmethod
    def compute_norm(self, perturbation: Array) -> Array:
        """Return the size of each image's perturbation, with the three axes kept so that it broadcasts."""

    @abstractmethod
    def compute_verified_norm(self, magnitudes: NDArray[np.float64]) -> float:
        """Return the size of one C×H×W array of absolute differences. It must share no code with `compute_norm`."""

    @abstractmethod
    def project_onto_ball(self, perturbation: Array, radius: Any) -> Array:
        """Return the nearest perturbation whose size is at most `radius`, which is a float or N×1×1×1."""

    @abstractmethod
    def compute_diameter(self, shape: tuple[int, ...]) -> float:
        """Return the distance between an all-0 and an all-1 image of `shape`."""

    @property
    def dual(self) -> Norm:
        """The dual norm: the largest inner product of a gradient with a perturbation of norm 1.

        A norm without one raises NotImplementedError.
        """
        raise NotImplementedError(f"{self.name} has no dual norm")

    def compute_steepest_direction(self, gradient: Array) -> Array:
        """Return the perturbation of norm 1 that maximizes the inner product with `gradient`; zero for zero.

        A norm without such a direction raises NotImplementedError.
        """
        raise NotImplementedError(f"{self.name} has no steepest direction")

    def sample_unit_ball(self, rng: Generator, shape: tuple[int, ...]) -> Floats:
        """Sample uniformly from the ball of radius 1. A norm that does not support it raises NotImplementedError."""
        raise NotImplementedError(f"{self.name} has no uniform distribution on its unit ball")

    def parse_eps(self, raw_value: float | str) -> float:
        """Return the value of --eps, or raise InvalidInput."""
        eps = parse_eps(raw_value, self.name)
        if self.is_discrete and eps != floor(eps):
            raise InvalidInput(
                f"--eps must be an integer for norm {self.name}; got {raw_value}.",
                code="eps_not_an_integer",
                parameter="--eps",
                value=raw_value,
                hint=f"{self.display_name} sizes are in pixels. Try --eps {max(round(eps), 1)}.",
            )
        return eps

    def get_attack_radius(self, radius: float, is_uint8: bool) -> float:
        """Return `radius`, reduced so that an attack's points within it pass the verification at `radius`.

        A discrete norm rounds it down. For float pixels, the others subtract an allowance for float32 rounding.
        """
        if self.is_discrete:
            return float(floor(radius))
        # Rounding to float32 must not carry a point out of the ball.
        return radius if is_uint8 else max(radius * (1 - 2e-6) - 1e-7, 0)

    def get_initial_radius(self, shape: tuple[int, ...]) -> float:
        """Return the first radius of a search for the smallest one."""
        radius = self.compute_diameter(shape) * 2 / 255
        return float(max(round(radius), 1)) if self.is_discrete else radius

    def format_distance(self, distance: float) -> str:
        """Return `distance` as reports show it: an integer size in full, and otherwise four significant digits."""
        return f"{distance:.0f}" if self.is_discrete and distance % 1 == 0 else f"{distance:.4g}"

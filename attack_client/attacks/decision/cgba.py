"""The curvature-aware geometric black-box attack (CGBA)."""

from itertools import count
from math import acos, cos, pi, sin, sqrt

import numpy as np

from attack_client.attacks.components.parameter_types import Positive, SampleCount, SideLength
from attack_client.attacks.components.priors import get_dct_basis, get_grid_shape
from attack_client.attacks.decision.boundary_search import (
    MAX_BISECTION_STEPS,
    DirectionSampler,
    bisect_to_boundary,
    estimate_boundary_normal,
    find_starting_point,
    query_is_adversarial,
)
from attack_client.engine.contract import Attack, Search, Step, Task
from attack_client.engine.norms import L2_NORM
from attack_client.engine.result import StopReason
from zoogate.access import Access
from zoogate.arrays import Floats

_NOISE_LEVEL_COUNT, _NOISE_STD_STEP = 24, 0.02
_MAX_ANGLE_HALVINGS = 11


def cgba(task: Task, *, probes: SampleCount = 30, spread: Positive = 0.03, band: SideLength = 56) -> Search:
    """Estimate the boundary's normal, and search a semicircle for the next boundary point (Reza et al. 2023).

    With a target it is CGBA-H. Probes contain the lowest `band` DCT frequencies of each axis, and their length is
    `spread` × the current distance. Iteration k costs `probes` × √k queries and about 15 more.
    """
    height, width = task.image.shape[1:]
    grid_shape = get_grid_shape(task.image, band)

    def sample_low_frequency_noise(count: int) -> Floats:
        """Return `count` Gaussian directions that contain only the lowest `band` DCT frequencies."""
        coefficients = task.rng.standard_normal((count, *grid_shape), np.float32)
        if grid_shape == task.image.shape:  # An orthonormal transform of white noise is white noise.
            return coefficients
        return np.asarray(get_dct_basis(height, grid_shape[1]) @ coefficients @ get_dct_basis(width, grid_shape[2]).T)

    start = yield from _find_noisy_starting_point(task)
    if start is None:
        return StopReason.NO_START
    return (yield from run_cgba(task, start, sample_low_frequency_noise, probes, spread))


def run_cgba(
    task: Task, start: Floats, sample_directions: DirectionSampler, probes: int, spread: float, momentum: float = 0
) -> Search:
    """Run CGBA's iterations from the adversarial point `start`. `momentum` is the decay of earlier normals.

    Iteration k queries the victim at `probes` × √k points from `sample_directions`, `spread` × the distance from the
    boundary point, and then searches the semicircle. It runs until the driver stops it.
    """
    precision = spread / sqrt(task.image.size)
    normal = np.zeros_like(start)
    point = yield from bisect_to_boundary(task, start, precision)
    for iteration in count(1):
        distance = L2_NORM.compute_norm(point - task.image).item()
        radial_direction = L2_NORM.compute_steepest_direction(point - task.image)
        probe_count = int(probes * sqrt(iteration))
        estimate = yield from estimate_boundary_normal(task, point, sample_directions, spread * distance, probe_count)
        normal = momentum * normal + L2_NORM.compute_steepest_direction(estimate)
        tangent = L2_NORM.compute_steepest_direction(normal - np.vdot(normal, radial_direction) * radial_direction)
        semicircle = _Semicircle(task.image, distance * radial_direction, distance * tangent)
        if task.criterion.target is None:
            point = yield from semicircle.bisect_angle(point, precision)
        else:
            normal_angle = acos(np.clip(np.vdot(L2_NORM.compute_steepest_direction(normal), radial_direction), 0, 1))
            point = yield from semicircle.find_adversarial_point(point, normal_angle)
            point = yield from bisect_to_boundary(task, point, precision)
    return None


class _Semicircle:
    """The semicircle from `image` + `diameter`, at angle 0, to `image`, at π/2. It bulges towards `tangent`."""

    def __init__(self, image: Floats, diameter: Floats, tangent: Floats) -> None:
        self._image, self._diameter, self._tangent = image, diameter, tangent

    def get_point(self, angle: float) -> Floats:
        """Return the semicircle's point at `angle` in radians, clipped to [0,1]."""
        point: Floats = self._image + cos(angle) * (cos(angle) * self._diameter + sin(angle) * self._tangent)
        return point.clip(0, 1)

    def bisect_angle(self, current_point: Floats, precision: float) -> Step[Floats]:
        """Return the adversarial point with the largest angle that a binary search finds, or `current_point`.

        It queries the victim once per step, until the relative error of the distance is about `precision`.
        """
        best_point = current_point
        lower_angle, upper_angle = 0.0, pi / 2
        for _ in range(MAX_BISECTION_STEPS):
            if (upper_angle - lower_angle) * max(sin(upper_angle), 0.1) <= precision:
                break
            angle = (upper_angle + lower_angle) / 2
            candidate = self.get_point(angle)
            if (yield from query_is_adversarial(candidate)):
                lower_angle, best_point = angle, candidate
            else:
                upper_angle = angle
        return best_point

    def find_adversarial_point(self, current_point: Floats, max_angle: float) -> Step[Floats]:
        """Halve `max_angle` until its point is adversarial, and return that point, or else `current_point`.

        Each halving queries the victim once.
        """
        for halving_count in range(1, _MAX_ANGLE_HALVINGS + 1):
            candidate = self.get_point(max_angle / 2**halving_count)
            if (yield from query_is_adversarial(candidate)):
                return candidate
        return current_point


def _find_noisy_starting_point(task: Task) -> Step[Floats | None]:
    """Return an adversarial image, or None if none is found.

    Without a target, add increasing Gaussian noise to the image before trying the usual starting points. Each candidate
    queries the victim once.
    """
    if task.criterion.target is None:
        for level in range(1, _NOISE_LEVEL_COUNT + 1):
            noise = task.rng.standard_normal(task.image.shape, np.float32)
            point = (task.image + _NOISE_STD_STEP * level * noise).clip(0, 1)
            if (yield from query_is_adversarial(point)):
                return point
    return (yield from find_starting_point(task))


ATTACK = Attack(cgba, Access.LABEL, norms=("l2",), queries=lambda _: 5000, finds_smallest=True)

"""The Boundary attack."""

from collections import deque
from itertools import count
from math import sqrt

import numpy as np

from attack_client.attacks.components.parameter_types import Fraction
from attack_client.attacks.decision.boundary_search import (
    bisect_to_boundary,
    compute_l2_length,
    find_starting_point,
    query_is_adversarial,
)
from attack_client.engine.contract import Attack, Search, Task
from attack_client.engine.result import StopReason
from zoogate.access import Access
from zoogate.arrays import Floats

_STEP_ADAPTATION = 1.5
_MIN_SUCCESS_RATE, _MAX_SUCCESS_RATE = 0.2, 0.5
_SPHERE_QUERY_INTERVAL = 10  # The orthogonal step alone is queried once in this many iterations.


def boundary(task: Task, *, sphere_step: Fraction = 0.01, source_step: Fraction = 0.01) -> Search:
    """A random walk along the decision boundary, with a step towards the clean image each time (Brendel et al. 2018).

    `sphere_step` is the orthogonal step and `source_step` the step towards the image, as fractions of the distance.
    Both adapt to their success rates. An iteration costs one query, and every tenth costs up to two.
    """
    point = yield from find_starting_point(task)
    if point is None:
        return StopReason.NO_START
    point = yield from bisect_to_boundary(task, point, 0.01)
    sphere_successes, source_successes = deque[bool](maxlen=100), deque[bool](maxlen=30)
    for iteration in count(1):
        sphere_candidate, candidate = _sample_candidates(task, point, sphere_step, source_step)
        has_sphere_step_failed = False
        if iteration % _SPHERE_QUERY_INTERVAL == 0:
            sphere_successes.append((yield from query_is_adversarial(sphere_candidate)))
            has_sphere_step_failed = not sphere_successes[-1]
        if not has_sphere_step_failed:
            is_adversarial = yield from query_is_adversarial(candidate)
            source_successes.append(is_adversarial)
            if is_adversarial:
                point = candidate

        sphere_factor = _pop_step_factor(sphere_successes)
        sphere_step = min(sphere_step * sphere_factor, 1)
        source_step = source_step * sphere_factor * _pop_step_factor(source_successes)
        source_step = min(max(source_step, 1e-6), 0.5)
    return None


def _sample_candidates(task: Task, point: Floats, sphere_step: float, source_step: float) -> tuple[Floats, Floats]:
    """Return `point` after a random step on its sphere around the image, and after a further step towards the image."""
    image = task.image
    distance = compute_l2_length(image - point)
    source_direction = (image - point) / distance
    noise = task.rng.standard_normal(image.shape, np.float32)
    noise -= np.vdot(noise, source_direction) * source_direction
    orthogonal_step = noise * (sphere_step / compute_l2_length(noise))
    sphere_candidate = (image + (orthogonal_step - source_direction) * (distance / sqrt(1 + sphere_step**2))).clip(0, 1)
    perturbation = sphere_candidate - image
    candidate = (image + perturbation * ((1 - source_step) * distance / compute_l2_length(perturbation))).clip(0, 1)
    return sphere_candidate, candidate


def _pop_step_factor(successes: deque[bool]) -> float:
    """Return the factor for a step size: 1.5 if over 50% of `successes` are true, and 1 / 1.5 if under 20%.

    Either clears `successes`. Between those rates, or before it is full, return 1.
    """
    if len(successes) != successes.maxlen:
        return 1
    success_rate = sum(successes) / len(successes)
    if _MIN_SUCCESS_RATE <= success_rate <= _MAX_SUCCESS_RATE:
        return 1
    successes.clear()
    return _STEP_ADAPTATION if success_rate > _MAX_SUCCESS_RATE else 1 / _STEP_ADAPTATION


ATTACK = Attack(boundary, Access.LABEL, norms=("l2",), queries=lambda _: 20_000, finds_smallest=True)

"""The direction from which an untargeted search along the decision boundary starts."""

import numpy as np

from attack_client.attacks.components.priors import sample_gray_patterns, sample_prior_directions
from attack_client.attacks.decision.boundary_search import bisect_to_boundary, query_is_adversarial
from attack_client.engine.contract import Step, Task
from zoogate.arrays import Floats

_SMOOTH_START_SIDES = (4, 8, 16, 32) * 2
START_TOLERANCE = 0.1  # Relative, of the bisection along a starting direction.


def find_start_direction(task: Task, start: Floats) -> Step[tuple[Floats, Floats]]:
    """Return the nearest adversarial point that bisection finds along `start` or one of 14 patterns, and a direction.

    That is the pattern at norm 1 or, if none is nearer than the adversarial `start`, the ±1 signs of its perturbation.
    Each pattern costs one query, and a bisection if it is nearer.
    """
    shape = task.image.shape
    patterns = [
        *sample_gray_patterns(task.rng, shape),
        *(np.full(shape, sign, np.float32) for sign in (1, -1)),
        *(sample_prior_directions(task.rng, 1, shape, side)[0] for side in _SMOOTH_START_SIDES),
    ]
    best_point = yield from bisect_to_boundary(task, start, START_TOLERANCE)
    best_direction: Floats = np.where(start > task.image, 1, np.float32(-1))
    for direction in map(task.norm.compute_steepest_direction, patterns):
        point = (task.image + 0.95 * task.norm.compute_norm(best_point - task.image) * direction).clip(0, 1)
        if (yield from query_is_adversarial(point)):
            best_point = yield from bisect_to_boundary(task, point, START_TOLERANCE)
            best_direction = direction
    return best_point, best_direction

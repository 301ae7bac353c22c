"""The HopSkipJump attack."""

from itertools import count
from math import sqrt

import numpy as np

from attack_client.attacks.components.parameter_types import Positive, SampleCount
from attack_client.attacks.decision.boundary_search import (
    DirectionSampler,
    bisect_to_boundary,
    estimate_boundary_normal,
    find_starting_point,
    query_is_adversarial,
)
from attack_client.engine.contract import Attack, Search, Task
from attack_client.engine.norms import L2_NORM
from attack_client.engine.result import StopReason
from zoogate.access import Access
from zoogate.arrays import Floats

_MAX_STEP_HALVINGS = 20
_MAX_PROBE_COUNT = 10_000


def hopskipjump(task: Task, *, probes: SampleCount = 100, spread: Positive = 0.02) -> Search:
    """Estimate the boundary's normal from labels, step along it, and bisect back to the boundary (Chen et al. 2020).

    The length of a probe is `spread` × the current distance, which also sets the precision of the binary search.
    Iteration k costs `probes` × √k queries and about 15 more.
    """

    def sample_gaussian_noise(count: int) -> Floats:
        return task.rng.standard_normal((count, *task.image.shape), np.float32)

    start = yield from find_starting_point(task)
    if start is None:
        return StopReason.NO_START
    return (yield from run_hopskipjump(task, start, sample_gaussian_noise, probes, spread))


def run_hopskipjump(
    task: Task, start: Floats, sample_directions: DirectionSampler, probes: int, spread: float, momentum: float = 0
) -> Search:
    """Run HopSkipJump's iterations from the adversarial point `start`. `momentum` is the decay of earlier normals.

    Iteration k queries the victim at `probes` × √k points from `sample_directions`, `spread` × the distance from the
    boundary point, and then steps and bisects. It runs until the driver stops it.
    """
    point, normal = start, np.zeros_like(start)
    for iteration in count(1):
        point = yield from bisect_to_boundary(task, point, spread / sqrt(point.size))
        perturbation = point - task.image

        probe_length = spread * L2_NORM.compute_norm(perturbation).item()
        probe_count = min(int(probes * sqrt(iteration)), _MAX_PROBE_COUNT)
        estimate = yield from estimate_boundary_normal(task, point, sample_directions, probe_length, probe_count)
        normal = momentum * normal + L2_NORM.compute_steepest_direction(estimate)

        # The paper's geometric progression: halve the step until it stays adversarial.
        step = task.norm.compute_steepest_direction(normal) * task.norm.compute_norm(perturbation) / sqrt(iteration)
        for _ in range(_MAX_STEP_HALVINGS):
            candidate = (point + step).clip(0, 1)
            if (yield from query_is_adversarial(candidate)):
                point = candidate
                break
            step /= 2
    return None


ATTACK = Attack(hopskipjump, Access.LABEL, norms=("linf", "l2"), queries=lambda _: 5000, finds_smallest=True)

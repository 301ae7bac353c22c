"""The L2 search of `auto-label`, which follows the decision boundary without spending queries on binary searches."""

from collections.abc import Callable
from itertools import count
from math import sqrt

import numpy as np

from attack_client.attacks.components.search_direction import REWEIGHTING_PROBE_COUNT, SearchDirection
from attack_client.attacks.decision.radius_controller import RadiusController
from attack_client.engine.contract import Search, Task
from attack_client.engine.norms import L2_NORM
from attack_client.engine.threat_model import QueryResult
from zoogate.arrays import Floats

_POPULATION_SIZE = 10
_PROBE_SPREAD = 0.3  # The tangent of the cone's half-angle.
_PRIOR_WEIGHT = 20  # The starting direction counts as this many probes.
_SIGN_WEIGHT, _MAX_ADVANTAGE = 0.01, 2.5


def track_boundary(task: Task, start: Floats, compute_margins: Callable[[QueryResult], Floats] | None = None) -> Search:
    """Shrink the L2 distance of the adversarial `start` until the driver stops the search.

    Each step queries 10 probes on a cone around the search direction, and turns that towards the adversarial ones. A
    `RadiusController` keeps about half of them adversarial. With `compute_margins`, which gives each row's margin in a
    result, a probe counts by how far it is from the boundary, and not only by its side.
    """
    search = SearchDirection(task.image, start - task.image, task.rng)
    dimension = task.image.size
    controller = RadiusController(L2_NORM.compute_norm(start - task.image).item(), sqrt(dimension), _POPULATION_SIZE)
    for iteration in count(1):
        effective_probe_count = _PRIOR_WEIGHT + _POPULATION_SIZE * iteration
        annealing = min(sqrt(dimension / effective_probe_count), 1)
        spread = _PROBE_SPREAD * annealing
        base_step_size = 1.1 / sqrt(effective_probe_count)
        step_size = base_step_size * annealing

        points = spread * search.sample_probes(_POPULATION_SIZE) + search.direction
        if iteration > 10 and iteration % 3 == 0:  # The cone's axis is nearer to the image than the probes are.
            points = np.concatenate([points, search.direction[None]])
        points *= controller.radius
        points += task.image
        result = yield points.clip(0, 1, out=points)

        signs = np.where(result.adversarial[:_POPULATION_SIZE], np.float32(1), np.float32(-1))
        mean_sign = float(signs[REWEIGHTING_PROBE_COUNT:].mean())
        advantages: Floats = signs - mean_sign
        if compute_margins:
            advantages = _standardize_margins(compute_margins(result)[:_POPULATION_SIZE], signs)
        steps = step_size * advantages
        steps[:REWEIGHTING_PROBE_COUNT] *= 0.12 / sqrt(1 + effective_probe_count / 200) / base_step_size
        search.update_direction(steps)

        controller.update_radius(mean_sign, spread, step_size)
    return None


def _standardize_margins(margins: Floats, signs: Floats) -> Floats:
    """Return `margins` standardized by the mean and deviation of the noise probes, clipped to ±`_MAX_ADVANTAGE`.

    `signs`, 1 for an adversarial probe and otherwise -1, separate margins that rounding has made equal.
    """
    margins = np.nan_to_num(margins, neginf=0) + _SIGN_WEIGHT * signs
    random_probes = margins[REWEIGHTING_PROBE_COUNT:]
    standardized: Floats = (margins - random_probes.mean()) / (random_probes.std() + _SIGN_WEIGHT / 10)
    return standardized.clip(-_MAX_ADVANTAGE, _MAX_ADVANTAGE)

"""The evolution strategy that `auto-score` and `guided` share."""

from math import sqrt

import numpy as np

from attack_client.attacks.components.search_direction import REWEIGHTING_PROBE_COUNT, SearchDirection
from attack_client.attacks.score.queries import fill_invalid_losses
from attack_client.engine.contract import Task
from attack_client.engine.norms import L2_NORM, LINF_NORM
from zoogate.arrays import Floats

POPULATION_SIZE = 10
_MAX_EFFECTIVE_PROBE_COUNT = 1700  # The step size decays no further after this many probes.
_MAX_STEP_SIZE = 0.25
_MIN_VALID_FITNESS = -1e9


class EvolutionStrategy:
    """Searches the ball's surface. The direction is a fitness-weighted sum of all probes, so noise averages out."""

    def __init__(self, task: Task, start: Floats, prior_weight: int) -> None:
        """Start the search in the direction `start`, which counts as `prior_weight` probes."""
        self._task = task
        self.search = SearchDirection(task.image, start, task.rng)
        self._prior_weight = prior_weight
        self._generation_count = 0
        self._fitness_variance = 0.0

    def sample_population(self) -> Floats:
        """Return `POPULATION_SIZE` points to query, at eps around the search direction. Then call `update_direction`.

        For L∞ one more follows, at the sign of the direction itself.
        """
        task, direction = self._task, self.search.direction
        spread = 0.7 if task.is_stochastic else 0.2
        directions = spread * self.search.sample_probes(POPULATION_SIZE) + direction
        if task.norm is LINF_NORM:  # The sign function would erase most of a probe, so the probes are only saturated.
            scaled = directions * (3 / abs(directions).mean(axis=(1, 2, 3), keepdims=True))
            directions = np.concatenate([scaled.clip(-1, 1), np.sign(direction)[None]])
        else:
            directions /= L2_NORM.compute_norm(directions)
        points: Floats = (task.image + task.eps * directions).clip(0, 1)
        return points

    def update_direction(self, fitness: Floats) -> None:
        """Move the direction towards the points of the last population that have a higher `fitness`.

        It also updates the running variance of the fitness, which scales the step.
        """
        self._generation_count += 1
        fitness = fitness[:POPULATION_SIZE]
        fitness = fill_invalid_losses(fitness, fitness > _MIN_VALID_FITNESS)
        advantages = fitness - fitness[REWEIGHTING_PROBE_COUNT:].mean()
        variance = float(np.square(advantages[REWEIGHTING_PROBE_COUNT:]).mean())
        self._fitness_variance += (variance - self._fitness_variance) / min(self._generation_count, 3)
        probe_count = min(self._prior_weight + POPULATION_SIZE * self._generation_count, _MAX_EFFECTIVE_PROBE_COUNT)
        steps = advantages / sqrt(self._fitness_variance * probe_count + 1e-24)
        steps[:REWEIGHTING_PROBE_COUNT] *= 0.6
        self.search.update_direction(steps.clip(-_MAX_STEP_SIZE, _MAX_STEP_SIZE))

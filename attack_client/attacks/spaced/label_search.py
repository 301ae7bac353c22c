"""The spaced search for label access."""

from itertools import count
from math import inf, log, sqrt

import numpy as np

from attack_client.attacks.components.search_direction import REWEIGHTING_PROBE_COUNT, SearchDirection
from attack_client.attacks.components.stall_detector import StallDetector
from attack_client.attacks.decision.boundary_search import (
    bisect_to_boundary,
    compute_l2_length,
    find_starting_point,
    query_is_adversarial,
)
from attack_client.attacks.decision.radius_controller import RadiusController
from attack_client.attacks.decision.start_direction import START_TOLERANCE, find_start_direction
from attack_client.attacks.spaced.queries import POPULATION_SIZE, SpacedQueries, get_answered_mask
from attack_client.engine.contract import RejectionState, Search, Step, Task
from attack_client.engine.norms import project_to_feasible_set
from attack_client.engine.result import Diagnosis, StopReason
from zoogate.arrays import Floats

# The probes that the starting direction counts for. Large steps would lose a target's region.
_PRIOR_WEIGHT, _MAX_TARGETED_PRIOR_WEIGHT = 20, 300
_MIN_SPREAD, _TARGETED_MIN_SPREAD = 0.3, 0.15  # The length of a probe, as a fraction of the perturbation's.
_SATURATION = 3  # An untargeted L∞ search multiplies its direction by at least this, before clipping it to the radius.
_MIN_QUERIES_TO_RESUME, _RESUME_SCALES = 100, (1, 1.1, 1.3, 1.6)
_PROMISING_RADIUS = 1.2  # As a multiple of eps.
_MAX_MISSED_POPULATIONS = 5  # In a row, without an adversarial probe. The search then returns to the boundary.


def search_labels_with_spacing(task: Task, state: RejectionState) -> Search:
    """Turn a direction towards its adversarial probes, at a radius where about half of the probes are adversarial.

    It needs no binary search along the way, whose steps a detector would reject. A search that stalls is restarted. It
    queries the victim through `SpacedQueries`, and resumes near the rejected point of `state`. It returns when no start
    is found, with NO_START if it never had one.
    """
    task.set_stage("spaced-label")
    queries = SpacedQueries(task, state)
    start = yield from queries.relay_with_noise(_find_resume_point(task, state))
    if start is not None:
        yield from _search_until_stalled(task, queries, _BoundaryEstimate(task, start, state.spent_queries))
    for restart in count(start is not None):
        start = yield from queries.relay_with_noise(_find_boundary_point(task))
        if start is None:
            return None if restart else StopReason.NO_START
        yield from _search_until_stalled(task, queries, _BoundaryEstimate(task, start))
    return None


def _search_until_stalled(task: Task, queries: SpacedQueries, boundary: _BoundaryEstimate) -> Step[None]:
    """Improve `boundary` until its radius stalls, and record STALLED. A stall is ignored once `queries.is_ending`.

    Between populations it queries candidates: at `task.eps`, or without one at about the boundary's radius.
    """
    stalls = StallDetector(task)
    candidate_scale = 1.02  # Follows the ratio of the boundary's radius without noise to that of the probes.
    for iteration in count(1):
        if task.eps < inf:
            if queries.is_candidate_due(is_promising=boundary.radius < _PROMISING_RADIUS * task.eps):
                yield from queries.query_candidate(boundary.get_point(task.eps), task.eps, boundary.radius < task.eps)
        elif queries.is_candidate_due(is_promising=iteration % 2 == 0):
            radius = candidate_scale * boundary.radius
            is_adversarial = yield from queries.query_candidate(boundary.get_point(radius), radius, False)
            candidate_scale *= 0.98 if is_adversarial else 1.03
        yield from boundary.run_iteration(queries)
        if stalls.detect_stall(log(boundary.radius), POPULATION_SIZE) and not queries.is_ending:
            task.record_diagnosis(Diagnosis.STALLED)
            return


def _find_resume_point(task: Task, state: RejectionState) -> Step[Floats | None]:
    """Query points just beyond the rejected one, and return the first that is adversarial.

    Return None if none is, or if the interrupted attack had spent too few queries to have made progress.
    """
    if state.spent_queries >= _MIN_QUERIES_TO_RESUME:
        for scale in _RESUME_SCALES:
            point = (task.image + scale * (state.rejected_point - task.image)).clip(0, 1)
            if (yield from query_is_adversarial(point)):
                return point
    return None


def _find_boundary_point(task: Task) -> Step[Floats | None]:
    """Query the victim for a point near the boundary, and return it, or None if no adversarial image is found.

    Without a target, it is the nearest among a few textures too.
    """
    start = yield from find_starting_point(task)
    if start is None:
        return None
    if task.criterion.target is not None:
        return (yield from bisect_to_boundary(task, start, START_TOLERANCE))
    point, _ = yield from find_start_direction(task, start)
    return point


class _BoundaryEstimate:
    """A direction from the image, and the radius at which it crosses the decision boundary."""

    def __init__(self, task: Task, start: Floats, spent_queries: int = 0) -> None:
        """Start from `start`, a point near the boundary, whose direction took `spent_queries` to find."""
        is_targeted = task.criterion.target is not None
        perturbation = start - task.image
        self._task, self._search = task, SearchDirection(task.image, perturbation, task.rng)
        self._start_radius = max(task.norm.compute_norm(perturbation).item(), 1e-6)
        self._controller = RadiusController(
            self._start_radius, task.norm.compute_diameter(start.shape), POPULATION_SIZE
        )
        self._start_length = compute_l2_length(perturbation) * (1 if is_targeted else _SATURATION)
        targeted_weight = min(_PRIOR_WEIGHT + start.size // 10, _MAX_TARGETED_PRIOR_WEIGHT)
        self._effective_probe_count = spent_queries + (targeted_weight if is_targeted else _PRIOR_WEIGHT)
        self._min_spread = _TARGETED_MIN_SPREAD if is_targeted else _MIN_SPREAD
        self._last_adversarial_state = self._search.direction, self.radius
        self._missed_population_count = 0

    @property
    def radius(self) -> float:
        return self._controller.radius

    def get_point(self, radius: float) -> Floats:
        """Return the point of the direction at `radius`. For L∞, more of its values saturate at a smaller radius."""
        task = self._task
        length = self._start_length * max(radius / self._start_radius, 1)
        return project_to_feasible_set(task.norm, task.image + length * self._search.direction, task.image, radius)

    def run_iteration(self, queries: SpacedQueries) -> Step[None]:
        """Query one population, and update the direction and the radius from its answered probes.

        After several populations without an adversarial probe, both return to their last adversarial values.
        """
        self._effective_probe_count += POPULATION_SIZE
        center = self.get_point(self.radius)
        length = compute_l2_length(center - self._task.image)
        annealing = min(sqrt(center.size / self._effective_probe_count), 1)
        min_length = self._min_spread * annealing * length
        spread = min(max(queries.probe_length, min_length) / length, 1)
        result = yield from queries.query_population(center, self._search, min_length)

        signs = np.where(result.adversarial, np.float32(1), np.float32(-1))
        is_answered = get_answered_mask(result)
        answered_signs = signs[REWEIGHTING_PROBE_COUNT:][is_answered[REWEIGHTING_PROBE_COUNT:]]
        if not answered_signs.size:
            return
        mean_sign = float(answered_signs.mean())
        if mean_sign >= 0:
            self._last_adversarial_state = self._search.direction, self.radius
        step_size = 1.1 * annealing / sqrt(self._effective_probe_count)
        steps = (signs - mean_sign) * is_answered
        steps[REWEIGHTING_PROBE_COUNT:] *= step_size
        steps[:REWEIGHTING_PROBE_COUNT] *= 0.12 * annealing / sqrt(1 + self._effective_probe_count / 200)
        self._search.update_direction(steps)
        self._controller.update_radius(mean_sign, spread, step_size)
        self._missed_population_count = self._missed_population_count + 1 if mean_sign == -1 else 0
        if self._missed_population_count >= _MAX_MISSED_POPULATIONS:
            # A class's region is bounded, so a larger radius need not lead back into it.
            self._search.direction, self._controller.radius = self._last_adversarial_state
            self._missed_population_count = 0

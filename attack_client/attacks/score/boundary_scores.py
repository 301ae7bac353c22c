"""A score search near the decision boundary, where rounded or saturated scores still move."""

from dataclasses import replace
from math import isfinite, log

from attack_client.attacks.components.priors import sample_gray_patterns
from attack_client.attacks.components.stall_detector import StallDetector
from attack_client.attacks.decision.auto_label import auto_label
from attack_client.attacks.decision.boundary_search import find_starting_point
from attack_client.attacks.decision.boundary_tracking import track_boundary
from attack_client.attacks.decision.start_direction import find_start_direction
from attack_client.attacks.score.local_search import start_ball_search
from attack_client.attacks.score.objectives import ScoreManipulationDetector, compute_objectives
from attack_client.attacks.score.partial_scores import estimate_result
from attack_client.attacks.score.regression_search import Scores, supports_regression
from attack_client.engine.contract import Search, Task
from attack_client.engine.norms import LINF_NORM
from attack_client.engine.result import Diagnosis, StopReason
from zoogate.arrays import Floats

_UNIT_RADIUS = 1e-3  # The search runs in a ball this small, where [0,1] clips only saturated pixels.
_SHRINK_FACTOR = 0.95


def search_near_boundary(task: Task) -> Search:
    """Query the victim for a start as `auto-label` does, and then follow the boundary by its scores.

    It is a minimum-norm attack. Return NO_START if no adversarial image is found.
    """
    task.set_stage("auto-score-boundary")
    if isfinite(task.eps):
        for texture in sample_gray_patterns(task.rng, task.image.shape):
            yield task.step_to_ball_surface(texture)[None]
    start = yield from find_starting_point(task)
    if start is None:
        return StopReason.NO_START
    start, signs = yield from find_start_direction(task, start)
    if task.norm is LINF_NORM:
        return (yield from _search_at_shrinking_radius(task, signs, LINF_NORM.compute_norm(start - task.image).item()))
    return (yield from track_boundary(task, start, lambda result: estimate_result(task, result).loss))


def _search_at_shrinking_radius(task: Task, signs: Floats, radius: float) -> Search:
    """Raise the margin at a `radius` just inside the boundary, and shrink that whenever the boundary is crossed.

    It queries the victim, starting in the direction `signs`. After a stall `auto_label` continues, and its outcome is
    returned.
    """
    min_radius = task.eps if isfinite(task.eps) else 0
    unit_task = replace(task, eps=_UNIT_RADIUS)
    search = start_ball_search(unit_task, ScoreManipulationDetector(), [signs], supports_regression(task))

    def scale_points(unit_points: Floats) -> Floats:
        """Return the image plus the perturbations of `unit_points`, rescaled from `_UNIT_RADIUS` to the radius."""
        return (task.image + radius / _UNIT_RADIUS * (unit_points - task.image)).clip(0, 1)

    stalls, unit_points = StallDetector(task), next(search)
    offset: Floats | float = 0.0
    while True:
        result, query_count = estimate_result(task, (yield scale_points(unit_points))), len(unit_points)
        scores, row = Scores(compute_objectives(task, result) + offset, result.logits), result.loss.argmax()
        is_adversarial = result.adversarial[row]
        while is_adversarial and radius > min_radius:
            radius = max(_SHRINK_FACTOR * radius, min_radius)
            result, query_count = estimate_result(task, (yield scale_points(unit_points[[row]]))), query_count + 1
            # The search compares later points with this one, so the offset keeps its value at the new radius.
            offset, is_adversarial = scores.values[row] - compute_objectives(task, result), result.adversarial[0]
        if stalls.detect_stall(log(radius), query_count):
            task.record_diagnosis(Diagnosis.STALLED)
            return (yield from auto_label(task))
        unit_points = search.send(scores)

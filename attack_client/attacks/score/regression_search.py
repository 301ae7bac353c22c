"""A search on the surface of an L∞ or L2 ball, along the gradient that a regression estimates from all its queries."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from attack_client.attacks.score.evolution import POPULATION_SIZE
from attack_client.attacks.score.objectives import Objective, ScoreManipulationDetector
from attack_client.attacks.score.partial_scores import estimate_logits
from attack_client.attacks.score.regression import GradientRegression
from attack_client.engine.contract import Task
from attack_client.engine.norms import L2_NORM, LINF_NORM
from zoogate.arrays import Floats

_MIN_IMAGE_VALUES, _MAX_IMAGE_SIDE = 32, 64
_MAX_CLASS_COUNT = 10  # With the label.
_LINF_SPREAD, _L2_SPREAD = 0.35, 0.2  # The length of a probe's noise, relative to that of the estimated gradient.
_OBSERVATIONS_PER_BATCH_ROW, _MAX_BATCH_SIZE = 16, 16  # So the last batch wastes at most 1/16 of the queries.
_REFERENCE_DECAY = 0.7  # Per query, of the moving average from which changes are measured.
_CURRENT_GAP_WEIGHT = 0.6  # In the gap by which classes are ranked. The clean gap has the rest.
_CLASS_SWITCH_FACTOR = 1.05  # How much nearer another class must seem than the current one.


class Scores(NamedTuple):
    """The answer to N candidates."""

    values: Floats  # N×4, with a column per `Objective`.
    logits: Floats  # N×classes, with estimates for those that an output policy hides.


type ScoreSearch = Generator[Floats, Scores]  # Yields N candidates, and receives their scores.


class _Observations(NamedTuple):
    """N points, with their outputs. It has one row as the search's reference, which is a moving average."""

    points: Floats
    objectives: Floats
    logits: Floats
    values: Floats


class _OutputReader:
    """Turns scores into the regression's objectives, which are positive at a success, in units of the clean gaps.

    Untargeted with full scores, each likely class has an objective: its logit minus the label's. Otherwise the search
    loss is the only one.
    """

    def __init__(self, task: Task) -> None:
        """Select the classes with the highest clean logits, and take the range of those logits as the unit."""
        clean_logits = _fill_missing_logits(estimate_logits(task.output_policy, task.clean_logits[None]))[0]
        self._criterion, self._classes = task.criterion, np.argsort(-clean_logits)[:_MAX_CLASS_COUNT]
        self._scale = float(np.ptp(clean_logits[self._classes])) or 1
        has_class_objectives = task.criterion.target is None and task.output_policy.is_default
        self._wrong_classes = self._classes[self._classes != task.criterion.label] if has_class_objectives else None
        self.clean_objectives = self._compute_objectives(clean_logits[None], np.zeros(1))[0]

    def read_observations(self, points: Floats, scores: Scores) -> _Observations:
        """Return the observations of those `points` that have a usable output."""
        is_usable = np.isfinite(scores.logits.max(axis=1)) & (scores.values[:, Objective.LOSS] > -1e9)
        logits, values = _fill_missing_logits(scores.logits[is_usable]), scores.values[is_usable]
        likely_logits = logits[:, self._classes]
        centered_logits = (likely_logits - likely_logits.mean(axis=1, keepdims=True)) / self._scale
        objectives = self._compute_objectives(logits, values[:, Objective.LOSS])
        return _Observations(points[is_usable], objectives, centered_logits, values)

    def _compute_objectives(self, logits: Floats, losses: Floats) -> Floats:
        """Return N×M scaled objectives: each wrong class's logit minus the label's and kappa, or else only `losses`."""
        if self._wrong_classes is None:
            return losses[:, None] / self._scale
        differences = logits[:, self._wrong_classes] - logits[:, [self._criterion.label]]
        objectives: Floats = (differences - self._criterion.kappa) / self._scale
        return objectives


def supports_regression(task: Task) -> bool:
    """Return whether `task` suits `follow_regression`: L∞ or L2, deterministic, 32+ values, at most 64 pixels a side.

    It needs repeatable scores. On larger images it has too many unknowns, and loses to searches that keep a texture.
    In a mask of a few pixels its probes would repeat.
    """
    has_suitable_size = task.image.size >= _MIN_IMAGE_VALUES and max(task.image.shape[1:]) <= _MAX_IMAGE_SIDE
    return task.norm in (LINF_NORM, L2_NORM) and not task.is_stochastic and has_suitable_size


def follow_regression(
    task: Task,
    manipulation: ScoreManipulationDetector | None,
    point: Floats,
    scores: Scores,
    direction: Floats,
    direction_weight: float,
) -> ScoreSearch:
    """Yield points at eps along noisy estimates of the gradient, and refit those to their `Scores`. It never returns.

    `point`, which had `scores`, is the first reference for changes, and `manipulation` sees each change. The first
    estimate is `direction`, which counts for `direction_weight` queries. The search aims at the class with the smallest
    gap relative to its gradient norm, which need not be the runner-up.
    """
    reader = _OutputReader(task)
    reference = reader.read_observations(point[None], scores)
    regression = GradientRegression(direction, direction_weight, len(reader.clean_objectives), task.rng)
    regression.objective_index = int(reference.objectives.sum(axis=0).argmax())
    spread = _LINF_SPREAD if task.norm is LINF_NORM else _L2_SPREAD
    while True:
        batch_size = min(max(regression.observation_count // _OBSERVATIONS_PER_BATCH_ROW, 1), _MAX_BATCH_SIZE)
        # The searches on other objectives take turns with this one, and get equal shares of the queries.
        if manipulation and manipulation.get_alternative_objectives():
            batch_size = 1 if task.norm is LINF_NORM else POPULATION_SIZE
        points = task.step_to_ball_surface(regression.sample_directions(min(batch_size, task.max_batch_size), spread))
        observations = reader.read_observations(points, (yield points))
        if not (len(observations.points) and len(reference.points)):
            reference = reference if len(reference.points) else observations
            continue
        changes = _Observations(*(new - old for new, old in zip(observations, reference, strict=True)))
        if manipulation:
            manipulation.record_changes(changes.values)
        regression.record_changes(changes.points / task.eps, changes.objectives, changes.logits)
        rate = 1 - _REFERENCE_DECAY ** len(changes.points)
        for average, change in zip(reference, changes, strict=True):
            average += rate * (change.sum(axis=0) / len(change))  # `mean` takes twice as long.
        gaps = -_CURRENT_GAP_WEIGHT * reference.objectives[0] - (1 - _CURRENT_GAP_WEIGHT) * reader.clean_objectives
        distances = gaps / regression.estimate_gradient_norms()
        distances[regression.objective_index] /= _CLASS_SWITCH_FACTOR
        regression.objective_index = int(distances.argmin())


def _fill_missing_logits(logits: Floats) -> Floats:
    """Replace each logit of -inf, a probability of 0, by the lowest other logit of its row."""
    is_missing = np.isneginf(logits)
    if not is_missing.any():
        return logits
    return np.where(is_missing, logits.min(axis=1, keepdims=True, where=~is_missing, initial=np.inf), logits)

"""The queries of a spaced search: probes that keep the learned spacing, and candidates inside the ball."""

from math import sqrt

import numpy as np

from attack_client.attacks.components.priors import sample_signs
from attack_client.attacks.components.search_direction import REWEIGHTING_PROBE_COUNT, SearchDirection
from attack_client.attacks.spaced.spacing import SpacingEstimator
from attack_client.engine.contract import RejectionState, Step, Task
from attack_client.engine.norms import LINF_NORM, project_to_feasible_set
from attack_client.engine.threat_model import QueryResult
from zoogate.arrays import Bools, Floats
from zoogate.tensors import REJECTED_LABEL

POPULATION_SIZE = 10
_MAX_RESAMPLE_COUNT = 4  # Of a single point.
_MAX_CANDIDATE_INTERVAL = 16  # In populations.
_MAX_SPACING_FACTOR = 2.0
_MIN_NOISE_FRACTION, _MAX_NOISE_FRACTION = 0.05, 0.6
# The last part of the budget, in which a candidate follows each population until one is conclusive.
_FINAL_BUDGET_FRACTION, _MIN_FINAL_QUERIES, _MAX_FINAL_QUERIES = 0.2, POPULATION_SIZE + 4, 150
# All were tuned on CIFAR-10 test images 4000 to 4029, with `cnn_a_pgd_linf2` and `resnet20_natural`.


def get_answered_mask(result: QueryResult) -> Bools:
    """Return which rows of `result` the detector did not reject."""
    mask: Bools = result.labels != REJECTED_LABEL
    return mask


class SpacedQueries:
    """Sends a search's queries far enough apart to pass a detector. Probes may leave the ball to keep that spacing.

    A candidate is an attempt at an example, so it has no noise, and is nearer to the probes than they are to each
    other. While candidates are rejected they become rarer, and the probes keep a larger distance.
    """

    def __init__(self, task: Task, state: RejectionState) -> None:
        """Start at the initial spacing. `state` is where the search reports whether a failure is conclusive."""
        self._task, self._state, self._estimator = task, state, SpacingEstimator()
        self._query_count = self._rejected_count = 0
        self._candidate_interval = self._populations_since_candidate = 1
        self._spacing_factor = 1.0
        self._noise_fraction = 0.2  # Of the perturbation, in the retry of a rejected candidate.
        self._has_final_answer = False

    @property
    def probe_length(self) -> float:
        """The L2 length of a random offset that has the learned spacing."""
        return self._task.clamp_probe_norm(self._spacing_factor * self._estimator.spacing * sqrt(self._task.image.size))

    def query_population(self, center: Floats, search: SearchDirection, min_length: float) -> Step[QueryResult]:
        """Query `center` plus new probes of `search`, of length `probe_length` or `min_length` if that is more.

        Return the result, and update the learned spacing from its rejection rate.
        """
        probes = search.sample_probes(POPULATION_SIZE)
        offsets = max(self.probe_length, min_length) * probes
        # Reweighting probes repeat a few directions, so noise provides their spacing.
        noise = self._sample_noise(REWEIGHTING_PROBE_COUNT)
        offsets[:REWEIGHTING_PROBE_COUNT] = min_length * probes[:REWEIGHTING_PROBE_COUNT] + noise
        result = yield from self._query_points((center + offsets).clip(0, 1))
        rejection_rate = float((~get_answered_mask(result)).mean())
        is_at_learned_spacing = self.probe_length > min_length and self._spacing_factor == 1
        if rejection_rate or is_at_learned_spacing:
            self._estimator.record_rejection_rate(rejection_rate)
        self._populations_since_candidate += 1
        return result

    def query_with_noise(self, point: Floats) -> Step[QueryResult]:
        """Query `point` plus noise of the learned spacing. A rejected query is resampled, at a larger spacing.

        Return the last result, which is a rejection if every resampled query was rejected too.
        """
        for _ in range(1 + _MAX_RESAMPLE_COUNT):
            result = yield from self._query_points((point + self._sample_noise(1)).clip(0, 1))
            if get_answered_mask(result).all():
                break
            self._estimator.record_rejection_rate(1)
        return result

    def relay_with_noise[Result](self, step: Step[Result]) -> Step[Result]:
        """Run `step`, which yields one point at a time, with each point sent through `query_with_noise`.

        Return what `step` returns.
        """
        try:
            (point,) = next(step)
            while True:
                result = yield from self.query_with_noise(point)
                (point,) = step.send(result)
        except StopIteration as end:
            outcome: Result = end.value
            return outcome

    def is_candidate_due(self, is_promising: bool) -> bool:
        """Return whether to query a candidate now: every 1 to 16 populations if it `is_promising`, or else every 16.

        That interval grows while candidates are rejected. Once `is_ending`, one is due until an answer is conclusive.
        """
        interval = self._candidate_interval if is_promising else _MAX_CANDIDATE_INTERVAL
        return self._populations_since_candidate >= interval or (self.is_ending and not self._has_final_answer)

    def query_candidate(self, candidate: Floats, radius: float, is_likely_adversarial: bool) -> Step[bool]:
        """Query `candidate` and, if it is rejected, a partly random version within `radius`.

        Return whether an answer was adversarial. The search is conclusive while at least half of its queries, and its
        last candidate, were answered. The random version does not count for a candidate that `is_likely_adversarial`.
        """
        is_ending, self._populations_since_candidate = self.is_ending, 0
        result = yield from self._query_points(candidate[None])
        is_tested = bool(get_answered_mask(result).all())
        interval = self._candidate_interval // 2 if is_tested else self._candidate_interval * 2
        self._candidate_interval = min(max(interval, 1), _MAX_CANDIDATE_INTERVAL)
        self._spacing_factor = min(max(self._spacing_factor * (0.9 if is_tested else 1.3), 1), _MAX_SPACING_FACTOR)
        if not is_tested:
            result = yield from self._query_points(self._randomize_candidate(candidate, radius)[None])
            is_retry_answered = bool(get_answered_mask(result).all())
            noise_fraction = self._noise_fraction * (0.7 if is_retry_answered else 1.4)
            self._noise_fraction = min(max(noise_fraction, _MIN_NOISE_FRACTION), _MAX_NOISE_FRACTION)
            is_tested = (is_retry_answered or self._has_final_answer) and not is_likely_adversarial
        self._state.is_conclusive = is_tested and 2 * self._rejected_count <= self._query_count
        self._has_final_answer = is_ending and self._state.is_conclusive
        return bool(result.adversarial[0])

    @property
    def is_ending(self) -> bool:
        """Whether the last fifth of the task's query budget has begun, clamped to the last 14 to 150 queries."""
        budget = self._task.query_budget
        final_queries = min(max(_FINAL_BUDGET_FRACTION * budget, _MIN_FINAL_QUERIES), _MAX_FINAL_QUERIES)
        return budget - self._query_count < final_queries

    def _query_points(self, points: Floats) -> Step[QueryResult]:
        """Query `points` and return the result. Add them to the counts of all queries and of rejected queries."""
        result = yield points
        self._query_count += len(points)
        self._rejected_count += int((~get_answered_mask(result)).sum())
        return result

    def _sample_noise(self, count: int) -> Floats:
        """Return `count` random offsets of length `probe_length`."""
        image = self._task.image
        return self.probe_length / sqrt(image.size) * sample_signs(self._task.rng, count, *image.shape)

    def _randomize_candidate(self, candidate: Floats, radius: float) -> Floats:
        """Replace a fraction of the perturbation by noise: of its values for L∞, and of its energy for L2."""
        task, fraction = self._task, self._noise_fraction
        perturbation = candidate - task.image
        noise = radius * task.norm.compute_steepest_direction(sample_signs(task.rng, *candidate.shape))
        if task.norm is LINF_NORM:
            perturbation = np.where(task.rng.random(candidate.shape) < fraction, noise, perturbation)
        else:
            perturbation = sqrt(1 - fraction) * perturbation + sqrt(fraction) * noise
        return project_to_feasible_set(task.norm, task.image + perturbation, task.image, radius)

"""Objectives for score-based search, including some that stay valid when a defense manipulates the top logit."""

from enum import IntEnum
from math import isfinite

import numpy as np

from attack_client.attacks.score.queries import compute_search_loss
from attack_client.engine.contract import Task
from attack_client.engine.threat_model import QueryResult
from zoogate.arrays import Floats

_MIN_OBJECTIVE_VALUE = -1e9
_MIN_OBSERVATION_COUNT = 6
# The loss is trusted if its changes have either correlation with those of the other objective.
_MIN_MARGIN_CORRELATION, _MIN_GAP_CORRELATION = 0.7, 0.4


class Objective(IntEnum):
    """The columns of `compute_objectives`."""

    LOSS = 0
    # The margin, with the top logit inferred from the others: training leaves the sum of the logits nearly constant.
    RECONSTRUCTED_MARGIN = 1
    RUNNER_UP_GAP = 2  # The logit of the runner-up or the target, minus the mean of the other lower logits.
    NEGATED_LOSS = 3


def compute_objectives(task: Task, result: QueryResult) -> Floats:
    """Return an N×4 array with a column per `Objective`. A query without a usable output gets -1e9 in each."""
    target, rows = task.criterion.target, []
    # For the usual single row, lists are faster than NumPy.
    for loss, logits in zip(compute_search_loss(task, result).tolist(), result.logits.tolist(), strict=True):
        lower_logits = sorted(logits)[:-1]
        lower_sum = sum(lower_logits)
        runner_up = lower_logits[-1] if target is None else logits[target]
        runner_up_gap = runner_up - (lower_sum - runner_up) / max(len(lower_logits) - 1, 1)
        negated_loss = -loss if isfinite(runner_up) else _MIN_OBJECTIVE_VALUE
        values = (loss, runner_up + lower_sum, runner_up_gap, negated_loss)
        rows.append([value if value > _MIN_OBJECTIVE_VALUE else _MIN_OBJECTIVE_VALUE for value in values])
    return np.array(rows, np.float32)


class ScoreManipulationDetector:
    """Detects defenses such as AAA. Without one, the loss correlates with at least one of the other objectives."""

    def __init__(self, moment_decay: float = 0.95) -> None:
        """Start with no recorded changes.

        `moment_decay` is the decay of the statistics per query. Nearer 1, it gives fewer false detections, and reacts
        later.
        """
        self._moment_decay = moment_decay
        # Decayed sums of loss², margin², gap², loss × margin and loss × gap, over the recorded changes.
        self._moments = [0.0] * 5
        self._observation_count = 0

    def record_changes(self, changes: Floats) -> None:
        """Add `changes`, N×4 differences between the objectives' values of two queries, to the decayed statistics."""
        decay = self._moment_decay ** len(changes)
        for loss, margin, gap, _ in changes.tolist():
            products = loss * loss, margin * margin, gap * gap, loss * margin, loss * gap
            self._moments = [decay * moment + product for moment, product in zip(self._moments, products, strict=True)]
            decay = 1  # It applies once to the whole batch.
        self._observation_count += len(changes)

    def get_alternative_objectives(self) -> list[Objective]:
        """Return the objectives to optimize besides the loss: none, unless that correlates with neither of the others.

        Then return RECONSTRUCTED_MARGIN if the logits' sum looks constant, or else RUNNER_UP_GAP. NEGATED_LOSS is added
        if both correlations are negative.
        """
        if self._observation_count < _MIN_OBSERVATION_COUNT:
            return []
        loss_variance, margin_variance, gap_variance, margin_covariance, gap_covariance = self._moments
        margin_correlation = margin_covariance / (loss_variance * margin_variance + 1e-30) ** 0.5
        gap_correlation = gap_covariance / (loss_variance * gap_variance + 1e-30) ** 0.5
        if margin_correlation > _MIN_MARGIN_CORRELATION or gap_correlation > _MIN_GAP_CORRELATION:
            return []
        has_constant_logit_sum = margin_variance < 9 * gap_variance
        objectives = [Objective.RECONSTRUCTED_MARGIN if has_constant_logit_sum else Objective.RUNNER_UP_GAP]
        if max(margin_correlation, gap_correlation) < 0:
            objectives.append(Objective.NEGATED_LOSS)
        return objectives

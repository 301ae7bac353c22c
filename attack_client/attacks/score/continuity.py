"""Tests whether a model's scores lead to the boundary of its labels."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from attack_client.attacks.decision.auto_label import auto_label
from attack_client.attacks.decision.boundary_search import iterate_starting_points
from attack_client.attacks.score.partial_scores import compute_top_margin
from attack_client.engine.contract import Fallback, Step, Task
from attack_client.engine.result import Diagnosis
from zoogate.arrays import Floats

MAX_OPEN_FRACTION = 0.25  # Scores lead to the boundary if they can close all but this fraction of the clean margin.
_MAX_START_COUNT, _BISECTION_STEPS = 12, 14
_TIE_TOLERANCE = 0.02  # A fraction of the range of the lower scores.


class MarginJump(NamedTuple):
    """The scores of two nearly equal images, on either side of the decision boundary."""

    correct_scores: Floats
    wrong_scores: Floats

    def shifts_only_top_score(self) -> bool:
        """Return whether the lower scores meet at the boundary, as under AAA, so that they still lead there."""
        label, new_label = self.correct_scores.argmax(), self.wrong_scores.argmax()
        lower_scores = np.delete(self.correct_scores, label)
        if not np.isfinite(lower_scores).all() or self.correct_scores[new_label] < lower_scores.max():
            return False
        return bool(abs(self.wrong_scores[label] - lower_scores.max()) < _TIE_TOLERANCE * np.ptp(lower_scores))


def find_margin_jump(task: Task) -> Step[MarginJump | None]:
    """Bisect from the clean image towards one with another label, and return the scores on both sides of the change.

    Return None if the margin falls to `MAX_OPEN_FRACTION` of the clean one before the label changes, as it does on an
    undefended model after about five queries. Return None too if no other label is found, or an answer is unusable.
    """
    label = task.criterion.label
    for wrong_point in islice(iterate_starting_points(task), _MAX_START_COUNT):
        result = yield wrong_point[None]
        if 0 <= result.labels[0] != label:
            break
    else:
        return None
    correct_point, correct_scores, wrong_scores = task.image, task.clean_logits, result.logits[0]
    clean_margin = compute_top_margin(task.output_policy, task.clean_logits)
    for _ in range(_BISECTION_STEPS):
        point = (correct_point + wrong_point) / 2
        result = yield point[None]
        if result.labels[0] < 0:  # No usable answer.
            return None
        if result.labels[0] != label:
            wrong_point, wrong_scores = point, result.logits[0]
        elif compute_top_margin(task.output_policy, result.logits[0]) <= MAX_OPEN_FRACTION * clean_margin:
            return None
        else:
            correct_point, correct_scores = point, result.logits[0]
    return MarginJump(correct_scores, wrong_scores)


def attack_labels_after_margin_jump(task: Task, trusts_lower_scores: bool = False) -> Step[Fallback | None]:
    """Query the victim for a margin jump. If there is one, record it and return a Fallback to `auto-label`.

    Return None without a jump, or if `trusts_lower_scores` is set and only the top score jumps.
    """
    jump = yield from find_margin_jump(task)
    if jump is None or (trusts_lower_scores and jump.shifts_only_top_score()):
        return None
    task.record_diagnosis(Diagnosis.MARGIN_JUMP)
    return Fallback(auto_label)

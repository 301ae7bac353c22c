"""Detects scores that are too coarse to guide a search, such as rounded logits or saturated probabilities."""

import numpy as np

from attack_client.attacks.decision.auto_label import auto_label
from attack_client.attacks.score.boundary_scores import search_near_boundary
from attack_client.attacks.score.partial_scores import (
    compute_margin_resolution,
    compute_top_margin,
    get_probability_step,
)
from attack_client.attacks.sparse import SPARSE_NORMS
from attack_client.engine.contract import Fallback, Task
from attack_client.engine.result import Diagnosis
from zoogate.arrays import Floats

# A window of queries is coarse if it has at most that many distinct margins. The first is short, so that a label attack
# keeps nearly all the queries. Later candidates differ little, and may tie on any model.
_FIRST_WINDOW, _LATER_WINDOW = (24, 8), (100, 12)
# Where a model ignores a change, all its scores repeat. A margin that repeats while other scores differ is rounded.
_MIN_ROUNDING_TIES = 3
# All were tuned on `cnn_a_pgd_linf2` with rounded probabilities and logits.

_MAX_MARGIN_RESOLUTION = 0.01  # Of scores that can guide a search in the ball itself.
# With a clean margin of fewer steps than this, the scores near the boundary say little more than the label.
_MIN_MARGIN_STEPS = 75
_ZERO_LOG_PROBABILITY = -80


def has_coarse_clean_scores(task: Task) -> bool:
    """Return whether the output policy or the clean scores already show that scores are coarse, without a query."""
    policy, target = task.output_policy, task.criterion.target
    if policy.is_default:
        return _are_rounded(task.clean_logits.astype(np.float64))
    if target is not None and policy.decimals is None:
        return policy.top_k == 1  # With more classes, the target's exact score shows before it is the label.
    return compute_margin_resolution(policy, task.clean_logits, target) > _MAX_MARGIN_RESOLUTION


def select_fallback(task: Task) -> Fallback:
    """Record the diagnosis COARSE_SCORES, and return a Fallback to `search_near_boundary` or else `auto_label`.

    The first needs an untargeted, non-sparse attack on a deterministic model, whose output policy resolves at least
    `_MIN_MARGIN_STEPS` steps of the clean margin.
    """
    task.record_diagnosis(Diagnosis.COARSE_SCORES)
    policy = task.output_policy
    if policy.is_default or task.is_stochastic or task.criterion.target is not None or task.norm in SPARSE_NORMS:
        return Fallback(auto_label)
    boundary_resolution = 4 * get_probability_step(policy)  # Of the margin, where two classes have 0.5 each.
    has_signal = compute_top_margin(policy, task.clean_logits) >= _MIN_MARGIN_STEPS * boundary_resolution
    return Fallback(search_near_boundary if has_signal else auto_label)


def _are_rounded(logits: Floats) -> bool:
    """Return whether `logits` have one decimal, or are the logarithms of probabilities with two."""
    if not np.isfinite(logits.max()):
        return False
    if _are_integers(10 * logits[np.isfinite(logits)]):
        return True
    percentages = 100 * np.exp(logits.clip(max=1))
    zeros = logits[percentages < 0.5]  # A confident model's are tiny too, but differ.
    has_exact_zeros = (zeros < _ZERO_LOG_PROBABILITY).all() or (len(zeros) > 1 and zeros.min() == zeros.max())
    return bool(logits.max() < 1e-3 and has_exact_zeros and _are_integers(percentages))


def _are_integers(values: Floats) -> bool:
    """Return whether all `values` are within 0.001 of an integer."""
    return bool((abs(values - values.round()) < 1e-3).all())


class CoarseScoreDetector:
    """Detects rounded or saturated scores, from too few distinct margins in a window of consecutive queries."""

    def __init__(self) -> None:
        """Start the first window, the only one that also compares whole rows of scores."""
        self._remaining_queries, self._max_distinct_count = _FIRST_WINDOW
        self._margins: set[float] = set()
        self._first_window_scores: set[bytes] | None = set()

    def detect_coarse_scores(self, margins: Floats, logits: Floats) -> bool:
        """Record the rows of one answer, and return whether they end a coarse window.

        The end of a window clears the record and starts the next one.
        """
        self._margins.update(margins.tolist())
        if self._first_window_scores is not None:
            self._first_window_scores.update(row.tobytes() for row in logits)
        self._remaining_queries -= len(margins)
        if self._remaining_queries > 0:
            return False
        rounding_ties = len(self._first_window_scores or ()) - len(self._margins)
        is_coarse = len(self._margins) <= self._max_distinct_count or rounding_ties >= _MIN_ROUNDING_TIES
        self._remaining_queries, self._max_distinct_count = _LATER_WINDOW
        self._margins, self._first_window_scores = set(), None
        return is_coarse

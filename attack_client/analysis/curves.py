"""The robustness curves of Dong et al. (2020), as step functions. They exclude unfinished images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from typing import NamedTuple

import numpy as np

from attack_client.analysis.columns import count_true, is_within_eps
from attack_client.analysis.run_results import RunResults
from attack_client.engine.norms import CORRUPTIONS_NORM
from zoogate.arrays import Columns

# A smaller gap between two curves is sampling noise, and starts no crossing.
_MIN_GAP_FRACTION = 0.02
_MIN_GAP_IMAGES = 2
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Curve:
    """A step function of a perturbation size or a query count x, which starts at x = 0.

    Of `image_count` images, `robust_counts[i]` are robust from `x[i]` up to `x[i + 1]`. `attacked_count` excludes the
    misclassified and inconclusive images, which are never robust.
    """

    x: Columns
    robust_counts: Columns
    attacked_count: int
    image_count: int

    @property
    def accuracy(self) -> Columns:
        """The robust fraction of all images at each point of the curve."""
        return np.asarray(self.robust_counts / max(self.image_count, 1))

    @property
    def success_rate(self) -> Columns:
        """The broken fraction of the attacked images at each point of the curve."""
        return np.asarray((self.attacked_count - self.robust_counts) / max(self.attacked_count, 1))

    def get_accuracy_at(self, x: Columns | float) -> Columns:
        """Return the step function's accuracy at each of `x`, which must not be negative."""
        return np.asarray(self.accuracy[np.searchsorted(self.x, x, side="right") - 1])


class Gap(NamedTuple):
    """The distance between two accuracy curves at `x`."""

    x: float
    size: float


class Crossing(NamedTuple):
    x: float  # Where the lower curve becomes the higher one.
    is_first_higher_before: bool
    before: Gap  # The largest on each side.
    after: Gap


class CurveCrossing(NamedTuple):
    """The curve that is furthest above a reference curve on one side of a range."""

    curve_index: int
    max_gap: Gap


class LeadingRange(NamedTuple):
    """No other curve is above a reference curve for `start` <= x < `end`."""

    start: float
    end: float
    below: CurveCrossing | None  # None if `start` is 0.
    above: CurveCrossing | None  # None if `end` is infinite.


def compute_robustness_curve(first_success_at: Columns, image_count: int) -> Curve:
    """Return the number of unbroken images as a step function of x, a distance or a query count.

    `first_success_at` has the x at which each attacked image is broken (inf if never). `image_count` is the denominator
    of the accuracy, so it also counts the misclassified images.
    """
    thresholds = np.sort(first_success_at)
    x = np.unique(np.append(thresholds[np.isfinite(thresholds)], 0))
    robust_counts = len(thresholds) - np.searchsorted(thresholds, x, side="right")
    return Curve(x, robust_counts, len(thresholds), image_count)


def compute_distance_curve(run: RunResults) -> Curve:
    """Return the run's accuracy against the perturbation size."""
    return compute_robustness_curve(run.distances[run.conclusive_mask], count_true(run.evaluated_mask))


def compute_query_curve(run: RunResults, eps: float) -> Curve:
    """Return the run's accuracy at `eps` against the queries per image."""
    success_queries = run.compute_queries_to_success(eps)
    return compute_robustness_curve(success_queries[run.conclusive_mask], count_true(run.evaluated_mask))


def has_query_curve(run: RunResults) -> bool:
    """Return whether accuracy against queries is meaningful for `run`.

    It is not for a transfer, external, single-step or `corruptions` attack, or for a search over several radii.
    """
    if run.norm == CORRUPTIONS_NORM.name:  # Its queries are in the order of its table.
        return False
    return not (run.is_transfer or run.is_external or run.manifest.searches_radius or run.weaknesses.is_single_step)


def find_crossings(first: Curve, second: Curve) -> Iterator[Crossing]:
    """Yield each point at which the two accuracy curves swap order, with the largest gap on each side of it.

    A swap counts only if the gap on both sides reaches 2 percentage points and 2 images.
    """
    x = np.union1d(first.x, second.x)
    gaps = first.get_accuracy_at(x) - second.get_accuracy_at(x)
    min_gap = max(_MIN_GAP_FRACTION, _MIN_GAP_IMAGES / min(first.image_count, second.image_count))
    clear_indices = np.flatnonzero(abs(gaps) >= min_gap - _TOLERANCE)
    sign_changes = np.flatnonzero(np.diff(np.sign(gaps[clear_indices]))) + 1
    for before, after in pairwise(np.split(clear_indices, sign_changes)):
        sign = np.sign(gaps[before[0]])
        crossing_index = before[-1] + int(np.argmax(sign * gaps[before[-1] :] < -_TOLERANCE))
        yield Crossing(
            x=float(x[crossing_index]),
            is_first_higher_before=bool(sign > 0),
            before=_find_max_gap(x[before], abs(gaps[before])),
            after=_find_max_gap(x[after], abs(gaps[after])),
        )


def _find_max_gap(x: Columns, gaps: Columns) -> Gap:
    """Return the largest of `gaps`, with the element of `x` at the same index."""
    index = gaps.argmax()
    return Gap(float(x[index]), float(gaps[index]))


def find_leading_range(curve: Curve, other_curves: Sequence[Curve], x: float) -> LeadingRange | None:
    """Return the largest range around `x` in which none of `other_curves` is above `curve`; None if one is at `x`.

    The result also has the curve that leads by most on each side of the range. `other_curves` must not be empty.
    """
    steps = np.unique(np.concatenate([curve.x, *(other.x for other in other_curves)]))
    gaps = np.array([other.get_accuracy_at(steps) for other in other_curves]) - curve.get_accuracy_at(steps)
    overtaken_indices = np.flatnonzero(gaps.max(axis=0) > _TOLERANCE)
    step_index = count_true(is_within_eps(steps, x)) - 1
    if step_index in overtaken_indices:
        return None

    def find_crossing(indices: Columns) -> CurveCrossing | None:
        """Return the other curve that is furthest above `curve` at the steps `indices`; None if there are no steps."""
        if len(indices) == 0:
            return None
        curve_index = int(gaps[:, indices].max(axis=1).argmax())
        return CurveCrossing(curve_index, _find_max_gap(steps[indices], gaps[curve_index, indices]))

    indices_below, indices_above = np.split(overtaken_indices, [np.searchsorted(overtaken_indices, step_index)])
    start = float(steps[indices_below[-1] + 1]) if len(indices_below) else 0
    end = float(steps[indices_above[0]]) if len(indices_above) else inf
    return LeadingRange(start, end, find_crossing(indices_below), find_crossing(indices_above))

"""Distortion per pixel, and its trade-off with clean accuracy (Su et al. 2018)."""

from collections.abc import Sequence
from math import nan
from typing import NamedTuple

import numpy as np

from attack_client.analysis.columns import resize_column
from attack_client.analysis.run_results import RunResults
from attack_client.engine.result import StopReason
from attack_client.storage.manifest import JobKind
from zoogate.arrays import Bools, Columns

MIN_FIT_POINT_COUNT = 6  # A frontier is monotonic by construction, so two parameters fit any few of its points.


class ModelScore(NamedTuple):
    """A model's clean accuracy, and the mean distortion per pixel that breaks it. Higher is better in both."""

    model_label: str
    accuracy: float
    distortion: float
    parameter_count: int


class LogErrorFit(NamedTuple):
    """distortion = slope × ln(1 − accuracy) + intercept."""

    slope: float
    intercept: float


def compute_mean_per_pixel(distances: Columns, run: RunResults) -> float:
    """Return the mean of the unnormalised `distances`, divided by C × H × W unless the norm is L∞; NaN if empty."""
    if len(distances) == 0:
        return nan
    divisor = 1 if run.norm == "linf" else run.input_size
    return float(distances.mean()) / divisor


def compute_distortion(run: RunResults, subset_mask: Bools | None = None) -> float:
    """Return `compute_mean_per_pixel` of the broken images' distances or, for CLEVER, of the scores.

    `subset_mask` restricts the images unless it is None. The result is NaN if no image is left.
    """
    if run.manifest.kind == JobKind.CLEVER:
        distances = run.rows.lower_bound
        mask = run.correct_mask & run.rows.stop.match_values(StopReason.END)
    else:
        distances = run.rows.distance
        mask = run.broken_mask
    if subset_mask is not None:
        mask = mask & resize_column(subset_mask, run.image_count, False)
    return compute_mean_per_pixel(distances[mask], run)


def find_pareto_front(scores: Sequence[ModelScore]) -> list[ModelScore]:
    """Return the `scores` that no other dominates in accuracy and distortion, by increasing accuracy."""
    front = [score for score in scores if not any(_is_pareto_dominant(other, score) for other in scores)]
    return sorted(front, key=lambda score: score.accuracy)


def _is_pareto_dominant(first: ModelScore, second: ModelScore) -> bool:
    """Return whether `first` is at least as high in accuracy and in distortion as `second`, and higher in one."""
    is_no_worse = first.accuracy >= second.accuracy and first.distortion >= second.distortion
    return is_no_worse and (first.accuracy > second.accuracy or first.distortion > second.distortion)


def fit_log_error(front: Sequence[ModelScore]) -> LogErrorFit | None:
    """Return the least-squares fit of distortion to ln(1 − accuracy) over the Pareto `front`.

    Return None unless it has MIN_FIT_POINT_COUNT distinct accuracies below 1.
    """
    scores = [score for score in front if score.accuracy < 1]
    if len({score.accuracy for score in scores}) < MIN_FIT_POINT_COUNT:
        return None
    log_errors = [np.log(1 - score.accuracy) for score in scores]
    slope, intercept = np.polyfit(log_errors, [score.distortion for score in scores], 1)
    return LogErrorFit(float(slope), float(intercept))

"""Builds the chart panels of robustness curves, which several sections share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from attack_client.analysis.columns import count_true, group_by
from attack_client.analysis.curves import Curve
from attack_client.analysis.intervals import compute_proportion_interval
from attack_client.analysis.result_grids import ResultGrid
from attack_client.analysis.run_results import ThreatKey
from attack_client.analysis.worst_case import WorstCase
from attack_client.engine.norms import is_whole_pixel_level
from attack_client.report.blocks import Chart, Panel, Series, SeriesStyle
from attack_client.report.formatting import format_threat, format_threat_norm
from zoogate.formatting import format_count

_MAX_EPS_LINES = 12
_VISIBLE_QUANTILE = 0.95
_MAX_EXTENT_TO_MEDIAN_RATIO = 4
_AXIS_PADDING = 1.04


class NamedCurve(NamedTuple):
    name: str
    curve: Curve

    def to_series(self, x_max: float, scale: float = 1) -> Series:
        """Return the accuracy as a step series, cut or extended to end at `x_max`, and then with x times `scale`."""
        is_visible = self.curve.x <= x_max * (1 + 1e-9)
        accuracies = self.curve.accuracy[is_visible]
        return Series(
            self.name, scale * np.append(self.curve.x[is_visible], x_max), np.append(accuracies, accuracies[-1])
        )


class MeasuredPoints(NamedTuple):
    """One model's results at fixed eps values, which say nothing of the values between."""

    name: str
    cases: Sequence[WorstCase]  # By increasing eps. Each has a result.

    def to_series(self, scale: float = 1) -> Series:
        """Return the clean accuracy at x = 0 and the robust accuracy at each x = `scale` × eps, with 95% intervals."""
        largest_case = max(self.cases, key=lambda case: case.image_count)
        proportions = [(count_true(~largest_case.misclassified_mask), largest_case.image_count)]
        proportions += [(case.robust_count, case.image_count) for case in self.cases]
        return Series(
            self.name,
            x=[0, *(scale * (case.eps or 0) for case in self.cases)],
            y=[count / total for count, total in proportions],
            style=SeriesStyle.POINTS,
            intervals=[compute_proportion_interval(count, total) for count, total in proportions],
        )


def list_grid_curves(grid: ResultGrid) -> list[NamedCurve]:
    """Return the worst-case curve of each model whose minimum-norm runs have completed the images of `grid`."""
    entries = grid.distance_ranking.ranked_entries if grid.distance_ranking else []
    curves = [NamedCurve(entry.case.model_label, entry.case.compute_curve()) for entry in entries]
    return [named_curve for named_curve in curves if named_curve.curve.image_count == grid.image_count]


def build_grid_chart(grid: ResultGrid, max_model_count: int | None = None) -> Chart | None:
    """Return the accuracy against eps: a curve for each model that has one, and points for the others.

    It shows the first `max_model_count` models, or all for None. Return None if there is neither a curve nor a second
    eps, because the chart would only repeat a table.
    """
    model_labels = grid.model_labels[:max_model_count]
    curves = [curve for curve in list_grid_curves(grid) if curve.name in model_labels]
    point_labels = set(model_labels) - {curve.name for curve in curves}
    cases = (case for case in grid.cases if case.eps and case.has_result and case.model_label in point_labels)
    points = [MeasuredPoints(*item) for item in group_by(cases, lambda case: case.model_label).items()]
    if not any(len(curve.x) > 1 for _, curve in curves) and not any(len(cases) > 1 for _, cases in points):
        return None
    images = format_count(grid.image_count, "image")
    caption = f"Accuracy by ε: {format_threat(grid.threat)}, with {grid.access_level} access, on {images}."
    if len(model_labels) < len(grid.model_labels):
        caption += f" The first {len(model_labels)} of {len(grid.model_labels)} models."
    if points:
        caption += " Points mark the evaluated ε, with 95% intervals."
    epsilons = [ranking.eps for ranking in grid.eps_rankings if ranking.eps]
    return Chart(caption, [build_distance_panel(grid.threat, curves, epsilons, points)])


def select_distance_axis(threat: ThreatKey, epsilons: Sequence[float]) -> tuple[str, int]:
    """Return the x label, and the factor to multiply distances by: 255 if all `epsilons` are n/255 in L∞, else 1."""
    label = f"perturbation budget ε, {format_threat_norm(threat)}"
    if threat.norm == "linf" and epsilons and all(map(is_whole_pixel_level, epsilons)):
        return f"{label} × 255", 255
    return label, 1


def compute_axis_limit(curves: Sequence[NamedCurve], epsilons: Sequence[float]) -> float:
    """Return an x limit that shows all `epsilons` and most of each curve, except for a curve far beyond the rest."""
    limit = max(epsilons, default=0)
    if curves:
        extents = [float(np.quantile(curve.x, _VISIBLE_QUANTILE, method="higher")) for _, curve in curves]
        outlier_limit = _MAX_EXTENT_TO_MEDIAN_RATIO * float(np.median(extents))
        limit = max(limit, min(max(extents), outlier_limit) if outlier_limit else max(extents))
    return _AXIS_PADDING * limit or 1


def build_distance_panel(
    threat: ThreatKey, curves: Sequence[NamedCurve], epsilons: Sequence[float], points: Sequence[MeasuredPoints] = ()
) -> Panel:
    """Return a panel of `curves` and `points`: the accuracy against the perturbation budget.

    The x axis covers `epsilons`. Vertical lines mark them if there is a curve, and at most 12 of them.
    """
    x_label, scale = select_distance_axis(threat, epsilons)
    x_max = compute_axis_limit(curves, epsilons)
    vertical_lines = [scale * eps for eps in epsilons] if curves and len(epsilons) <= _MAX_EPS_LINES else []
    series = [curve.to_series(x_max, scale) for curve in curves]
    series += [model_points.to_series(scale) for model_points in points]
    return Panel(x_label, "accuracy", series, x_max=scale * x_max, vertical_lines=vertical_lines)

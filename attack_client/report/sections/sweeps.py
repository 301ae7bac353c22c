"""Success rate, distortion and transferability over runs that differ only in ε, κ or the number of steps."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from enum import StrEnum
from functools import partial
from math import isfinite, nan

import numpy as np

from attack_client.analysis.access_levels import AccessLevel
from attack_client.analysis.columns import count_true, group_by
from attack_client.analysis.distortion import compute_distortion
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults, compute_common_correct_mask
from attack_client.analysis.transfer import compute_success_rate
from attack_client.report.blocks import Block, Cell, Chart, Panel, Quantity, Series, SeriesStyle, Table
from attack_client.report.curve_panels import select_distance_axis
from attack_client.report.formatting import format_threat
from attack_client.report.quantities import build_distance, build_number, build_percent
from zoogate.arrays import Bools
from zoogate.receipts import encode_canonical_json

_MIN_SWEEP_VALUES = 3  # Two values show no shape, and the tables have them.


class _Parameter(StrEnum):
    EPS = "ε"
    KAPPA = "κ"
    STEPS = "steps"


class _Metric(StrEnum):
    SUCCESS_RATE = "attack success rate"
    ACCURACY = "accuracy"
    DISTORTION = "distortion per pixel"
    TRANSFER_RATE = "success rate on other models"


# For each series name, the runs at each value of the parameter, by increasing value.
type _Sweep = dict[str, dict[float, list[RunResults]]]


def build_sweeps_section(results: ResultSet) -> Iterator[Block]:
    """Yield a chart and its data for each set of 3 or more runs that differ only in eps, kappa or steps.

    A sweep of eps is skipped if another chart shows it. A transfer sweep gets a second chart, on the images that every
    model classifies correctly.
    """
    min_norm_attacks = {_get_attack_key(run) for run in results.attack_runs if run.eps is None}
    run_counts = Counter(run.threat for run in results.attack_runs)
    for parameter in _Parameter:
        parameter_runs = [run for run in results.attack_runs if _get_value(parameter, run) is not None]
        for runs in group_by(parameter_runs, partial(_get_fixed_options, parameter)).values():
            first_run = runs[0]
            if parameter == _Parameter.EPS and _get_attack_key(first_run) in min_norm_attacks:
                continue  # The minimum-norm run's curve covers every eps.
            if parameter == _Parameter.EPS and not first_run.is_transfer and len(runs) == run_counts[first_run.threat]:
                continue  # The worst-case chart has the same points.
            sweep = _group_into_series(parameter, runs)
            if all(len(runs_by_value) < _MIN_SWEEP_VALUES for runs_by_value in sweep.values()):
                continue
            yield from _build_sweep_blocks(parameter, sweep, first_run, None)
            if len(results.model_labels) > 1:
                common_mask = compute_common_correct_mask(results.select_attacks_on_dataset(first_run.dataset_label))
                yield from _build_sweep_blocks(parameter, sweep, first_run, common_mask)


def _get_attack_key(run: RunResults) -> Hashable:
    """Return a key that is equal for the runs of one attack under one threat model, whatever their eps."""
    return run.attack_label, run.threat, run.is_transfer


def _get_value(parameter: _Parameter, run: RunResults) -> float | None:
    """Return the run's eps, kappa or steps, as `parameter` selects; None if it has none."""
    match parameter:
        case _Parameter.EPS:
            return run.eps
        case _Parameter.KAPPA:
            return run.identity.kappa
        case _Parameter.STEPS:
            return run.identity.steps


def _get_fixed_options(parameter: _Parameter, run: RunResults) -> Hashable:
    """Return a key that is equal for runs of one attack that differ only in `parameter`, victim or surrogate."""
    identity = run.identity
    settings = {name: value for name, value in identity.settings.items() if name != _Parameter.STEPS}
    other_values = [_get_value(other, run) for other in _Parameter if other != parameter]
    # A gradient attack's query cap is derived from its steps.
    query_cap = 0 if run.access_level in (AccessLevel.GRADIENT, AccessLevel.TRANSFER) else identity.max_queries
    options = [identity.attack, run.revision, identity.seed, run.is_transfer, settings, other_values, query_cap]
    return run.threat._replace(kappa=0), encode_canonical_json(options)


def _group_into_series(parameter: _Parameter, runs: Sequence[RunResults]) -> _Sweep:
    """Return `runs` by series name, and then by increasing value of `parameter`.

    In a transfer matrix, a series is a surrogate with all its victims. Otherwise it is one victim.
    """
    matrix_surrogates = {run.surrogate_label for run in runs if run.access_level == AccessLevel.GRADIENT}

    def get_series_name(run: RunResults) -> str:
        """Return the victim's name, the surrogate's in a transfer matrix, or else "VICTIM from SURROGATE"."""
        if not run.surrogate_label:
            return run.model_label
        if run.surrogate_label in matrix_surrogates:
            return run.surrogate_label
        return f"{run.model_label} from {run.surrogate_label}"

    def get_parameter_value(run: RunResults) -> float:
        return _get_value(parameter, run) or 0

    runs_by_name = group_by(runs, get_series_name)
    return {
        name: group_by(sorted(series_runs, key=get_parameter_value), get_parameter_value)
        for name, series_runs in runs_by_name.items()
    }


def _compute_metrics(runs: Sequence[RunResults], subset_mask: Bools | None) -> dict[_Metric, float]:
    """Return the metrics of one point of a series, on the images in `subset_mask`; NaN if undefined or unfinished.

    The transfer rate is the mean over the other victims of `runs`. The other metrics are those of the white-box run, or
    else of the first.
    """
    metrics = dict.fromkeys(_Metric, nan)
    main_run = next((run for run in runs if run.access_level == AccessLevel.GRADIENT), runs[0])
    if not main_run.is_complete:
        return metrics
    metrics[_Metric.SUCCESS_RATE] = compute_success_rate(main_run, subset_mask)
    if main_run.eps is None:  # With an eps, the distortion is that eps.
        metrics[_Metric.DISTORTION] = compute_distortion(main_run, subset_mask)
    elif subset_mask is None:
        metrics[_Metric.ACCURACY] = count_true(main_run.survived_mask) / max(count_true(main_run.evaluated_mask), 1)
    transfer_runs = [run for run in runs if run.model_label != main_run.model_label]
    if transfer_runs and all(run.is_complete for run in transfer_runs):
        transfer_rates = [compute_success_rate(run, subset_mask) for run in transfer_runs]
        metrics[_Metric.TRANSFER_RATE] = float(np.mean(transfer_rates))
    return metrics


def _build_sweep_blocks(
    parameter: _Parameter, sweep: _Sweep, first_run: RunResults, subset_mask: Bools | None
) -> Iterator[Block]:
    """Yield the chart of `sweep` with a panel for each metric, and its data. `first_run` supplies the caption.

    `subset_mask` is None for all images, or the images that every model classifies correctly. With a mask, nothing is
    yielded unless the sweep has a transfer rate.
    """
    points = {
        name: {x: _compute_metrics(runs, subset_mask) for x, runs in runs_by_value.items()}
        for name, runs_by_value in sweep.items()
    }
    metrics = _select_metrics([point for series_points in points.values() for point in series_points.values()])
    if not metrics or (subset_mask is not None and _Metric.TRANSFER_RATE not in metrics):
        return

    threat = first_run.threat._replace(kappa=0)
    if parameter == _Parameter.EPS:
        x_label, scale = select_distance_axis(threat, [x for series_points in points.values() for x in series_points])
        style = SeriesStyle.POINTS  # Accuracy is far from linear between two values of eps.
        threat_text = format_threat(threat)
    else:
        x_label, scale = str(parameter), 1
        style = SeriesStyle.LINE
        threat_text = format_threat(threat, first_run.eps)
    panels = []
    for metric in metrics:
        series = [
            Series(name, [scale * x for x in series_points], [point[metric] for point in series_points.values()], style)
            for name, series_points in points.items()
        ]
        panels.append(Panel(x_label, metric, series, is_y_fraction=metric != _Metric.DISTORTION))
    subset = "all images" if subset_mask is None else "the images that every model classifies correctly"
    caption = f"{first_run.identity.attack}, {threat_text}: results by {parameter}, on {subset}."
    yield Chart(caption, panels)

    rows: list[list[Cell]] = []
    for name, series_points in points.items():
        for x, point in series_points.items():
            x_cell = build_distance(x, threat.norm) if parameter == _Parameter.EPS else Quantity(f"{x:g}", x)
            rows.append([name, x_cell, *(_build_metric_cell(metric, point[metric]) for metric in metrics)])
    yield Table(caption, ["model", parameter, *metrics], rows, is_figure_data=True)


def _select_metrics(points: Sequence[dict[_Metric, float]]) -> list[_Metric]:
    """Return the metrics that are finite at some point.

    If there is an accuracy, it replaces the success rate, unless there is a transfer rate: then it is dropped.
    """
    metrics = [metric for metric in _Metric if any(isfinite(point[metric]) for point in points)]
    if _Metric.ACCURACY not in metrics:
        return metrics
    # A rate on other models is comparable only with the success rate.
    redundant_metric = _Metric.ACCURACY if _Metric.TRANSFER_RATE in metrics else _Metric.SUCCESS_RATE
    return [metric for metric in metrics if metric != redundant_metric]


def _build_metric_cell(metric: _Metric, value: float) -> Quantity:
    """Return a table cell for `value`: a number for the distortion, and otherwise a percentage."""
    return build_number(value) if metric == _Metric.DISTORTION else build_percent(value)

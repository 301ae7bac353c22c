"""Distortion per pixel, compared with clean accuracy and model size, as in Su et al. (2018)."""

from collections.abc import Iterator, Mapping, Sequence
from math import isnan

import numpy as np

from attack_client.analysis.access_levels import AccessLevel
from attack_client.analysis.columns import count_true, group_by
from attack_client.analysis.distortion import (
    ModelScore,
    compute_distortion,
    compute_mean_per_pixel,
    find_pareto_front,
    fit_log_error,
)
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults, ThreatKey, compute_common_correct_mask
from attack_client.analysis.transfer import compute_success_rate
from attack_client.analysis.worst_case import compute_worst_case
from attack_client.report.blocks import Block, Cell, Chart, Panel, Series, SeriesStyle, Table
from attack_client.report.formatting import format_list, format_number, format_threat
from attack_client.report.quantities import build_count, build_number, build_percent
from attack_client.storage.manifest import JobKind

_MIN_MODELS_FOR_TRADE_OFF = 5  # Fewer points show no trend.
_FIT_POINT_COUNT = 40


def build_distortion_section(results: ResultSet) -> Iterator[Block]:
    """Yield tables and charts of distortion per pixel, by attacks and by CLEVER; nothing for a single model.

    Of the attacks, only complete white-box minimum-norm runs with kappa 0 are used.
    """
    if len(results.model_labels) < 2:
        return
    min_norm_runs = [
        run
        for run in results.attack_runs
        if run.eps is None and run.access_level == AccessLevel.GRADIENT and not run.identity.kappa and run.is_complete
    ]
    for (dataset_label, _), runs in group_by(min_norm_runs, lambda run: (run.dataset_label, run.image_count)).items():
        yield _build_distortion_table(runs, results.select_attacks_on_dataset(dataset_label))
    for threat, runs in group_by(min_norm_runs, lambda run: run.threat).items():
        attacks = ", ".join(dict.fromkeys(run.identity.attack for run in runs))
        yield from _build_trade_off_blocks(results, threat, attacks, _compute_worst_case_distortions(runs))
    clever_runs = [run for run in results.select_runs(JobKind.CLEVER) if run.is_complete]
    for threat, runs in group_by(clever_runs, lambda run: run.threat).items():
        distortions = {run.model_label: compute_distortion(run) for run in runs}
        yield from _build_trade_off_blocks(results, threat, "CLEVER", distortions)


def _build_distortion_table(runs: Sequence[RunResults], dataset_runs: Sequence[RunResults]) -> Table:
    """Return each run's success rate and distortion: on all images, and on those that all models classify correctly.

    The models are those of `dataset_runs`.
    """
    common_mask = compute_common_correct_mask(dataset_runs)
    rows = []
    for attack_runs in group_by(runs, lambda run: (run.threat, run.attack_label)).values():
        for run in attack_runs:
            row: list[Cell] = [
                format_threat(run.threat),
                run.attack_label,
                run.model_label,
                build_count(run.image_count),
            ]
            for subset_mask in (None, common_mask):
                row.append(build_percent(compute_success_rate(run, subset_mask)))
                row.append(build_number(compute_distortion(run, subset_mask)))
            rows.append(row)
    caption = (
        "Mean distortion per pixel of the successful attacks. L2 and L1 are divided by C×H×W. "
        "The common images are those that every model classifies correctly."
    )
    columns = ["threat model", "attack", "model", "images", "success rate", "distortion"]
    columns += ["success rate (common images)", "distortion (common images)"]
    return Table(caption, columns, rows)


def _compute_worst_case_distortions(runs: Sequence[RunResults]) -> dict[str, float]:
    """Return each model's mean distortion per pixel, with each image at its smallest distance in `runs`."""
    distortions = {}
    for model_label, model_runs in group_by(runs, lambda run: run.model_label).items():
        case = compute_worst_case(model_runs, AccessLevel.GRADIENT, None)
        if case:
            distances = case.distances[~case.misclassified_mask & np.isfinite(case.distances)]
            distortions[model_label] = compute_mean_per_pixel(distances * model_runs[0].distance_unit, model_runs[0])
    return distortions


def _compute_model_scores(results: ResultSet, dataset_label: str, distortions: Mapping[str, float]) -> list[ModelScore]:
    """Return each model's entry of `distortions` with its clean accuracy and its parameter count.

    The accuracy is from its run on `dataset_label` with the most completed images. A model with unlabelled images or a
    NaN distortion is omitted.
    """
    scores = []
    for model_label, distortion in distortions.items():
        runs = [run for run in results.runs if (run.model_label, run.dataset_label) == (model_label, dataset_label)]
        largest_run = max(runs, key=lambda run: count_true(run.rows.completed))
        if largest_run.manifest.is_labelled and not isnan(distortion):
            accuracy = count_true(largest_run.correct_mask) / count_true(largest_run.rows.completed)
            parameter_count = max(run.manifest.parameter_count for run in runs)
            scores.append(ModelScore(model_label, accuracy, distortion, parameter_count))
    return scores


def _build_trade_off_blocks(
    results: ResultSet, threat: ThreatKey, method: str, distortions: Mapping[str, float]
) -> Iterator[Block]:
    """Yield a chart of `distortions`, by model label, against clean accuracy and parameter count, and its data.

    `method` names their source in the caption, such as "CLEVER". Nothing is yielded for fewer than 5 models.
    """
    scores = _compute_model_scores(results, threat.dataset_label, distortions)
    if len(scores) < _MIN_MODELS_FOR_TRADE_OFF:
        return
    front = find_pareto_front(scores)
    reference_series, fit_text = _build_front_series(front)
    accuracy_series, size_series = [], []
    for model_label, accuracy, distortion, parameter_count in scores:
        accuracy_series.append(Series(model_label, [100 * accuracy], [distortion], SeriesStyle.POINTS))
        size_series.append(Series(model_label, [parameter_count / 1e6], [distortion], SeriesStyle.POINTS))
    y_label = "distortion per pixel"
    panels = [Panel("clean accuracy, %", y_label, accuracy_series + reference_series, is_y_fraction=False)]
    parameter_counts = {score.parameter_count for score in scores}
    if len(parameter_counts) > 1 and 0 not in parameter_counts:
        panels.append(Panel("parameters, millions", y_label, size_series, is_y_fraction=False, is_x_logarithmic=True))
    caption = f"Robustness of each model: {format_threat(threat)}, by {method}. {fit_text}"
    yield Chart(caption, panels)

    rows: list[list[Cell]] = [
        [
            score.model_label,
            "yes" if score in front else "no",
            build_percent(score.accuracy),
            build_number(score.distortion),
            build_count(score.parameter_count),
        ]
        for score in scores
    ]
    columns = ["model", "on the Pareto frontier", "clean accuracy", "distortion", "parameters"]
    yield Table(caption, columns, rows, is_figure_data=True)


def _build_front_series(front: Sequence[ModelScore]) -> tuple[list[Series], str]:
    """Return the lines of the Pareto frontier and of its fit, with x in percent, and a sentence for the caption.

    The sentence has the fit's equation or, with too few points for a fit, the frontier's models.
    """
    series = []
    if len(front) > 1:
        accuracies = [100 * score.accuracy for score in front]
        distortions = [score.distortion for score in front]
        series.append(Series("Pareto frontier", accuracies, distortions, SeriesStyle.REFERENCE))
    fit = fit_log_error(front)
    if fit is None:
        return series, f"On the Pareto frontier: {format_list([score.model_label for score in front], len(front))}."
    x = np.linspace(front[0].accuracy, max(score.accuracy for score in front if score.accuracy < 1), _FIT_POINT_COUNT)
    y = fit.slope * np.log(1 - x) + fit.intercept
    series.append(Series("fit", 100 * x, y, SeriesStyle.REFERENCE, is_dashed=True))
    equation = f"distortion = {format_number(fit.slope)} × ln(error) + {format_number(fit.intercept)}"
    return series, f"On the Pareto frontier, {equation}."

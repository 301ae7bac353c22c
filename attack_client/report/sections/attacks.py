"""Each attack's own results, as in Dong et al. (2020): a table, and curves against distance and against queries."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, chain
from math import nan, sqrt

import numpy as np

from attack_client.analysis.access_levels import AccessLevel
from attack_client.analysis.columns import count_true, group_by, is_within_eps
from attack_client.analysis.curves import compute_distance_curve, compute_query_curve, has_query_curve
from attack_client.analysis.intervals import compute_median
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults, ThreatKey
from attack_client.analysis.transfer import build_transfer_matrices
from attack_client.engine.norms import format_distance
from attack_client.report.blocks import MAX_MODEL_COLUMNS, Block, Cell, Chart, MetricList, Panel, Quantity, Table
from attack_client.report.curve_panels import NamedCurve, build_distance_panel
from attack_client.report.formatting import (
    format_attack,
    format_run_threat,
    format_run_title,
    format_threat,
)
from attack_client.report.quantities import UNFINISHED, build_distance, build_proportion
from attack_client.report.text import format_metrics
from zoogate.formatting import format_count

_MAX_METRIC_LISTS = 4
_MIN_CURVE_LEVELS = 3  # A flat line or a single step says no more than the tables.
_MAX_ATTACKS_PER_CHART = 7

type _CellBuilder = Callable[[RunResults], Quantity]


def build_attacks_section(results: ResultSet) -> Iterator[Block]:
    """Yield, for each threat model, tables that compare its runs, and their curves by eps and by queries.

    With at most 4 attack runs, each run's metrics come first. Runs of a transfer matrix are in no table or chart.
    """
    if len(results.attack_runs) <= _MAX_METRIC_LISTS:
        for run in results.attack_runs:
            yield MetricList(format_run_title(run), format_run_threat(run), format_metrics(run))
    matrix_runs = {run for matrix in build_transfer_matrices(results.attack_runs) for run in matrix.runs.values()}
    for threat, threat_runs in results.group_attacks_by_threat().items():
        epsilons = results.list_epsilons(threat, threat_runs)
        runs = [run for run in threat_runs if run not in matrix_runs]
        run_groups = group_by(runs, lambda run: run.image_count).values()
        if len(runs) > 1:
            for group_runs in run_groups:
                runs_by_model = group_by(group_runs, lambda run: run.model_label)
                for batch in batched(runs_by_model.values(), MAX_MODEL_COLUMNS, strict=False):
                    yield _build_attack_table(threat, list(chain.from_iterable(batch)), epsilons)
        for group_runs in run_groups:
            evaluated_runs = [run for run in group_runs if run.evaluated_mask.any()]
            yield from _build_distance_charts(threat, evaluated_runs, epsilons)
            yield from build_query_charts(threat, evaluated_runs, epsilons)


def _build_distance_charts(threat: ThreatKey, runs: Sequence[RunResults], epsilons: Sequence[float]) -> Iterator[Chart]:
    """Yield charts of accuracy against eps for the minimum-norm `runs`, if they have at least two attacks."""
    min_norm_runs = [run for run in runs if run.eps is None]
    if len(set(map(format_attack, min_norm_runs))) < 2:
        return  # The worst-case curves already show a single attack.
    for subject, named_runs in _split_into_charts(min_norm_runs):
        curves = [NamedCurve(name, compute_distance_curve(run)) for name, run in named_runs]
        caption = f"{subject}, {format_threat(threat)}: accuracy by ε, on {format_count(runs[0].image_count, 'image')}."
        yield Chart(caption, [build_distance_panel(threat, curves, epsilons)])


def build_query_charts(
    threat: ThreatKey, runs: Sequence[RunResults], epsilons: Sequence[float], min_level_count: int = _MIN_CURVE_LEVELS
) -> Iterator[Chart]:
    """Yield charts of accuracy against queries at each of `epsilons` or, without any, at the median distance.

    Runs without `has_query_curve` are skipped, as is a chart in which no curve has `min_level_count` distinct
    accuracies.
    """
    traced_runs = [run for run in runs if has_query_curve(run)]
    for eps in epsilons or _select_default_epsilons(traced_runs):
        for subject, named_runs in _split_into_charts([run for run in traced_runs if run.applies_at(eps)]):
            series = [
                NamedCurve(name, compute_query_curve(run, eps)).to_series(max(int(run.rows.queries.max()), 1))
                for name, run in named_runs
            ]
            if all(len(set(run_series.y)) < min_level_count for run_series in series):
                continue
            x_label = "queries per image"
            if all(run.access_level == AccessLevel.GRADIENT for _, run in named_runs):
                x_label += " (a gradient is one query)"
            images = format_count(runs[0].image_count, "image")
            caption = f"{subject}, {format_threat(threat, eps)}: accuracy by query count, on {images}."
            yield Chart(caption, [Panel(x_label, "accuracy", series, is_x_logarithmic=True)])


def _select_default_epsilons(runs: Sequence[RunResults]) -> list[float]:
    """Return the median distance of all adversarial examples in `runs`, or an empty list if there are none."""
    distances = [run.distances[run.broken_mask] for run in runs if run.broken_mask.any()]
    return [compute_median(np.concatenate(distances))] if distances else []


def _split_into_charts(runs: Sequence[RunResults]) -> Iterator[tuple[str, list[tuple[str, RunResults]]]]:
    """Group `runs` into charts, and yield each chart's subject and its (legend label, run) pairs.

    There is a chart for each attack, or for each model if that needs fewer and there are at most 7 attacks.
    """
    runs_by_model = group_by(runs, lambda run: run.model_label)
    runs_by_attack = group_by(runs, _format_attack_and_level)
    is_by_model = len(runs_by_model) < len(runs_by_attack) <= _MAX_ATTACKS_PER_CHART
    for subject, chart_runs in (runs_by_model if is_by_model else runs_by_attack).items():
        names = []
        for run in chart_runs:
            name = _format_attack_and_level(run) if is_by_model else run.model_label
            names.append(name if run.is_complete else f"{name} (unfinished)")
        named_runs = [
            (name if names.count(name) == 1 else f"{name}, {_format_variant(run)}", run)
            for name, run in zip(names, chart_runs, strict=True)
        ]
        yield subject, named_runs


def _format_attack_and_level(run: RunResults) -> str:
    """Return the attack's label, followed by its access level if the run has a surrogate."""
    return f"{run.attack_label} ({run.access_level})" if run.surrogate_label else run.attack_label


def _format_variant(run: RunResults) -> str:
    """Return what distinguishes runs of one attack on one model: "from SURROGATE", "fixed ε" or "minimum-norm"."""
    if run.surrogate_label:
        return f"from {run.surrogate_label}"
    return "fixed ε" if run.eps else "minimum-norm"


def _build_attack_table(threat: ThreatKey, runs: Sequence[RunResults], epsilons: Sequence[float]) -> Table:
    """Return a row for each attack and metric, with a column for each model. `runs` have one image count.

    The metrics are the median distance of a minimum-norm run, and the robust accuracy at each of `epsilons`.
    """
    # Each metric's name, the eps of the run that it prefers, and its cell.
    metrics: list[tuple[str, float | None, _CellBuilder]] = [("median distance", None, _build_median_cell)]
    caption = f"Each attack at {format_threat(threat)}, on {format_count(runs[0].image_count, 'image')}."
    if threat.norm == "l2" and any(run.eps is None for run in runs):
        metrics.append(("normalised median distance", None, partial(_build_median_cell, is_normalised=True)))
        caption += " A normalised distance is divided by √(C×H×W)."
    for eps in epsilons:
        metrics.append(
            (f"accuracy at {format_distance(eps, threat.norm)}", eps, partial(_build_accuracy_cell, eps=eps))
        )

    model_labels = list(dict.fromkeys(run.model_label for run in runs))
    sorted_runs = sorted(runs, key=lambda run: run.access_level.position)
    runs_by_attack = group_by(sorted_runs, lambda run: (run.access_level, format_attack(run)))
    rows = []
    for (level, attack), attack_runs in runs_by_attack.items():
        run_index = {(run.model_label, run.eps): run for run in attack_runs}
        for name, preferred_eps, build_cell in metrics:
            row_runs = [run_index.get((label, preferred_eps)) or run_index.get((label, None)) for label in model_labels]
            if any(row_runs):
                rows.append([level, attack, name, *(_build_entry(run, build_cell) for run in row_runs)])
    return Table(caption, ["access", "attack", "metric", *model_labels], rows)


def _build_entry(run: RunResults | None, build_cell: _CellBuilder) -> Cell:
    """Return `build_cell(run)`; an empty cell without a run, and "unfinished" for an incomplete one."""
    if run is None:
        return ""
    return build_cell(run) if run.is_complete else Quantity(UNFINISHED, nan)


def _build_median_cell(run: RunResults, is_normalised: bool = False) -> Quantity:
    """Return a cell with the median distance, in which a misclassified or inconclusive image counts as 0.

    It is divided by √(C × H × W) only if `is_normalised` is set, whatever the run's threat model.
    """
    median = compute_median(np.where(run.conclusive_mask, run.rows.distance, 0)[run.evaluated_mask])
    if is_normalised:
        median /= sqrt(run.input_size)
    return build_distance(median, run.norm)


def _build_accuracy_cell(run: RunResults, eps: float) -> Quantity:
    """Return a cell with the run's robust accuracy at `eps`. An inconclusive image counts as not robust."""
    robust_count = count_true(run.conclusive_mask & ~is_within_eps(run.distances, eps))
    return build_proportion(robust_count, count_true(run.evaluated_mask), show_interval=False)

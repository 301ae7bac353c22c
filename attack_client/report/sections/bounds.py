"""Lower bounds on the distance: certified radii and CLEVER estimates, compared with the attacks' results."""

from collections.abc import Iterator, Sequence
from math import nan

import numpy as np

from attack_client.analysis.columns import count_true
from attack_client.analysis.curves import compute_robustness_curve
from attack_client.analysis.distortion import compute_distortion
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults, compute_min_distances
from attack_client.analysis.worst_case import compute_fixed_eps_cases, compute_min_norm_case
from attack_client.report.blocks import (
    Block,
    Cell,
    Chart,
    MetricList,
    Panel,
    Paragraph,
    ParagraphStyle,
    Quantity,
    Table,
)
from attack_client.report.curve_panels import (
    MeasuredPoints,
    NamedCurve,
    compute_axis_limit,
    select_distance_axis,
)
from attack_client.report.formatting import format_run_title, format_threat
from attack_client.report.quantities import UNFINISHED, build_count, build_distance, build_number, build_proportion
from attack_client.report.text import format_metrics
from attack_client.storage.manifest import JobKind
from zoogate.formatting import format_count

_TABLE_RADII = (0, 0.25, 0.5, 0.75, 1.0)


def build_bounds_section(results: ResultSet) -> Iterator[Block]:
    """Yield each certification's metrics, chart, table and any violation, and then a table of the CLEVER runs."""
    for run in results.select_runs(JobKind.CERTIFY):
        yield MetricList(format_run_title(run), "L2", format_metrics(run))
        if not run.evaluated_mask.any():
            continue
        attack_runs = _select_comparable_attacks(run, results)
        yield _build_certification_chart(run, attack_runs)
        yield _build_certification_table(run)
        violation_count, _ = _count_violations(run, attack_runs)
        if violation_count:
            text = f"An attack succeeded within the certified radius on {format_count(violation_count, 'image')}."
            hint = (
                "A certificate can fail with probability `alpha`, and it holds for the vote over all noise, which the "
                "served model approximates. Lower `alpha`, or raise the defense's `passes`."
            )
            yield Paragraph(text, ParagraphStyle.WARNING, hint=hint)
    clever_runs = results.select_runs(JobKind.CLEVER)
    if clever_runs:
        rows = [_build_clever_row(run, _select_comparable_attacks(run, results)) for run in clever_runs]
        caption = (
            "CLEVER estimates a lower bound on the distance. It is not a certificate, and gradient masking inflates it."
        )
        columns = ["model", "threat model", "images", "mean score", "per pixel", "images with an attack's distance"]
        yield Table(caption, [*columns, "score above it"], rows)


def _select_comparable_attacks(run: RunResults, results: ResultSet) -> list[RunResults]:
    """Return the attack runs with the model and the threat model of the measurement `run`."""
    return [
        other for other in results.attack_runs if (other.model_label, other.threat) == (run.model_label, run.threat)
    ]


def _count_violations(run: RunResults, attack_runs: Sequence[RunResults]) -> tuple[int, int]:
    """Return how many images `attack_runs` broke below their lower bound in `run`, and how many they broke at all.

    `run` is a CLEVER or certification run. Only its correctly classified images count.
    """
    distances = compute_min_distances(attack_runs, run.image_count)
    compared_mask = run.attacked_mask & np.isfinite(distances)
    return count_true(compared_mask & (distances < run.rows.lower_bound)), count_true(compared_mask)


def _build_certification_chart(run: RunResults, attack_runs: Sequence[RunResults]) -> Chart:
    """Return a chart of the certified accuracy against the radius, with the accuracy under `attack_runs` above it."""
    # Both bounds use the same images. Otherwise the lower bound could exceed the upper bound.
    image_count = max((attack_run.image_count for attack_run in attack_runs), default=run.image_count)
    included_mask = run.evaluated_mask & (np.arange(run.image_count) < image_count)
    radii = run.rows.lower_bound[included_mask & run.correct_mask]
    certified = NamedCurve("certified (lower bound)", compute_robustness_curve(radii, count_true(included_mask)))
    curves, points = _compute_upper_bound(attack_runs, run.image_count)

    epsilons = [case.eps or 0 for model_points in points for case in model_points.cases]
    x_max = compute_axis_limit([*curves, certified], [*epsilons, float(certified.curve.x[-1])])
    series = [curve.to_series(x_max) for curve in (*curves, certified)]
    series += [model_points.to_series() for model_points in points]
    x_label, _ = select_distance_axis(run.threat, [])
    caption = (
        f"{run.model_label}: the certified accuracy is a lower bound on the robust accuracy. "
        f"Each certificate fails with probability at most {run.identity.certification_alpha:g}."
    )
    return Chart(caption, [Panel(x_label, "accuracy", series, x_max=x_max)])


def _compute_upper_bound(
    attack_runs: Sequence[RunResults], image_count: int
) -> tuple[list[NamedCurve], list[MeasuredPoints]]:
    """Return the accuracy under `attack_runs` on the first `image_count` images, as (curves, points).

    It is one curve if there are minimum-norm results, or else one set of points at the finished eps values, or neither.
    """
    name = "under attack (upper bound)"
    case = compute_min_norm_case(attack_runs)
    curve = case.truncate_images(image_count).compute_curve() if case else None
    if curve and curve.image_count:
        return [NamedCurve(name, curve)], []
    cases = [case.truncate_images(image_count) for case in compute_fixed_eps_cases(attack_runs)]
    return [], [MeasuredPoints(name, cases)] if cases else []


def _build_certification_table(run: RunResults) -> Table:
    """Return a one-row table of the certified accuracy at L2 radii 0, 0.25, …, 1, up to the largest certificate."""
    radii = run.rows.lower_bound[run.attacked_mask]
    image_count = count_true(run.evaluated_mask)
    table_radii = [radius for radius in _TABLE_RADII if radius <= radii.max(initial=0)]
    cells = [build_proportion(count_true(radii > radius), image_count) for radius in table_radii]
    columns = ["model", *(f"{radius:g}" for radius in table_radii)]
    return Table("Certified accuracy (95% CI) at each L2 radius.", columns, [[run.model_label, *cells]])


def _build_clever_row(run: RunResults, attack_runs: Sequence[RunResults]) -> list[Cell]:
    """Return the table row of a CLEVER run: its mean score, and on how many images an attack found a nearer example."""
    scores = run.rows.lower_bound[run.attacked_mask]
    values: list[Cell]
    if not run.is_complete:
        values = [Quantity(UNFINISHED, nan), ""]
    elif len(scores):
        values = [build_distance(scores.mean(), run.norm), build_number(compute_distortion(run))]
    else:
        values = ["", ""]
    violation_count, compared_count = _count_violations(run, attack_runs)
    values += [build_count(compared_count), build_count(violation_count) if compared_count else ""]
    return [run.model_label, format_threat(run.threat), build_count(run.image_count), *values]

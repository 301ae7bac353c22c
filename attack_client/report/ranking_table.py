"""Rankings as tables, for the report and the terminal. The rows of a table always have the same images."""

from collections.abc import Sequence, Set
from math import nan

from attack_client.analysis.columns import count_true, group_by
from attack_client.analysis.diagnostics import find_diagnostics
from attack_client.analysis.ranking import RankedModel, Ranking
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.worst_case import WorstCase
from attack_client.report.blocks import Cell, Quantity, Table
from attack_client.report.formatting import format_threat
from attack_client.report.quantities import (
    MIN_IMAGES_FOR_INTERVAL,
    UNFINISHED,
    build_count,
    build_count_fraction,
    build_difference,
    build_distance,
    build_median,
    build_missing_estimate,
    build_p_value,
    build_proportion,
)
from zoogate.formatting import format_count

type NamedCells = dict[str, Cell]  # A table row, by column name.


def find_flagged_models(results: ResultSet) -> set[str]:
    """Return the labels of the models on which a test for overestimated robustness is positive."""
    return {diagnostic.run.model_label for diagnostic in find_diagnostics(results)}


def build_table(caption: str, rows: Sequence[NamedCells]) -> Table:
    """Return a table of `rows`, which have the same keys, without the columns that are empty in every row."""
    columns = [name for name in rows[0] if any(str(row[name]) for row in rows)]
    return Table(caption, columns, [[row[name] for name in columns] for row in rows])


def build_ranking_table(rankings: Sequence[Ranking], flagged_models: Set[str], is_detailed: bool = True) -> Table:
    """Return a table with each model's rank, clean accuracy, score and caveats in each of `rankings`.

    They must share a threat model and an image count, and all or none have an eps. `flagged_models` is from
    `find_flagged_models`. `is_detailed` adds the paired tests against the first model, and the attacks.
    """
    first = rankings[0]
    has_one_eps = all(ranking.eps == first.eps for ranking in rankings)
    rows = []
    for ranking in rankings:
        for entry in ranking.entries:
            row: NamedCells = {} if has_one_eps else {"ε": build_distance(ranking.eps or 0, first.threat.norm)}
            row |= {"access": str(ranking.access_level), "model": entry.case.model_label}
            row["rank"] = build_count(entry.rank) if entry.rank else Quantity("none", nan)
            row["images"] = build_count(ranking.image_count)
            row["clean accuracy"] = build_clean_accuracy(entry.case)
            row["robust accuracy" if first.eps else "median distance"] = build_score(entry.case, first.threat.norm)
            if is_detailed:
                row |= _build_test_cells(entry)
                row["attacks"] = _format_attacks(entry.case)
            row["caveats"] = format_caveats([entry.case], flagged_models)
            rows.append(row)
    threat = format_threat(first.threat, first.eps if has_one_eps else None)
    metric = "robust accuracy" if first.eps else "distance"
    images = format_count(first.image_count, "image")
    return build_table(f"Per-image worst case at {threat}: ranks by {metric} (95% CI), on {images}.", rows)


def build_score(case: WorstCase, norm: str) -> Quantity:
    """Return a cell with the robust accuracy or, without an eps, the median distance, and its 95% interval.

    It says "unfinished" if `case` has no result, and shows a count such as "1 of 3" for an accuracy on under 5 images.
    """
    if not case.has_result:
        return build_missing_estimate(UNFINISHED, f"{format_count(count_true(case.unfinished_mask), 'image')} left")
    if case.eps:
        build_cell = build_count_fraction if case.image_count < MIN_IMAGES_FOR_INTERVAL else build_proportion
        return build_cell(case.robust_count, case.image_count)
    return build_median(case.min_norm_distances, norm)


def build_clean_accuracy(case: WorstCase) -> Quantity:
    """Return a cell with the clean accuracy. Only a CSV file has its interval.

    It is empty for unlabelled images, and says "unfinished" until every image is completed or misclassified.
    """
    if not case.is_labelled:
        return build_missing_estimate()
    if not (case.completed_mask | case.misclassified_mask).all():
        return build_missing_estimate(UNFINISHED)
    return build_proportion(count_true(~case.misclassified_mask), case.image_count, show_interval=False)


def format_caveats(cases: Sequence[WorstCase], flagged_models: Set[str]) -> str:
    """Return text such as "flagged, weak attack, 3 inconclusive" for one model's `cases`; "" if none applies.

    "flagged" means that the model is in `flagged_models`. The inconclusive count is the largest of any finished case.
    """
    caveats = []
    if cases[0].model_label in flagged_models:
        caveats.append("flagged")
    if any(case.depends_on_weak_attacks for case in cases):
        caveats.append("weak attack")
    inconclusive_count = max((count_true(case.inconclusive_mask) for case in cases if case.has_result), default=0)
    if inconclusive_count:
        caveats.append(f"{inconclusive_count:,} inconclusive")
    return ", ".join(caveats)


def _build_test_cells(entry: RankedModel) -> NamedCells:
    """Return the cells of the paired test against the ranking's first model; empty ones if `entry` has no test."""
    test = entry.test_against_first
    if entry.case.eps:
        difference = build_difference(test.difference.difference, test.difference.interval) if test else ""
        cells: NamedCells = {"difference": difference}
    else:
        cells = {
            "images closer": build_count(test.difference.lost_count) if test else "",
            "images farther": build_count(test.difference.gained_count) if test else "",
        }
    return cells | {"p": build_p_value(test.p_value) if test else ""}


def _format_attacks(case: WorstCase) -> str:
    """List the attacks, with the image count of each that covers fewer images than the row."""
    names = []
    for name, runs in group_by(case.runs, lambda run: run.identity.attack).items():
        image_count = max(run.image_count for run in runs)
        names.append(f"{name} (on {image_count:,})" if image_count < case.image_count else name)
    return ", ".join(names)

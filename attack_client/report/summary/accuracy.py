"""The compact tables of robust accuracy: a row for each model, and a column for each eps."""

from collections.abc import Sequence, Set
from dataclasses import replace

from attack_client.analysis.columns import group_by
from attack_client.analysis.ranking import Ranking
from attack_client.analysis.result_grids import ResultGrid, build_result_grids, select_main_grids
from attack_client.analysis.result_set import ResultSet
from attack_client.engine.norms import format_distance
from attack_client.report.blocks import Cell, Table
from attack_client.report.formatting import format_threat
from attack_client.report.quantities import MIN_IMAGES_FOR_INTERVAL
from attack_client.report.ranking_table import (
    NamedCells,
    build_clean_accuracy,
    build_score,
    build_table,
    format_caveats,
)
from zoogate.formatting import format_count


def group_grids_into_tables(results: ResultSet) -> list[list[ResultGrid]]:
    """Group the grids that differ only in their access level. Each threat model's main grid comes before any other."""
    grids = dict.fromkeys([*select_main_grids(results), *build_result_grids(results)])

    def get_table_key(grid: ResultGrid) -> tuple[object, ...]:
        """Return a key that is equal for grids with the same threat model, image count and eps columns."""
        return grid.threat, grid.image_count, *(ranking.eps for ranking in grid.summary_rankings)

    return list(group_by(grids, get_table_key).values())


def build_accuracy_table(grids: Sequence[ResultGrid], flagged_models: Set[str], max_row_count: int) -> Table:
    """Return a table with a row for each model and access level of `grids`, and a column for each summary eps.

    `grids` is one group from `group_grids_into_tables`. Only the first `max_row_count` rows are kept.
    """
    first = grids[0]
    rows = []
    for grid in grids:
        for label in grid.model_labels:
            access: NamedCells = {"access": str(grid.access_level)} if len(grids) > 1 else {}
            rows.append(access | _build_model_cells(grid, label, flagged_models))
    if first.image_count < MIN_IMAGES_FOR_INTERVAL:
        subject = "Robust images" if first.eps_rankings else "Median distance"
    else:
        subject = "Robust accuracy (95% CI)" if first.eps_rankings else "Median distance (95% CI)"
    access_text = f" with {first.access_level} access," if len(grids) == 1 else ""
    images = format_count(first.image_count, "image")
    caption = f"{subject}: {format_threat(first.threat)},{access_text} on {images}."
    if len(rows) > max_row_count:
        caption += f" The first {max_row_count} of {len(rows)} rows."
    return build_table(caption, rows[:max_row_count])


def _build_model_cells(grid: ResultGrid, model_label: str, flagged_models: Set[str]) -> NamedCells:
    """Return one model's row by column name: its name, clean accuracy, score at each eps, and caveats."""
    cases = [case for case in grid.cases if case.model_label == model_label]
    cells: NamedCells = {"model": model_label, "clean": build_clean_accuracy(cases[0])}
    for ranking in grid.summary_rankings or grid.rankings:
        name = f"ε = {format_distance(ranking.eps, grid.threat.norm)}" if ranking.eps else "median distance"
        cells[name] = _build_score_cell(ranking, model_label)
    return cells | {"caveats": format_caveats(cases, flagged_models)}


def _build_score_cell(ranking: Ranking, model_label: str) -> Cell:
    """Return the model's `build_score` cell, or "" if `ranking` lacks the model.

    It is emphasized if the model has rank 1, and some other model has a worse rank.
    """
    has_lower_rank = any(entry.rank != 1 for entry in ranking.ranked_entries)
    for entry in ranking.entries:
        if entry.case.model_label == model_label:
            score = build_score(entry.case, ranking.threat.norm)
            return replace(score, is_emphasized=has_lower_rank and entry.rank == 1)
    return ""

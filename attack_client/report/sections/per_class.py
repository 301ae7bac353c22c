"""Each threat model's results by class."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched

from attack_client.analysis.result_grids import select_main_grids
from attack_client.analysis.result_set import ResultSet
from attack_client.report.blocks import MAX_MODEL_COLUMNS, Block, Cell, Paragraph, ParagraphStyle, Table
from attack_client.report.class_tables import build_class_table, compare_classes, format_class_finding
from attack_client.report.formatting import format_threat
from attack_client.report.quantities import build_count, build_distance, build_proportion

_MAX_CLASS_ROWS = 40
_EXPORT_COLUMNS = ("threat model", "access", "ε", "model", "label", "class", "images", "correct", "robust")


def build_per_class_section(results: ResultSet) -> Iterator[Block]:
    """Yield the tables of robust accuracy by class for each threat model's main ranking, each with its finding."""
    for grid in select_main_grids(results):
        comparison = compare_classes(grid.main_ranking)
        if comparison:
            for models in batched(comparison.models, MAX_MODEL_COLUMNS, strict=False):
                yield build_class_table(replace(comparison, models=list(models)), _MAX_CLASS_ROWS, show_intervals=True)
            yield Paragraph(format_class_finding(comparison), ParagraphStyle.NOTE)


def build_per_class_export(results: ResultSet) -> Table:
    """Return the table of classes.csv: the counts of all, correct and robust images for every class and model.

    It covers the `summary_rankings` of each threat model's main grid, and may have no rows.
    """
    rows: list[list[Cell]] = []
    for ranking in (ranking for grid in select_main_grids(results) for ranking in grid.summary_rankings):
        comparison = compare_classes(ranking)
        if comparison is None:
            continue
        eps = build_distance(ranking.eps or 0, ranking.threat.norm)
        context: list[Cell] = [format_threat(ranking.threat), ranking.access_level, eps]
        for model in comparison.models:
            columns = model.labels, model.image_counts, model.correct_counts, model.robust_counts
            for name, label, *counts in zip(comparison.class_names, *columns, strict=True):
                accuracy = build_proportion(counts[-1], counts[0])
                rows.append(
                    [*context, model.model_label, build_count(label), name, *map(build_count, counts), accuracy]
                )
    return Table("Results by class.", [*_EXPORT_COLUMNS, "robust accuracy"], rows)

"""Assembles the first page. In a large study, it shows as much as fits on one printed page, and says what it omits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from attack_client.analysis.result_grids import ResultGrid, build_result_grids
from attack_client.analysis.result_set import ResultSet
from attack_client.report.blocks import Block, Chart, MetricList, Paragraph, ParagraphStyle, Quantity, SideBySide, Table
from attack_client.report.class_tables import build_class_table, compare_classes, format_class_finding
from attack_client.report.curve_panels import build_grid_chart
from attack_client.report.formatting import format_list, format_run_title, format_threat
from attack_client.report.ranking_table import find_flagged_models
from attack_client.report.sections.baseline import (
    build_comparison_table,
    build_gate_verdict,
    group_comparisons,
    load_gate_results,
)
from attack_client.report.summary.accuracy import build_accuracy_table, group_grids_into_tables
from attack_client.report.summary.headline import build_headline
from attack_client.report.summary.limits import build_limits
from attack_client.report.summary.page_fit import PAGE_LINE_COUNT, estimate_page_height, fits_half_width
from attack_client.report.summary.profile import (
    build_corruptions_headline,
    build_profile_blocks,
    build_profile_headline,
    select_main_corruptions,
    select_main_profile,
)
from attack_client.report.summary.setup import build_model_table, build_setup_list
from attack_client.report.text import format_metrics
from attack_client.storage.manifest import JobKind
from attack_client.storage.summary_file import GateResult

_MAX_CHART_MODELS = 5
_MAX_CLASS_TABLE_MODELS = 4
_MAX_CLASS_ROWS = 10
_MAX_PROFILE_COMPARISONS = 3


class _Layout(NamedTuple):
    max_table_count: int
    max_row_count: int  # Of each accuracy table.
    max_model_count: int
    max_threat_count: int
    has_chart: bool = True


# In order of preference.
_LAYOUTS = [
    *(_Layout(table_count, 12, 12, 4) for table_count in range(6, 0, -1)),
    *(_Layout(1, row_count, count, 2) for row_count in range(10, 2, -1) for count in (row_count, (row_count + 1) // 2)),
    *(_Layout(1, row_count, row_count, 1, has_chart=False) for row_count in range(6, 0, -1)),
]


def build_summary(results: ResultSet, title: str) -> list[Block]:
    """Return the blocks of the first page, in the fullest layout that fits on it below `title`.

    They are the finding, any gate verdict, the setup, the results and the limits. If no layout fits, the last is used.
    """
    grids = build_result_grids(results)
    gates = load_gate_results(results)
    finding = [*build_finding(results), *map(build_gate_verdict, gates)]
    limits: list[Block] = [_build_heading("What limits the claim"), build_limits(results)]
    chart = build_main_chart(results)
    class_blocks = _build_class_blocks(grids[0]) if grids else []
    ranked_labels = [label for grid in grids for label in grid.model_labels]
    model_labels = list(dict.fromkeys([*ranked_labels, *results.model_labels]))

    profile_blocks = build_profile_blocks(results)
    if profile_blocks:
        blocks: list[Block] = [*finding, _build_heading("What was evaluated")]
        blocks += [build_model_table(results, model_labels[:1]), build_setup_list(results, max_threat_count=0)]
        blocks.append(_build_heading("Results"))
        last_blocks = [*_build_baseline_tables(gates, _MAX_PROFILE_COMPARISONS), *limits]
        is_too_long = estimate_page_height(title, [*blocks, *profile_blocks, *last_blocks]) > PAGE_LINE_COUNT
        if is_too_long and select_main_profile(results):
            del profile_blocks[1:2]  # The table of corruptions, which then appears in its own section.
        return [*blocks, *profile_blocks, *last_blocks]

    for layout in _LAYOUTS:
        blocks = [*finding, _build_heading("What was evaluated")]
        blocks.append(build_model_table(results, model_labels[: layout.max_model_count]))
        blocks.extend([build_setup_list(results, layout.max_threat_count), _build_heading("Results")])
        blocks += _pair_narrow_tables(build_result_tables(results, layout.max_table_count, layout.max_row_count))
        blocks += _build_baseline_tables(gates, layout.max_row_count)
        blocks += [SideBySide([chart], class_blocks)] if chart and layout.has_chart else class_blocks
        blocks += limits
        if estimate_page_height(title, blocks) <= PAGE_LINE_COUNT:
            break
    return blocks


def build_finding(results: ResultSet) -> list[Paragraph]:
    """Return the report's headline paragraph and, if there is a result, a paragraph of evidence.

    It describes the main profile, or else the main corruptions, or else the first grid.
    """
    profile, corruptions = select_main_profile(results), select_main_corruptions(results)
    if profile:
        return build_profile_headline(profile, corruptions)
    if corruptions:
        return build_corruptions_headline(corruptions)
    grids = build_result_grids(results)
    if grids:
        return build_headline(results, grids[0], _select_curve_grid(grids))
    if results.attack_runs:
        return [Paragraph("No image could be attacked: each label is the target class.", ParagraphStyle.HEADLINE)]
    return [Paragraph("No attack was run, so there is no robust accuracy.", ParagraphStyle.HEADLINE)]


def build_main_chart(results: ResultSet) -> Chart | None:
    """Return the chart of the headline's threat model and access level, or None if it adds nothing to the tables."""
    grids = build_result_grids(results)
    return build_grid_chart(_select_curve_grid(grids), _MAX_CHART_MODELS) if grids else None


def build_result_tables(results: ResultSet, max_table_count: int, max_row_count: int) -> Iterator[Block]:
    """Yield the first `max_table_count` accuracy tables, each with up to `max_row_count` rows, and a note on them.

    `build_profile_blocks` replaces them if it returns any. Without an accuracy table, yield the metrics of the CLEVER
    and certification runs.
    """
    profile_blocks = build_profile_blocks(results)
    if profile_blocks:
        yield from profile_blocks
        return
    grid_groups = group_grids_into_tables(results)
    if not grid_groups:
        bound_runs = [run for run in results.runs if run.manifest.kind in (JobKind.CERTIFY, JobKind.CLEVER)]
        for run in bound_runs[:max_table_count]:
            yield MetricList(format_run_title(run), format_threat(run.threat), format_metrics(run))
        if len(bound_runs) > max_table_count:
            yield Paragraph(f"All {len(bound_runs):,} runs are under Lower bounds.", ParagraphStyle.NOTE)
        return
    flagged_models = find_flagged_models(results)
    tables = [build_accuracy_table(grids, flagged_models, max_row_count) for grids in grid_groups[:max_table_count]]
    yield from tables
    notes = list(_generate_table_notes(tables, grid_groups, max_table_count))
    if notes:
        yield Paragraph(" ".join(notes), ParagraphStyle.NOTE)


def _generate_table_notes(
    tables: Sequence[Table], grid_groups: Sequence[Sequence[ResultGrid]], table_count: int
) -> Iterator[str]:
    """Yield the sentences below the accuracy `tables`: what bold means, and what is only under Rankings.

    The first `table_count` of `grid_groups` are shown.
    """
    cells = (cell for table in tables for row in table.rows for cell in row)
    if any(isinstance(cell, Quantity) and cell.is_emphasized for cell in cells):
        yield "Bold: rank 1, by paired tests on the same images."
    if any(grid.has_default_epsilons for grids in grid_groups[:table_count] for grid in grids):
        yield "Where no ε was given, round values near the quartiles of the distances are shown."
    shown_grids = [grid for grids in grid_groups[:table_count] for grid in grids]
    omitted_grids = [grid for grids in grid_groups[table_count:] for grid in grids]
    omissions = list(dict.fromkeys(_describe_omitted_grid(grid, shown_grids) for grid in omitted_grids))
    if any(len(grid.eps_rankings) > len(grid.summary_rankings) for grid in shown_grids):
        omissions.append("other values of ε")
    if omissions:
        yield f"See Rankings for {format_list(omissions, len(omissions))}."


def _describe_omitted_grid(grid: ResultGrid, shown_grids: Sequence[ResultGrid]) -> str:
    """Return a phrase for what `grid` adds to `shown_grids`: other threat models, sample sizes or an access level."""
    shown_levels = [other.access_level for other in shown_grids if other.threat == grid.threat]
    if not shown_levels:
        return "other threat models"
    return "other sample sizes" if grid.access_level in shown_levels else f"{grid.access_level} access"


def _pair_narrow_tables(blocks: Iterable[Block]) -> list[Block]:
    """Put consecutive tables side by side where both are narrow enough."""
    paired_blocks: list[Block] = []
    for block in blocks:
        pair = [*paired_blocks[-1:], block]
        if len(pair) == 2 and all(isinstance(item, Table) and fits_half_width(item) for item in pair):
            paired_blocks[-1] = SideBySide(pair[:1], pair[1:])
        else:
            paired_blocks.append(block)
    return paired_blocks


def _build_baseline_tables(gates: Sequence[GateResult], max_row_count: int) -> list[Table]:
    """Return a list of at most one table: the worst `max_row_count` comparisons of the first gate that has any."""
    for gate in gates:
        for comparisons in group_comparisons(gate):
            table = build_comparison_table(gate, comparisons[:max_row_count])
            row_count, total_count = len(table.rows), len(gate.comparisons)
            if row_count < total_count:
                note = f"The worst {row_count} of {total_count:,} results; Release gate has all."
                table = replace(table, caption=f"{table.caption} {note}")
            return [table]
    return []


def _select_curve_grid(grids: Sequence[ResultGrid]) -> ResultGrid:
    """Return the first grid with minimum-norm results at the threat model and access level of `grids[0]`.

    Return `grids[0]` if there is none.
    """
    main_grid = grids[0]
    peers = (grid for grid in grids if (grid.threat, grid.access_level) == (main_grid.threat, main_grid.access_level))
    return next((grid for grid in peers if grid.distance_ranking), main_grid)


def _build_class_blocks(grid: ResultGrid) -> list[Block]:
    """Return a table by class of the main ranking, and a note on it; [] if `compare_classes` gives None.

    The table has as many of the first 4 models as fit in half of the page's width, and at least one.
    """
    comparison = compare_classes(grid.main_ranking, _MAX_CLASS_TABLE_MODELS)
    if comparison is None:
        return []
    for model_count in range(len(comparison.models), 0, -1):
        comparison = replace(comparison, models=comparison.models[:model_count])
        table = build_class_table(comparison, _MAX_CLASS_ROWS, show_intervals=model_count <= 2)
        if fits_half_width(table):
            break
    return [table, Paragraph(format_class_finding(comparison), ParagraphStyle.NOTE)]


def _build_heading(text: str) -> Paragraph:
    return Paragraph(text, ParagraphStyle.HEADING)

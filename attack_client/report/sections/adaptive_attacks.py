"""The evidence that `auto`, `auto-score` and `auto-label` adapted to each model and converged."""

from collections.abc import Iterator, Sequence

from attack_client.analysis.adaptive_attacks import AdaptiveAttackSummary, summarize_adaptive_attacks
from attack_client.analysis.columns import count_true
from attack_client.analysis.result_set import ResultSet
from attack_client.report.adaptive_text import NOT_RECORDED, describe_diagnosis, format_effort
from attack_client.report.blocks import Block, Cell, Paragraph, ParagraphStyle, Table
from attack_client.report.formatting import format_run_threat
from attack_client.report.quantities import build_count, build_percent

_RUN_COLUMNS = ("model", "attack", "threat model")


def build_adaptive_attacks_section(results: ResultSet) -> Iterator[Block]:
    """Yield the tables of the `auto` attacks: their convergence, their diagnostics and their successful stages."""
    summaries = summarize_adaptive_attacks(results.attack_runs)
    fixed_eps_summaries = [summary for summary in summaries if summary.run.eps]
    min_norm_summaries = [summary for summary in summaries if not summary.run.eps]
    if fixed_eps_summaries:
        yield _build_fixed_eps_table(fixed_eps_summaries)
    if min_norm_summaries:
        yield _build_min_norm_table(min_norm_summaries)
    yield from _build_diagnosis_blocks(summaries)
    if any(summary.stages for summary in summaries):
        yield _build_stage_table(summaries)


def _format_run_columns(summary: AdaptiveAttackSummary) -> list[str]:
    """Return the cells of `_RUN_COLUMNS`: the model, the attack and the threat model."""
    run = summary.run
    attack = run.attack_label if run.is_complete else f"{run.attack_label} (unfinished)"
    return [run.model_label, attack, format_run_threat(run)]


def _build_fixed_eps_table(summaries: Sequence[AdaptiveAttackSummary]) -> Table:
    """Return the convergence table of runs with an eps: their image counts, and their late successes."""
    rows: list[list[Cell]] = []
    for summary in summaries:
        run = summary.run
        counts = [build_count(count_true(mask)) for mask in (run.attacked_mask, run.broken_mask, run.survived_mask)]
        late_values: list[Cell] = [*map(build_count, summary.late_successes)] if summary.late_successes else ["", ""]
        rows.append([*_format_run_columns(summary), format_effort(summary), *counts, *late_values])
    caption = (
        "Convergence. Half of all queries on the survivors came after the midpoint query. If images were still broken "
        "after it, more effort may lower the robust accuracy."
    )
    columns = [*_RUN_COLUMNS, "effort", "attacked", "broken", "survived", "midpoint query", "broken after it"]
    return Table(caption, columns, rows)


def _build_min_norm_table(summaries: Sequence[AdaptiveAttackSummary]) -> Table:
    """Return the convergence table of minimum-norm runs: their image counts, and their late distance reduction."""
    rows: list[list[Cell]] = []
    for summary in summaries:
        run = summary.run
        counts = [build_count(count_true(mask)) for mask in (run.attacked_mask, run.broken_mask)]
        reduction = "" if summary.late_distance_reduction is None else build_percent(summary.late_distance_reduction)
        rows.append([*_format_run_columns(summary), format_effort(summary), *counts, reduction])
    caption = (
        "Convergence of the minimum-norm runs. The late reduction is the median decrease of an image's distance "
        "during the last quarter of its queries, and 100% if it had no adversarial example before."
    )
    columns = [*_RUN_COLUMNS, "effort", "attacked", "broken", "late reduction"]
    return Table(caption, columns, rows)


def _build_diagnosis_blocks(summaries: Sequence[AdaptiveAttackSummary]) -> Iterator[Block]:
    """Yield a table of the diagnoses of each run and one of their meanings; or a note that none fired."""
    diagnoses = dict.fromkeys(count.diagnosis for summary in summaries for count in summary.diagnoses)
    if not diagnoses:
        if summaries and all(summary.effort for summary in summaries):
            yield Paragraph("No per-image diagnostic fired.", ParagraphStyle.NOTE)
        return
    rows: list[list[Cell]] = []
    for summary in summaries:
        run_columns = _format_run_columns(summary)
        for diagnosis, image_count, broken_count in summary.diagnoses:
            rows.append([*run_columns, diagnosis, build_count(image_count), build_count(broken_count)])
        if not summary.diagnoses:
            rows.append([*run_columns, "none" if summary.effort else NOT_RECORDED, "", ""])
    caption = (
        "Per-image diagnostics that fired. They steer the search and are not warnings. One image can have several."
    )
    yield Table(caption, [*_RUN_COLUMNS, "diagnostic", "images", "of which broken"], rows)
    descriptions = [[diagnosis, *describe_diagnosis(diagnosis)] for diagnosis in diagnoses]
    yield Table("What these diagnostics mean.", ["diagnostic", "meaning", "the attack's response"], descriptions)


def _build_stage_table(summaries: Sequence[AdaptiveAttackSummary]) -> Table:
    """Return a table of how many images each stage broke, and at which queries."""
    rows: list[list[Cell]] = []
    for summary in summaries:
        for stage, broken_count, median_query, max_query in summary.stages:
            values = map(build_count, (broken_count, median_query, max_query))
            rows.append([*_format_run_columns(summary), stage or "unnamed", *values])
    caption = (
        "Images by the stage that found their best adversarial example, in the order of the query that found it. "
        "A stage that found none is not listed."
    )
    return Table(caption, [*_RUN_COLUMNS, "stage", "images", "median query", "last query"], rows)

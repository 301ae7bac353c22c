"""The text that the commands print about results. No string that it returns has control characters."""

from dataclasses import replace

from attack_client.analysis.adaptive_attacks import summarize_adaptive_attacks
from attack_client.analysis.columns import group_by
from attack_client.analysis.corruption_accuracy import list_corruption_accuracies
from attack_client.analysis.diagnostics import find_diagnostics
from attack_client.analysis.ranking import compute_rankings
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults
from attack_client.analysis.threat_profile import list_threat_profiles
from attack_client.report.adaptive_text import format_adaptive_summary
from attack_client.report.blocks import Table
from attack_client.report.diagnostic_text import format_diagnostic
from attack_client.report.formatting import format_run_threat, format_run_title, replace_unprintable
from attack_client.report.ranking_table import build_ranking_table
from attack_client.report.sections.corruptions import build_corruption_table, describe_corruption_source
from attack_client.report.sections.profile import build_profile_table
from attack_client.report.summary.profile import select_main_profile
from attack_client.report.text import format_metrics, group_warnings, list_warnings


def format_run_summary(run: RunResults) -> tuple[tuple[str, str], list[tuple[str, str]]]:
    """Return the header and the rows of a two-column table of the run's metrics."""
    metrics = format_metrics(run)
    for summary in summarize_adaptive_attacks([run]):
        metrics["diagnostics"] = format_adaptive_summary(summary)
    header = replace_unprintable(format_run_title(run)), replace_unprintable(format_run_threat(run))
    return header, [(name, replace_unprintable(value)) for name, value in metrics.items()]


def list_run_notes(run: RunResults) -> list[str]:
    """Return the run's warnings, such as for a weak attack or unfinished images, as printable text."""
    return [replace_unprintable(warning) for warning in list_warnings(run)]


def format_ranking_tables(results: ResultSet) -> list[Table]:
    """Return tables of strings: the rankings by threat model, eps and image count, the corruptions, and the profiles.

    A profile is one model's results under several norms. If `select_main_profile` finds one, the rankings are omitted.
    """
    tables = []
    groups = group_by(compute_rankings(results), lambda ranking: (ranking.threat, ranking.eps, ranking.image_count))
    for rankings in [] if select_main_profile(results) else groups.values():
        tables.append(build_ranking_table(rankings, flagged_models=set(), is_detailed=False))
    profile_tables = map(build_profile_table, list_threat_profiles(results))
    return [*map(_format_table, tables), *format_corruption_tables(results), *map(_format_table, profile_tables)]


def format_corruption_tables(results: ResultSet) -> list[Table]:
    """Return a table of strings for each finished run of `corruptions`, whose caption ends with its source."""
    tables = []
    for accuracy in list_corruption_accuracies(results):
        table = build_corruption_table(accuracy)
        tables.append(replace(table, caption=f"{table.caption} {describe_corruption_source(accuracy)}"))
    return list(map(_format_table, tables))


def _format_table(table: Table) -> Table:
    """Return `table` with its caption and its cells as printable strings."""
    rows = [[replace_unprintable(text) for text in row] for row in table.format_rows()]
    return Table(replace_unprintable(table.caption), table.columns, rows)


def list_study_notes(results: ResultSet) -> list[str]:
    """Return each distinct warning of the runs once, after the names of the runs that have it."""
    return [replace_unprintable(f"{subject}: {warning}") for subject, warning in group_warnings(results.runs)]


def list_adaptive_attack_summaries(results: ResultSet) -> list[str]:
    """Return one line for each run of `auto`, `auto-score` or `auto-label`."""
    lines = []
    for summary in summarize_adaptive_attacks(results.attack_runs):
        subject = f"{format_run_title(summary.run)} ({format_run_threat(summary.run)})"
        lines.append(replace_unprintable(f"{subject}: {format_adaptive_summary(summary)}."))
    return lines


def list_diagnostic_warnings(results: ResultSet) -> list[str]:
    """Return one line for each positive test for overestimated robustness, with its evidence and its hint."""
    messages = (format_diagnostic(diagnostic, results) for diagnostic in find_diagnostics(results))
    return [
        replace_unprintable(f"{message.model_label!r}: {message.title}. {message.evidence} {message.hint}")
        for message in messages
    ]

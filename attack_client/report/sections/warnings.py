"""The robustness diagnostics of each model, and the warnings of each run."""

from collections.abc import Iterator

from attack_client.analysis.diagnostics import find_diagnostics
from attack_client.analysis.result_set import ResultSet
from attack_client.report.blocks import Block, Paragraph, ParagraphStyle
from attack_client.report.diagnostic_text import format_diagnostic
from attack_client.report.text import group_warnings


def build_warnings_section(results: ResultSet) -> Iterator[Block]:
    """Yield a paragraph for each positive diagnostic and each distinct warning, or a note that there are none.

    The note is omitted if every attack is weak.
    """
    diagnostics = find_diagnostics(results)
    for diagnostic in diagnostics:
        message = format_diagnostic(diagnostic, results)
        label = f"{message.model_label}: {message.title}."
        yield Paragraph(message.evidence, ParagraphStyle.WARNING, label, message.hint)
    warnings = list(group_warnings(results.runs))
    for subject, warning in warnings:
        yield Paragraph(warning, label=f"{subject}:")
    has_strong_attack = any(not run.weaknesses.is_weak for run in results.attack_runs)
    if has_strong_attack and not diagnostics and not warnings:
        text = "No test for overestimated robustness was positive. This does not prove that the results are tight."
        yield Paragraph(text, ParagraphStyle.NOTE)

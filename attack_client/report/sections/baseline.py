"""The release gate's decision, and the comparisons with a baseline, as summary.json records them."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath

from attack_client.analysis.columns import group_by
from attack_client.analysis.result_set import ResultSet
from attack_client.report.blocks import Block, Paragraph, ParagraphStyle, Table
from attack_client.report.comparison_text import format_comparison_context
from attack_client.report.formatting import format_points, quote_name
from attack_client.report.quantities import build_count, build_difference, build_distance, build_p_value, build_percent
from attack_client.report.ranking_table import NamedCells, build_table
from attack_client.storage.summary_file import Comparison, GateResult, Verdict, load_summary
from zoogate.formatting import format_count

_MAX_LOST_IMAGE_ROWS = 20


def load_gate_results(results: ResultSet) -> list[GateResult]:
    """Return the gate decisions stored in the summary.json of each directory. No gate is evaluated again."""
    summaries = map(load_summary, results.directories)
    return [summary.gate for summary in summaries if summary and summary.gate]


def build_gate_section(results: ResultSet) -> Iterator[Block]:
    """Yield the failures, the notes, the baseline comparisons and the lost images of each stored gate decision."""
    for gate in load_gate_results(results):
        for failure in gate.failures:
            yield Paragraph(" ".join(failure.message.split()), ParagraphStyle.WARNING)
        yield from (Paragraph(note, ParagraphStyle.NOTE) for note in gate.notes)
        for comparisons in group_comparisons(gate):
            yield build_comparison_table(gate, comparisons)
        yield from (_build_lost_image_table(comparison) for comparison in gate.comparisons if comparison.lost_images)


def build_gate_verdict(gate: GateResult) -> Paragraph:
    """Return a paragraph that says whether the gate passed, how many results regressed, and the first failure."""
    sentences = []
    if gate.baseline:
        regressed_count = sum(comparison.verdict == Verdict.REGRESSED for comparison in gate.comparisons)
        result_count = format_count(len(gate.comparisons), "result")
        sentences.append(
            f"{regressed_count:,} of {result_count} regressed from the baseline {_format_baseline_name(gate)}."
        )
    if gate.baseline and gate.max_drop:
        sentences.append(f"The tolerated drop is {format_points(gate.max_drop)}.")
    if gate.failures:
        condition, *causes = gate.failures[0].message.splitlines()
        sentences += [condition, *(cause.strip() for cause in causes[:1])]
        omitted_count = sum(failure.message.count("\n") for failure in gate.failures) - 1
        if omitted_count > 0:
            sentences.append(f"{format_count(omitted_count, 'more failure')}.")
    if gate.failures or gate.notes:
        sentences.append("See Release gate.")
    if gate.passed:
        return Paragraph(" ".join(sentences), label="The release gate passed.")
    return Paragraph(" ".join(sentences), ParagraphStyle.WARNING, "The release gate failed.")


def group_comparisons(gate: GateResult) -> list[list[Comparison]]:
    """Group the comparisons by image count. Failures come first, and then the largest drops."""
    comparisons = sorted(
        gate.comparisons, key=lambda comparison: (comparison.verdict == Verdict.PASSED, comparison.robust.difference)
    )
    return list(group_by(comparisons, lambda comparison: comparison.image_count).values())


def build_comparison_table(gate: GateResult, comparisons: Sequence[Comparison]) -> Table:
    """Return a table of `comparisons`: both robust accuracies, their paired test, and the verdict.

    `comparisons` are some of those of `gate`, at least one, and have one image count.
    """
    contexts = [format_comparison_context(comparison) for comparison in comparisons]
    has_one_context = len(set(contexts)) == 1
    rows: list[NamedCells] = []
    for comparison, context in zip(comparisons, contexts, strict=True):
        change = comparison.robust
        is_renamed = comparison.baseline_model != comparison.model
        rows.append(
            {
                "model": f"{comparison.model} (was {comparison.baseline_model})" if is_renamed else comparison.model,
                "threat model": "" if has_one_context else context,
                "baseline": build_percent(change.baseline_accuracy),
                "now": build_percent(change.accuracy),
                "difference": build_difference(change.difference, change.difference_interval),
                "p": build_p_value(change.p_value),
                "lost": build_count(change.lost_count),
                "gained": build_count(change.gained_count),
                "verdict": str(comparison.verdict),
            }
        )
    caption = f"Robust accuracy against the baseline {_format_baseline_name(gate)}"
    caption += f" ({contexts[0]})" if has_one_context else ""
    caption += f", on the same {format_count(comparisons[0].image_count, 'image')}. Differences are in points (95% CI)."
    return build_table(caption, rows)


def _build_lost_image_table(comparison: Comparison) -> Table:
    """Return a table of the first images that were robust in the baseline, and are not now."""
    images = comparison.lost_images
    rows: list[NamedCells] = [
        {
            "sample": build_count(image.sample),
            "file": image.file,
            "label": "" if image.label is None else build_count(image.label),
            "now": str(image.cause),
            "distance": "" if image.distance is None else build_distance(image.distance, comparison.threat_model.norm),
        }
        for image in images[:_MAX_LOST_IMAGE_ROWS]
    ]
    caption = (
        f"Images that were robust only in the baseline: {comparison.model} ({format_comparison_context(comparison)})."
    )
    if len(images) > len(rows):
        caption += f" The first {len(rows)} of {len(images):,}; summary.json lists all."
    return build_table(caption, rows)


def _format_baseline_name(gate: GateResult) -> str:
    """Return the quoted name of the baseline's directory, without the local path above it."""
    return quote_name(PurePath(gate.baseline or "").name)

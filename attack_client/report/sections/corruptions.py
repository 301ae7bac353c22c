"""The accuracy under common corruptions, by kind and severity, and where the corrupted images came from."""

from collections.abc import Iterator

import numpy as np

from attack_client.analysis.corruption_accuracy import CorruptionAccuracy, list_corruption_accuracies
from attack_client.analysis.result_set import ResultSet
from attack_client.data.corruptions import BENCHMARK_KINDS, GENERATED_SOURCE, MAX_SEVERITY
from attack_client.report.blocks import Block, Cell, Paragraph, ParagraphStyle, Quantity, Table
from attack_client.report.formatting import format_percent, quote_name
from attack_client.report.quantities import build_percent
from zoogate.formatting import format_count

_TEST_SET_SIZES = {"CIFAR-10-C": 10_000, "CIFAR-100-C": 10_000, "ImageNet-C": 50_000}


def build_corruptions_section(results: ResultSet) -> Iterator[Block]:
    """Yield the table and the source note of each complete run of `corruptions`."""
    for accuracy in list_corruption_accuracies(results):
        yield from build_corruption_blocks(accuracy)


def build_corruption_blocks(accuracy: CorruptionAccuracy) -> list[Block]:
    """Return the table of accuracies by kind and severity, and a note on where the corruptions came from."""
    return [build_corruption_table(accuracy), Paragraph(describe_corruption_source(accuracy), ParagraphStyle.NOTE)]


def build_corruption_table(accuracy: CorruptionAccuracy) -> Table:
    """Return a row for each kind and a column for each severity, with the means of both."""
    values = np.vstack([accuracy.accuracies, accuracy.accuracies.mean(axis=0)])
    values = np.column_stack([values, values.mean(axis=1)])
    names = [*(kind.replace("_", " ") for kind in accuracy.kinds), "mean"]
    rows: list[list[Cell]] = [
        [name, *map(build_percent, row)] for name, row in zip(names, values.tolist(), strict=True)
    ]
    columns = ["kind", *(f"severity {severity}" for severity in range(1, values.shape[1])), "mean"]
    run = accuracy.run
    subject = "Accuracy" if run.manifest.is_labelled else "Agreement with the clean prediction"
    caption = f"{subject} of {quote_name(run.model_label)} under corruptions ({run.threat.variant})"
    return Table(f"{caption}, on {format_count(run.image_count, 'image')}.", columns, rows)


def build_mean_accuracy(accuracy: CorruptionAccuracy) -> Quantity:
    """Return a table cell with the mean accuracy over all kinds and severities, and its 95% interval."""
    low, high = accuracy.mean_interval
    return Quantity(format_percent(accuracy.mean), accuracy.mean, (low, high), f"{100 * low:.1f}–{100 * high:.1f}")


def describe_corruption_source(accuracy: CorruptionAccuracy) -> str:
    """Return sentences on whether the corruptions were generated or read, and whether leaderboards are comparable."""
    if accuracy.source == GENERATED_SOURCE:
        return (
            "The corruptions were generated, so the accuracies do not compare with CIFAR-10-C or ImageNet-C "
            "leaderboards."
        )
    text = f"The corruptions were read from files in the {accuracy.source} layout."
    if tuple(accuracy.kinds) != BENCHMARK_KINDS or accuracy.accuracies.shape[1] < MAX_SEVERITY:
        return f"{text} The mean does not compare with leaderboards, which use the 15 standard kinds at 5 severities."
    image_count, test_set_size = accuracy.run.image_count, _TEST_SET_SIZES[accuracy.source]
    coverage = f", from {image_count:,} of the {test_set_size:,} images" if image_count < test_set_size else ""
    return f"{text} If they are the published files, the mean estimates a leaderboard's accuracy{coverage}."

"""The robust accuracy with a query detector, and what a success cost."""

from collections.abc import Iterator

import numpy as np

from attack_client.analysis.columns import count_true
from attack_client.analysis.detector import summarize_detector
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults
from attack_client.engine.result import StopReason
from attack_client.report.blocks import Block, Cell, Table
from attack_client.report.formatting import format_run_threat
from attack_client.report.quantities import (
    UNFINISHED,
    build_count,
    build_missing_estimate,
    build_percent,
    build_proportion,
)


def build_detector_section(results: ResultSet) -> Iterator[Block]:
    """Yield a table of the runs in which a detector rejected queries; nothing if there are none."""
    rows: list[list[Cell]] = []
    for run in results.attack_runs:
        summary = summarize_detector([run])
        if summary is None:
            continue
        counts = map(build_count, (summary.success_count, summary.stopped_count))
        medians = (summary.median_success_queries, summary.median_success_rejections)
        median_cells: list[Cell] = ["" if median is None else build_count(median) for median in medians]
        rejection_rate = build_percent(summary.rejected_query_count / summary.query_count)
        run_cells = [run.model_label, run.attack_label, format_run_threat(run)]
        rows.append([*run_cells, _build_accuracy_cell(run), *counts, rejection_rate, *median_cells])
    if rows:
        caption = (
            "Runs in which a detector rejected queries. The robust accuracy is that of the model with its detector, "
            "against one key. It is unknown if the detector stopped the attack on an image. The last two columns are "
            "medians over the broken images, and rejected queries count as queries."
        )
        columns = ["model", "attack", "threat model", "robust accuracy", "broken", "stopped", "rejected queries"]
        yield Table(caption, [*columns, "queries per success", "rejections per success"], rows)


def _build_accuracy_cell(run: RunResults) -> Cell:
    """Return a cell with the run's robust accuracy; "at most X%" if the detector stopped the attack on some images.

    It is empty for a minimum-norm run, and says "unfinished" if resuming would attack more images.
    """
    if run.eps is None:
        return build_missing_estimate()
    if run.pending_mask.any():
        return build_missing_estimate(UNFINISHED)
    if not run.rejected_mask.any():
        return build_proportion(count_true(run.survived_mask), count_true(run.evaluated_mask))
    is_evaluated = ~run.rows.stop.match_values(StopReason.IS_TARGET)
    may_be_robust = is_evaluated & (run.correct_mask | run.rejected_mask) & np.isinf(run.rows.distance)
    return build_missing_estimate(f"at most {count_true(may_be_robust) / count_true(is_evaluated):.1%}")

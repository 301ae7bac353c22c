"""The transfer matrices, and the architecture families that are inferred from them."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import compute_common_correct_mask
from attack_client.analysis.transfer import FamilyEstimate, TransferMatrix, build_transfer_matrices, estimate_families
from attack_client.report.blocks import Block, Cell, HeatMap, Paragraph, ParagraphStyle, Table
from attack_client.report.formatting import format_threat
from attack_client.report.quantities import build_percent, build_points
from zoogate.arrays import Columns
from zoogate.formatting import format_count

_TOP_K = 5
_MIN_FAMILY_MARGIN = 0.05


def build_transfer_section(results: ResultSet) -> Iterator[Block]:
    """Yield a heat map and its data for each transfer matrix, after a table of the inferred architecture families."""
    matrices = build_transfer_matrices(results.attack_runs)
    if not matrices:
        return
    yield Paragraph(
        "Each entry is the attack success rate, in percent, on the images that the victim classifies correctly. "
        "Where the surrogate is the victim, the attack is white-box. A dash marks an entry without a complete result.",
        ParagraphStyle.NOTE,
    )
    estimates = list(estimate_families(matrices, results.model_families))
    if estimates:
        yield _build_family_table(estimates, results.model_families)
    for matrix in matrices:
        run = matrix.first_run
        panels = _compute_panels(matrix, results)
        threat = format_threat(run.threat, run.eps)
        caption = f"{run.attack_label}, {threat}, on {format_count(run.image_count, 'image')}."
        yield HeatMap(caption, matrix.surrogates, matrix.victims, panels)
        rows: list[list[Cell]] = [
            [title, surrogate, *map(build_percent, surrogate_rates)]
            for title, rates in panels.items()
            for surrogate, surrogate_rates in zip(matrix.surrogates, rates, strict=True)
        ]
        columns = ["metric", "surrogate", *matrix.victims]
        yield Table(caption, columns, rows, is_figure_data=True)


def _compute_panels(matrix: TransferMatrix, results: ResultSet) -> dict[str, Columns]:
    """Return two surrogates × victims arrays by panel title: the success rates, and a second view of them.

    That is the top-5 rate of a targeted attack if available, or else the rate on the images that all models get right.
    """
    run = matrix.first_run
    panels = {"target is top-1" if run.threat.target else "success rate": matrix.compute_rates()}
    if run.threat.target and run.manifest.class_count > _TOP_K:
        top_k_rates = matrix.compute_rates(_TOP_K)
        if not np.isnan(top_k_rates).all():
            return panels | {f"target is in the top {_TOP_K}": top_k_rates}
    common_mask = compute_common_correct_mask(results.select_attacks_on_dataset(run.dataset_label))
    return panels | {"where all models are correct": matrix.compute_rates(subset_mask=common_mask)}


def _build_family_table(estimates: Sequence[FamilyEstimate], families: Mapping[str, str]) -> Table:
    """Return a table of each model's declared and inferred family. Below a margin of 5 points it is "unclear"."""
    rows: list[list[Cell]] = [
        [
            estimate.model_label,
            families.get(estimate.model_label, "none"),
            families[estimate.best_surrogate] if estimate.margin >= _MIN_FAMILY_MARGIN else "unclear",
            estimate.best_surrogate,
            build_points(estimate.margin),
        ]
        for estimate in estimates
    ]
    caption = (
        "Inferred architecture family: that of the surrogate whose success rate on the model most exceeds its mean on "
        "the other victims. The margin over the next family is in percentage points."
    )
    return Table(caption, ["model", "declared", "inferred", "best surrogate", "margin"], rows)

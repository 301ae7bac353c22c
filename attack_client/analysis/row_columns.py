"""The rows of one run as compact columns, about 100 bytes a row. Traces are not kept in memory."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf, nan
from typing import Any

import numpy as np

from attack_client.analysis.columns import CategoricalColumn
from attack_client.engine.result import INCONCLUSIVE_STOPS, Status
from attack_client.jobs.clever import MIN_FIT_P_VALUE
from attack_client.storage.rows import SampleRow
from zoogate.arrays import Bools, Columns

# Progress after this fraction of an image's queries is a sign that the attack has not converged.
LATE_QUERY_FRACTION = 0.75


@dataclass(frozen=True)
class RowColumns:
    """One element for each image. A field without a comment is the column of that name in docs/results.md."""

    completed: Bools  # The attack ended, possibly with an inconclusive result.
    has_clean_prediction: Bools
    clean_correct: Bools
    distance: Columns  # Infinite without an adversarial example.
    early_distance: Columns  # The smallest distance after LATE_QUERY_FRACTION of the image's queries.
    best_example_query: Columns  # The query that found `distance`; infinite without an adversarial example.
    lower_bound: Columns  # The CLEVER score or the certified radius; 0 without one.
    has_poor_fit: Bools  # Of CLEVER's Weibull fit.
    queries: Columns
    check_queries: Columns
    surrogate_queries: Columns
    refused_queries: Columns
    digest: Columns  # Of the clean image's pixels.
    source_index: Columns
    label: Columns  # -1 if unknown.
    clean_margin: Columns  # NaN if unknown.
    target_rank: Columns  # 0 if unknown.
    zero_gradient: Bools
    survives_rounding: Bools
    stop: CategoricalColumn[str]
    stage: CategoricalColumn[str | None]
    diagnostics: CategoricalColumn[tuple[str, ...]]


def _get_early_distance(row: SampleRow) -> float:
    """Return the best distance within the first `LATE_QUERY_FRACTION` of the row's queries; inf without an example."""
    trace_length = bisect_right(row.trace_queries, LATE_QUERY_FRACTION * row.queries)
    return row.trace_distances[trace_length - 1] if trace_length else inf


# The dtype and the getter of each field of RowColumns.
_NUMERIC_COLUMNS: dict[str, tuple[str, Callable[[SampleRow], object]]] = {
    "completed": ("?", lambda row: row.status != Status.UNFINISHED or row.stop in INCONCLUSIVE_STOPS),
    "has_clean_prediction": ("?", lambda row: row.clean_prediction is not None),
    "clean_correct": ("?", lambda row: row.clean_correct),
    "distance": ("f8", lambda row: row.distance if row.success else inf),
    "early_distance": ("f8", _get_early_distance),
    "best_example_query": ("f8", lambda row: row.trace_queries[-1] if row.success else inf),
    "lower_bound": ("f8", lambda row: row.clever or row.radius or 0),
    "has_poor_fit": ("?", lambda row: row.fit_quality is not None and row.fit_quality < MIN_FIT_P_VALUE),
    "queries": ("i8", lambda row: row.queries),
    "check_queries": ("i8", lambda row: row.check_queries),
    "surrogate_queries": ("i8", lambda row: row.surrogate_queries),
    "refused_queries": ("i4", lambda row: row.refused_queries),
    "digest": ("i8", lambda row: row.digest),
    "source_index": ("i4", lambda row: row.source_index or 0),
    "label": ("i4", lambda row: -1 if row.label is None else row.label),
    "clean_margin": ("f4", lambda row: nan if row.clean_margin is None else row.clean_margin),
    "target_rank": ("i4", lambda row: row.target_rank or 0),
    "zero_gradient": ("?", lambda row: row.zero_gradient),
    "survives_rounding": ("?", lambda row: bool(row.survives_rounding)),
}
_CATEGORICAL_COLUMNS: dict[str, Callable[[SampleRow], object]] = {
    "stop": lambda row: row.stop,
    "stage": lambda row: row.stage or None,
    "diagnostics": lambda row: tuple(row.diagnostics),
}


def build_row_columns(rows: Iterable[SampleRow], row_count: int) -> RowColumns:
    """Convert `rows`, of which there are `row_count`, to columns in one pass, holding one row at a time."""
    category_codes: dict[str, dict[object, int]] = {name: {} for name in _CATEGORICAL_COLUMNS}

    def encode_row(row: SampleRow) -> tuple[object, ...]:
        """Return the row's value for each column, with categories as integer codes.

        A new category gets the next code.
        """
        values = [get_value(row) for _, get_value in _NUMERIC_COLUMNS.values()]
        for name, get_value in _CATEGORICAL_COLUMNS.items():
            codes = category_codes[name]
            values.append(codes.setdefault(get_value(row), len(codes)))
        return tuple(values)

    dtype = [(name, column_type) for name, (column_type, _) in _NUMERIC_COLUMNS.items()]
    dtype += [(name, "i2") for name in _CATEGORICAL_COLUMNS]
    table = np.fromiter(map(encode_row, rows), dtype, row_count)
    columns: dict[str, Any] = {name: table[name] for name in _NUMERIC_COLUMNS}
    for name, codes in category_codes.items():
        columns[name] = CategoricalColumn(table[name], list(codes))
    return RowColumns(**columns)

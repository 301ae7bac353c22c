"""The audit queries: usage by key, model or time, and the detector's results."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Table, and_, func, literal_column, or_, select

from model_server.ledger.database import Connection
from model_server.ledger.event_counters import DETECTOR_KINDS, INSPECTED_KIND
from model_server.ledger.schema import HOUR, entries, tallies, totals
from model_server.ledger.store import QUERY_ENTRY_KINDS, Ledger
from model_server.timestamps import format_timestamp
from zoogate.chain import EntryKind
from zoogate.errors import InvalidInput, RateLimitError, suggest_choices

DIMENSIONS = ("key", "model", "access", "run", "sample", "day", "hour")
USAGE_COLUMNS = ("queries", "requests", "replayed", "refused", "slowed")
DETECTION_COLUMNS = ("key", "model", "queries", "alike", "first", "last", "suspect")

_TIME_BUCKETS = {"day": (24 * HOUR, "%Y-%m-%d"), "hour": (HOUR, "%Y-%m-%dT%H:00")}  # The duration and date format.
# The thresholds for a suspect key. Benign datasets contain a few near-duplicates too.
_MIN_DUPLICATE_COUNT = 3
_MIN_DUPLICATE_FRACTION = 0.01

Row = dict[str, Any]  # By column name. The columns depend on the grouping.


class TimeRange(NamedTuple):
    """An interval in microseconds since 1970. The default covers all time."""

    since: int = 0  # Inclusive.
    until: int = 2**62 // HOUR * HOUR  # Exclusive.


class _Aggregate(NamedTuple):
    """One row of a GROUP BY query."""

    kind: str
    request_count: int
    total: int  # The sum of the column `count`.
    dimension_values: Row


def aggregate_usage(ledger: Ledger, dimensions: Sequence[str], time_range: TimeRange) -> list[Row]:
    """Return a sorted row for each combination of values of `dimensions`, with those values and the USAGE_COLUMNS.

    "queries" and "requests" count what was charged, "replayed" the queries of free retries, "slowed" the rate-limited
    requests, and "refused" the other rejected requests. Raise InvalidInput for a name that is not in DIMENSIONS.
    """
    for dimension in dimensions:
        if dimension not in DIMENSIONS:
            raise InvalidInput(
                f"--by has no dimension {dimension!r}.",
                code="unknown_dimension",
                parameter="--by",
                value=dimension,
                hint=suggest_choices(dimension, DIMENSIONS),
            )
    groups: dict[tuple[Any, ...], dict[str, int]] = defaultdict(lambda: dict.fromkeys(USAGE_COLUMNS, 0))

    def get_counts(aggregate: _Aggregate, sample: int | None) -> dict[str, int]:
        """Return the mutable usage counts of the group to which `aggregate` and `sample` belong."""
        values = aggregate.dimension_values
        return groups[tuple(sample if name == "sample" else values[name] for name in dimensions)]

    with ledger.database.begin_snapshot() as connection:
        for table, table_range in _select_source_tables(dimensions, time_range):
            for aggregate in _query_aggregates(connection, table, dimensions, table_range):
                for sample, query_count in _split_by_sample(aggregate):
                    counts = get_counts(aggregate, sample)
                    if aggregate.kind == EntryKind.CHARGE:
                        counts["queries"] += query_count
                        counts["requests"] += aggregate.request_count
                    else:
                        counts["replayed"] += query_count
        for aggregate in _query_aggregates(connection, tallies, dimensions, time_range):
            if aggregate.kind not in DETECTOR_KINDS:
                column = "slowed" if aggregate.kind == RateLimitError.reason else "refused"
                get_counts(aggregate, sample=None)[column] += aggregate.total
    sorted_groups = sorted(groups, key=lambda group: [-1 if value is None else value for value in group])
    return [dict(zip(dimensions, group, strict=True)) | groups[group] for group in sorted_groups]


def summarize_detections(ledger: Ledger, time_range: TimeRange) -> list[Row]:
    """Return a row of DETECTION_COLUMNS for each key and model that the detector inspected, the suspect keys first.

    "queries" counts the inspected images, and "alike" the near-duplicates, from the minute "first" to "last". A key is
    "suspect" if those are at least 3, and at least 1% of "queries".
    """
    group_columns = tallies.c.key, tallies.c.model, tallies.c.kind
    statement = (
        select(*group_columns, func.sum(tallies.c.count), func.min(tallies.c.time), func.max(tallies.c.time))
        .where(_build_time_filter(tallies, time_range))
        .group_by(*group_columns)
    )
    rows: dict[tuple[str, str], Row] = {}
    with ledger.database.begin_snapshot() as connection:
        for key_name, model, kind, count, first_time, last_time in connection.stream_rows(statement):
            if kind not in DETECTOR_KINDS:
                continue
            empty_row = {"key": key_name, "model": model, "queries": 0, "alike": 0, "first": "", "last": ""}
            row = rows.setdefault((key_name, model), empty_row)
            if kind == INSPECTED_KIND:
                row["queries"] = int(count)
            else:
                row.update(alike=int(count), first=format_timestamp(first_time), last=format_timestamp(last_time))
    for row in rows.values():
        row["suspect"] = row["alike"] >= max(_MIN_DUPLICATE_COUNT, _MIN_DUPLICATE_FRACTION * row["queries"])
    return sorted(rows.values(), key=lambda row: (not row["suspect"], -row["alike"], row["key"], row["model"]))


def _select_source_tables(dimensions: Sequence[str], time_range: TimeRange) -> list[tuple[Table, TimeRange]]:
    """Return each table to aggregate, with its part of `time_range`.

    Full hours come from `totals`, and the rest from `entries`. Grouping by run or by sample reads only `entries`.
    """
    if "run" in dimensions or "sample" in dimensions:
        return [(entries, time_range)]
    full_hours_start = min((time_range.since + HOUR - 1) // HOUR * HOUR, time_range.until)
    full_hours_end = max(time_range.until // HOUR * HOUR, full_hours_start)
    return [
        (entries, TimeRange(time_range.since, full_hours_start)),
        (totals, TimeRange(full_hours_start, full_hours_end)),
        (entries, TimeRange(full_hours_end, time_range.until)),
    ]


def _split_by_sample(aggregate: _Aggregate) -> list[tuple[int | None, int]]:
    """Return each sample with its query count. The sample is None unless `aggregate` has sample tags."""
    queries_per_request = json.loads(aggregate.dimension_values.get("sample") or "{}")
    if not queries_per_request:
        return [(None, aggregate.total)]
    return [(int(sample), count * aggregate.request_count) for sample, count in queries_per_request.items()]


def _query_aggregates(
    connection: Connection, table: Table, dimensions: Sequence[str], time_range: TimeRange
) -> Iterator[_Aggregate]:
    """Yield the sums of `table` within `time_range`, grouped by kind and by `dimensions`.

    Of `entries`, only charges and replays count. A dimension that `table` lacks has the value "".
    """
    columns: dict[str, ColumnElement[Any]] = {}
    for dimension in dimensions:
        column_name = "samples" if dimension == "sample" else dimension
        if dimension in _TIME_BUCKETS:
            duration, _ = _TIME_BUCKETS[dimension]
            columns[dimension] = table.c.time // literal_column(str(duration), BigInteger)
        elif column_name in table.c:
            columns[dimension] = table.c[column_name]
    request_count_column = func.sum(table.c.requests) if table is totals else func.count()
    statement = (
        select(table.c.kind, request_count_column, func.sum(table.c.count), *columns.values())
        .where(_build_time_filter(table, time_range))
        .group_by(table.c.kind, *columns.values())
    )
    if table is entries:
        statement = statement.where(or_(*(table.c.kind == kind.value for kind in QUERY_ENTRY_KINDS)))
    for kind, request_count, total, *values in connection.stream_rows(statement):
        dimension_values: Row = dict.fromkeys(dimensions, "") | dict(zip(columns, values, strict=True))
        for dimension, (duration, date_format) in _TIME_BUCKETS.items():
            if dimension in dimensions:
                dimension_values[dimension] = format_timestamp(dimension_values[dimension] * duration, date_format)
        yield _Aggregate(kind, int(request_count), int(total), dimension_values)


def _build_time_filter(table: Table, time_range: TimeRange) -> ColumnElement[bool]:
    """Return the SQL condition that the column `time` of `table` is within `time_range`."""
    return and_(table.c.time >= time_range.since, table.c.time < time_range.until)

"""`audit usage --html`: a self-contained page that charts each key's queries over time."""

from collections import Counter
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from model_server.ledger.store import Ledger
from model_server.ledger.usage import Row, TimeRange, aggregate_usage
from model_server.timestamps import format_timestamp
from zoogate.cli import format_cell
from zoogate.files import write_atomically
from zoogate.formatting import format_count

_KEY_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_OTHER_KEYS_COLOR = "#999999"
_OTHER_KEYS_LABEL = "other keys"  # It cannot collide with a key's name, which has no space.
_MAX_DAYS_WITH_HOURLY_BARS = 3
_MAX_TABLE_ROWS = 5000


def write_usage_page(ledger: Ledger, time_range: TimeRange, header: Sequence[str], rows: list[Row], path: Path) -> None:
    """Write the chart for `time_range`, followed by a table of `header` and `rows`, to `path`."""
    hourly_rows = [row for row in aggregate_usage(ledger, ["hour", "key"], time_range) if row["queries"]]
    queries_by_key = Counter[str]()
    for row in hourly_rows:
        queries_by_key[row["key"]] += row["queries"]
    top_keys = [key for key, _ in queries_by_key.most_common(len(_KEY_COLORS))]
    colors = dict(zip(top_keys, _KEY_COLORS, strict=False))
    if len(queries_by_key) > len(top_keys):
        colors[_OTHER_KEYS_LABEL] = _OTHER_KEYS_COLOR
    time_unit, bars = _build_bars(hourly_rows, top_keys)

    environment = Environment(loader=PackageLoader(__name__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters.update(cell=format_cell, format_count=format_count)
    page = environment.get_template("page.html").stream(
        time_range=_describe_time_range(time_range),
        query_count=queries_by_key.total(),
        key_count=len(queries_by_key),
        time_unit=time_unit,
        bars=bars,
        max_bar_total=max((bar.total() for bar in bars.values()), default=0),
        colors=colors,
        header=header,
        rows=rows[:_MAX_TABLE_ROWS],
        omitted_row_count=max(0, len(rows) - _MAX_TABLE_ROWS),
        public_key=ledger.public_key,
    )
    with write_atomically(path) as temporary_path:
        page.dump(str(temporary_path), encoding="utf-8")


def _describe_time_range(time_range: TimeRange) -> str:
    """Return `time_range` as a phrase, such as "from 2027-01-01 00:00 UTC"."""
    unbounded = TimeRange()
    bounds = []
    if time_range.since != unbounded.since:
        bounds.append(f"from {format_timestamp(time_range.since)}")
    if time_range.until != unbounded.until:
        bounds.append(f"until {format_timestamp(time_range.until)}")
    return " ".join(bounds) or "since the ledger was created"


def _build_bars(hourly_rows: list[Row], top_keys: Collection[str]) -> tuple[str, dict[str, Counter[str]]]:
    """Return "hour" or "day", and the queries by key for each such interval, including the empty intervals.

    It is "day" if `hourly_rows`, which are sorted by hour, span at least 3 days. The keys that are not in `top_keys`
    are summed as "other keys".
    """
    if not hourly_rows:
        return "hour", {}
    first_hour = datetime.fromisoformat(hourly_rows[0]["hour"])
    duration = datetime.fromisoformat(hourly_rows[-1]["hour"]) - first_hour
    if duration.days < _MAX_DAYS_WITH_HOURLY_BARS:
        time_unit, date_format = "hour", "%Y-%m-%d %H:00"
    else:
        time_unit, date_format = "day", "%Y-%m-%d"
    hours = (first_hour + timedelta(hours=offset) for offset in range(duration // timedelta(hours=1) + 1))
    bars = {hour.strftime(date_format): Counter[str]() for hour in hours}
    for row in hourly_rows:
        label = row["key"] if row["key"] in top_keys else _OTHER_KEYS_LABEL
        bars[datetime.fromisoformat(row["hour"]).strftime(date_format)][label] += row["queries"]
    return time_unit, bars

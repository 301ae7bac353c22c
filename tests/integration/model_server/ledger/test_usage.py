"""Usage over time, compared with sums that the test computes."""

import json
from collections import Counter
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pytest

from model_server.ledger import store
from model_server.ledger.schema import HOUR
from model_server.ledger.usage import TimeRange, aggregate_usage
from model_server.ledger.verification import verify_ledger
from tests.support.gateway import run_server_command, write_charge

START_TIME = int(datetime(2030, 1, 30, tzinfo=UTC).timestamp()) * 10**6
HTML_RUN_TAG = "<img src=x onerror=alert(1)>"


class RecordedCharge(NamedTuple):
    time: int
    key_name: str
    query_count: int


@pytest.fixture
def charges(deployment, monkeypatch):
    """Sixty charges to two keys, over five days."""
    rng = np.random.default_rng(0)
    tokens = [deployment.create_key(), deployment.create_key()]
    charges = []
    for index, time in enumerate(np.sort(START_TIME + rng.integers(120 * HOUR, size=60)).tolist()):
        monkeypatch.setattr(store, "get_timestamp", lambda time=time: time)
        token = tokens[index % 2]
        query_count = int(rng.integers(1, 100))
        write_charge(deployment.ledger, token, str(index), query_count, run=HTML_RUN_TAG)
        charges.append(RecordedCharge(time, token.name, query_count))
    return charges


@pytest.mark.both_databases
def test_daily_usage_equals_the_sum_of_charges_in_any_time_range(deployment, charges):
    time_ranges = [
        TimeRange(START_TIME, START_TIME + 48 * HOUR),
        TimeRange(START_TIME + 5 * HOUR, START_TIME + 99 * HOUR),
        TimeRange(charges[7].time, charges[40].time),
        *(TimeRange(charge.time - 1, charge.time + 1) for charge in charges[:2]),
    ]
    for time_range in time_ranges:
        expected = Counter()
        for charge in charges:
            if time_range.since <= charge.time < time_range.until:
                day = datetime.fromtimestamp(charge.time // 10**6, UTC).date().isoformat()
                expected[day, charge.key_name] += charge.query_count
        rows = aggregate_usage(deployment.ledger, ["day", "key"], time_range)
        assert {(row["day"], row["key"]): row["queries"] for row in rows} == expected
    assert not verify_ledger(deployment.ledger).problems


def test_html_page_has_a_bar_per_day_and_escapes_tags(deployment, charges, tmp_path):
    page_path = tmp_path / "new_directory" / "usage.html"
    options = ["--by=run", "--since=2030-01-31", "--until=2030-02-04T01:00+01:00", f"--html={page_path}", "--json"]
    (row,) = json.loads(run_server_command(deployment, "audit", "usage", *options).stdout)
    expected_total = sum(charge.query_count for charge in charges if charge.time >= START_TIME + 24 * HOUR)
    assert row["queries"] == expected_total
    page = page_path.read_text()
    assert f"{expected_total:,} queries, to 2 keys" in page
    assert all(f'title="2030-{day}: ' in page for day in ("01-31", "02-01", "02-02", "02-03"))
    assert "<img" not in page

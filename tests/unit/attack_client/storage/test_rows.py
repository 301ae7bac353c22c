"""rows.jsonl, journal.jsonl and the Parquet file that is built from them."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from attack_client.storage.directories import RunDirectory
from attack_client.storage.journal import CompletionEntry, RequestEntry, read_journal
from attack_client.storage.jsonl import JsonLinesWriter
from attack_client.storage.parquet import write_results
from attack_client.storage.rows import read_latest_rows
from tests.support.input_errors import raises_error


@pytest.fixture
def killed_run(tmp_path):
    """A run of version 0.1.0 on five images, two of which have a row."""
    source = Path(__file__).parents[3] / "released/fixtures/runs/gradient-killed"
    return RunDirectory(shutil.copytree(source, tmp_path / "run"))


def test_last_complete_row_of_each_sample_counts(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"sample":2,"attempt":1}\n{"attempt": 1, "sample": 0}\n{"sample":2,"attempt":2}\n{"sample":1,"at')
    assert [row and row.attempt for row in read_latest_rows(path, 3)] == [1, None, 2]


def test_writer_removes_a_partial_last_line(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"sample":0}\n{"sample":1,"at')
    with closing(JsonLinesWriter(path)) as writer:
        writer.append_record({"sample": 2})
    assert path.read_text() == '{"sample":0}\n{"sample":2}\n'


@pytest.mark.parametrize("line", ["{", "[]", '{"sample":3,"attempt":1}', '{"sample":-1}', '{"sample":0,"queries":"x"}'])
def test_invalid_row_is_reported_as_corruption(tmp_path, line):
    (tmp_path / "rows.jsonl").write_text(f"{line}\n")
    with raises_error("corrupt_line"):
        list(read_latest_rows(tmp_path / "rows.jsonl", 3))


def test_journal_distinguishes_requests_from_completions(tmp_path):
    path = tmp_path / "journal.jsonl"
    path.write_text('{"attempt":1,"id":"a","model":0,"samples":{"4":2}}\n{"attempt":1,"settled":true}\n{"attempt":2}\n')
    entries = read_journal(path)
    assert [next(entries), next(entries)] == [RequestEntry(1, "a", 0, {4: 2}), CompletionEntry(1, settled=True)]
    with raises_error("corrupt_line"):
        next(entries)


def test_samples_without_a_row_are_unfinished_and_keep_their_label(killed_run):
    rows = list(killed_run.read_rows())
    assert [row.label for row in rows] == [2, 2, 0, 0, 2]
    assert sorted((row.attempt, row.status == "unfinished") for row in rows) == [(0, True)] * 3 + [(1, False)] * 2


def test_diagnostics_reach_the_parquet_file_and_are_empty_in_older_rows(killed_run):
    first_row, second_row = map(json.loads, killed_run.rows_path.read_text().splitlines())
    assert "diagnostics" not in first_row
    second_row["diagnostics"] = ["zero gradient", "stalled"]
    killed_run.rows_path.write_text(f"{json.dumps(first_row)}\n{json.dumps(second_row)}\n")
    write_results(killed_run)
    expected = [["zero gradient", "stalled"] if sample == second_row["sample"] else [] for sample in range(5)]
    assert pq.read_table(killed_run.results_path)["diagnostics"].to_pylist() == expected

"""`attack-client reconcile` against edited results, edited ledgers and exports."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import toys
from tests.support.client_commands import run_client, run_client_without_report


@pytest.fixture
def run_square(write_toy_data, tmp_path):
    """A function that attacks three images on a deployment, and returns the output directory."""

    def run_square(deployment, key):
        options = ["--model=linear", "--eps=0.01", "--queries=150", "--batch=4", f"--out={tmp_path}/out"]
        data = write_toy_data(toys.make_images(3))
        run_client_without_report(deployment, "run", "square", *options, f"--data={data}", key=key)
        return tmp_path / "out"

    return run_square


def get_mismatch(deployment, *arguments, key=""):
    error = run_client(deployment, "reconcile", *arguments, key=key, expected_status=1).error
    assert error.code == "ledger_mismatch"
    return str(error)


def write_export(deployment, key, path):
    path.write_text(deployment.run_server_cli("audit", "export", key.name, in_process=True).stdout)
    return path


def test_false_count_on_either_side_is_detected(isolated_server, run_square):
    key = isolated_server.start().create_key()
    directory = run_square(isolated_server, key)

    results_path = directory / "results.parquet"
    original_results, table = results_path.read_bytes(), pq.read_table(results_path)
    pq.write_table(table.set_column(table.column_names.index("queries"), "queries", pa.array([1, 1, 1])), results_path)
    assert "results.parquet does not show" in get_mismatch(isolated_server, directory, key=key)
    results_path.write_bytes(original_results)

    rows_path = directory / "rows.jsonl"
    original_rows = rows_path.read_text()
    rows_path.write_text(original_rows.replace('"check_queries":', '"check_queries":1', 1))
    assert re.search(r"sample \d: queries is \d+ in the run", get_mismatch(isolated_server, directory, key=key))
    rows_path.write_text(original_rows)
    run_client(isolated_server, "reconcile", directory, key=key)

    tag = json.loads((directory / "run.json").read_text())["tag"]
    with isolated_server.connect(key) as gateway:
        gateway.model("linear").tagged(tag).labels(toys.make_images(2))
    assert "not in the run's journal" in get_mismatch(isolated_server, directory, key=key)

    isolated_server.execute_sql("DELETE FROM entries WHERE sequence = 5")
    assert "entry 5 was deleted" in get_mismatch(isolated_server, directory, key=key)


def test_reachable_server_does_not_replace_an_export_that_lacks_the_run(shared_server, run_square, tmp_path):
    key = shared_server.create_key()
    outdated_export = write_export(shared_server, key, tmp_path / "outdated.jsonl")
    unrelated_export = write_export(shared_server, shared_server.create_key(), tmp_path / "unrelated.jsonl")
    directory = run_square(shared_server, key)
    assert "older than the run" in get_mismatch(shared_server, directory, f"--export={outdated_export}", key=key)
    arguments = ["reconcile", directory, f"--export={unrelated_export}"]
    error = run_client(shared_server, *arguments, key=key, expected_status=2).error
    assert (error.code, error.value) == ("ledger_source_missing", key.name)


def test_run_of_a_revoked_key_is_reconciled_from_an_export(shared_server, isolated_server, run_square, tmp_path):
    key = shared_server.create_key()
    directory = run_square(shared_server, key)
    shared_server.run_server_cli("keys", "revoke", key.name, in_process=True)
    assert "--export" in run_client(shared_server, "reconcile", directory, key=key, expected_status=2).error.hint

    export = write_export(shared_server, key, tmp_path / "export.jsonl")
    content = export.read_text()
    run_client(shared_server, "reconcile", directory, f"--export={export}")
    export.write_text(re.sub(r'"count": ?([1-9])', r'"count": 1\1', content, count=1))
    assert "was edited" in get_mismatch(shared_server, directory, f"--export={export}")
    export.write_text("\n".join(content.splitlines()[:-1]))
    result = run_client(shared_server, "reconcile", directory, f"--export={export}", expected_status=1)
    assert "(1 found)" in result.stderr
    assert re.search("charged by the ledger +not known", result.stdout)
    result = isolated_server.run_server_cli(
        "audit", "verify", "--receipts", directory, expected_status=1, in_process=True
    )
    assert "another gateway" in result.stderr

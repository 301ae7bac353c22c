"""`model-server keys` and `audit` on a SQLite ledger."""

from contextlib import closing

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from model_server.ledger.verification import verify_ledger
from tests.support.deployment import Deployment
from tests.support.gateway import run_server_command, write_charge
from zoogate.chain import Entry


@pytest.fixture
def deployment(tmp_path):
    """A ledger with the key "alice", which has spent 50 of 100 queries in five requests."""
    with closing(Deployment(tmp_path)) as deployment:
        token = run_server_command(deployment, "keys", "create", "alice", "--budget=100", "--rate=1e9").stdout.strip()
        for index in range(5):
            write_charge(deployment.ledger, token, f"request-{index}", 10, run="run", samples='{"0":4,"7":6}')
        yield deployment


def test_key_list_shows_top_ups_and_revocations(deployment):
    run_server_command(deployment, "keys", "top-up", "alice", 20)
    run_server_command(deployment, "keys", "revoke", "alice")
    _, row = run_server_command(deployment, "keys", "list").stdout.splitlines()
    assert row.split() == ["alice", "label", "*", "120", "50", "70", "revoked", "1e+09/s", "-", "-", "-"]
    assert run_server_command(deployment, "keys", "top-up", "alice", 1, expected_status=2).error.code == "key_revoked"


def test_each_model_pattern_that_matches_nothing_gets_a_note(isolated_server):
    stderr = run_server_command(isolated_server, "keys", "create", "k", "--budget=1", "--models=lin*,linaer").stderr
    assert stderr.splitlines()[1:] == ["note: --models 'linaer' matches no model yet. Did you mean 'linear'?"]


def test_invalid_arguments_are_rejected_with_their_codes(deployment):
    expected_codes = {
        "keys create alice --budget=1": "key_exists",
        "keys create ../bob --budget=1": "invalid_name",
        "keys create bob --budget=-1": "budget_out_of_range",
        "keys create bob --budget=1 --models=a,,b": "invalid_model_pattern",
        "keys create bob --budget=1 --expires=2001-01-01": "expiry_in_past",
        "keys top-up alice 0": "budget_out_of_range",
        "keys revoke alicia": "key_not_found",
        "audit usage --by=week": "unknown_dimension",
        "audit usage --since=1d --until=2d": "empty_time_range",
        "audit usage --json --csv": "conflicting_options",
        "audit usage --html=usage.txt": "invalid_file_extension",
    }
    for command, expected_code in expected_codes.items():
        assert run_server_command(deployment, *command.split(), expected_status=2).error.code == expected_code


def test_usage_by_sample_splits_each_request_between_its_samples(deployment):
    csv_text = run_server_command(deployment, "audit", "usage", "--by=run,sample", "--csv").stdout
    assert csv_text == "run,sample,queries,requests,replayed,refused,slowed\nrun,0,20,5,0,0,0\nrun,7,30,5,0,0,0\n"


def test_verify_fails_on_a_value_of_the_wrong_type(deployment):
    deployment.execute_sql("UPDATE keys SET access = 'everything'")
    error = run_server_command(deployment, "audit", "verify", expected_status=1).error
    assert (error.code, error.value) == ("verification_failed", ["entry_edited"])


def test_verify_fails_without_a_ledger(deployment, tmp_path):
    result = run_server_command(deployment, "audit", "verify", "--home", tmp_path / "mistyped", expected_status=2)
    assert result.error.code == "ledger_not_found"


def test_missing_secret_is_not_replaced_by_a_new_one(deployment):
    deployment.home.secret_file.unlink()
    assert run_server_command(deployment, "audit", "verify", expected_status=2).error.code == "secret_missing"
    assert not deployment.home.secret_file.exists()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(Entry._fields), st.integers(1, 6), st.text(max_size=3) | st.integers(-9, -1) | st.binary())
def test_change_to_any_column_of_an_entry_is_detected(deployment, column, sequence, new_value):
    ((row_id, old_value),) = deployment.execute_sql(f"SELECT rowid, {column} FROM entries WHERE sequence = ?", sequence)
    deployment.execute_sql(f"UPDATE entries SET {column} = ? WHERE rowid = ?", new_value, row_id)
    is_changed = deployment.execute_sql(f"SELECT {column} FROM entries WHERE rowid = ?", row_id) != [(old_value,)]
    problems = verify_ledger(deployment.ledger).problems
    deployment.execute_sql(f"UPDATE entries SET {column} = ? WHERE rowid = ?", old_value, row_id)
    assert bool(problems) == is_changed

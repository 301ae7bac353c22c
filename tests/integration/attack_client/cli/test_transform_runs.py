"""`spatial` and `corruptions` against a real server, with a key that sees only labels."""

import json

import pytest

from tests.support import toys
from tests.support.client_commands import run_client, run_client_without_report
from tests.support.deployment import read_results


@pytest.mark.parametrize("attack", [["spatial", "--eps=2", "--set=shift=0"], ["corruptions", "--eps=2"]], ids=str)
def test_a_run_that_exhausts_its_budget_resumes_to_the_same_results(shared_server, write_toy_data, tmp_path, attack):
    key = shared_server.create_key(budget=110, access="label")
    arguments = ["run", *attack, "--model=linear", f"--data={write_toy_data(toys.make_images(8))}"]
    resumed, uninterrupted = tmp_path / "resumed", tmp_path / "uninterrupted"
    run_client_without_report(shared_server, *arguments, f"--out={resumed}", key=key, expected_status=3)
    summary = json.loads((resumed / "summary.json").read_text())
    assert (summary["complete"], summary["corruptions"]) == (False, [])

    shared_server.run_server_cli("keys", "top-up", key.name, 10**4, in_process=True)
    stdout = run_client(shared_server, *arguments, f"--out={resumed}", key=key).stdout
    assert ("mean corruption accuracy" in stdout) == (attack[0] == "corruptions")
    run_client(shared_server, "reconcile", resumed, key=key)
    run_client_without_report(shared_server, *arguments, f"--out={uninterrupted}", key=shared_server.create_key())
    actual, expected = (
        [(row["status"], row["queries"], row["transform"], row["corruption_errors"]) for row in read_results(path)]
        for path in (resumed, uninterrupted)
    )
    assert actual == expected

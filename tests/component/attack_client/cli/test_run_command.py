"""`attack-client run`, `check` and `report` on a Python function, which needs no server."""

import json
import re
from unittest.mock import patch

import numpy as np
import pytest

from attack_client.attacks.effort import BLACK_BOX_QUERIES, Effort
from tests.support import toys
from tests.support.commands import run_command
from tests.support.deployment import read_results
from tests.support.stored_runs import set_attack_revision

ENDPOINT = "--endpoint=python:tests.support.toys?size=8&classes=4"


@pytest.fixture
def run_client(write_toy_data, tmp_path):
    """Runs a subcommand on three images, without drawing the report."""
    data = write_toy_data(toys.make_images(3))

    def run_client(*arguments, out="out", expected_status=0):
        options = [ENDPOINT, "--model=compute_logits", f"--data={data}", f"--out={tmp_path / out}"]
        with patch("attack_client.report.page.write_report"):
            return run_command("attack-client", *arguments, *options, expected_status=expected_status)

    return run_client


def test_summary_of_one_image_has_singular_nouns_and_a_decimal_epsilon(run_client):
    result = run_client("run", "square", "--limit=1", "--eps=0.3", "--queries=1")
    output = result.stdout + result.stderr
    assert "1/1 image," in output
    assert "≤ 0.3," in output
    assert not re.search(r"(?<![\d,.])1 (images|queries|examples)|/255", output)


@pytest.mark.parametrize(("effort", "expected_queries"), [("quick", 1000), ("THOROUGH", 20_000)])
def test_effort_option_sets_the_attack_setting(run_client, tmp_path, effort, expected_queries):
    run_client("run", "auto-score", f"--effort={effort}", "--eps=0.3", "--limit=1")
    identity = json.loads((tmp_path / "out/run.json").read_text())["identity"]
    assert (identity["settings"], identity["queries"]) == ({"effort": effort.lower()}, expected_queries)


@pytest.mark.parametrize(("effort", "expected_status"), [("quick", 1), ("thorough", 0)])
def test_fail_under_rejects_quick_effort_and_accepts_thorough(run_client, monkeypatch, effort, expected_status):
    monkeypatch.setitem(BLACK_BOX_QUERIES, Effort(effort), 60)
    arguments = ["run", "auto-score", f"--effort={effort}", "--eps=0.0001", "--limit=1", "--fail-under=100%"]
    result = run_client(*arguments, expected_status=expected_status)
    assert ("effort=quick" in result.stderr) == (effort == "quick")
    run_client(*arguments, "--allow-weak-attack")


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("run square --effort=quick", "option_not_applicable"),
        ("run square --fail-under=50%", "eps_required"),
        ("run square --defense=jpeg", "option_requires_local"),
        ("check examples.npy --target=random", "random_target_not_reproducible"),
        ("clever --norm=l3", "unknown_norm"),
    ],
)
def test_invalid_option_is_rejected_before_the_output_directory_exists(run_client, tmp_path, arguments, code):
    assert run_client(*arguments.split(), expected_status=2).error.code == code
    assert not (tmp_path / "out").exists()


def test_run_of_an_older_revision_is_reported_separately_and_takes_no_new_rows(run_client, tmp_path, monkeypatch):
    arguments = ["run", "boundary", "--queries=5"]
    set_attack_revision(monkeypatch, 1)
    run_client(*arguments, "--limit=2", out="old")
    stored_rows = (tmp_path / "old/rows.jsonl").read_bytes()
    set_attack_revision(monkeypatch, 2)
    assert run_client(*arguments, out="old", expected_status=2).error.code == "attack_revision_mismatch"
    assert (tmp_path / "old/rows.jsonl").read_bytes() == stored_rows
    run_client(*arguments, out="new")
    run_command("attack-client", "report", tmp_path / "old", tmp_path / "new")
    page = (tmp_path / "old/report.html").read_text()
    assert "boundary revision=1" in page
    assert "boundary revision=2" in page


def test_check_confirms_exactly_the_examples_of_a_run(run_client, tmp_path):
    run_client("run", "square", "--eps=0.3", "--queries=50")
    examples = np.load(tmp_path / "out/examples.npy")
    assert [row["success"] for row in read_results(tmp_path / "out")] == [True] * 3
    examples[1] = toys.make_images(3)[read_results(tmp_path / "out")[1]["source_index"]]
    np.save(tmp_path / "external.npy", examples)
    run_client("check", tmp_path / "external.npy", "--eps=0.3", out="checked")
    rows = read_results(tmp_path / "checked")
    assert [(row["attack"], row["success"]) for row in rows] == [
        ("external (checked)", value) for value in (True, False, True)
    ]

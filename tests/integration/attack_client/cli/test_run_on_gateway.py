"""`attack-client run` against a real server, with the client in the test's process."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import toys
from tests.support.client_commands import run_client, run_client_without_report
from tests.support.deployment import read_results
from tests.support.stored_runs import read_outcomes

SQUARE = ["square", "--model=linear", "--eps=0.01", "--queries=60", "--batch=4"]


@pytest.mark.parametrize(
    ("attack", "budget"),
    [
        pytest.param(SQUARE, 400, id="black-box"),
        pytest.param(["pgd", "--model=linear", "--eps=0.01"], 120, id="gradient"),
        pytest.param(["bim", "--model=linear", "--surrogate=saturated", "--eps=0.01"], 120, id="transfer"),
    ],
)
def test_spent_budget_exits_with_status_3_and_a_top_up_completes_the_run(
    shared_server, write_toy_data, tmp_path, attack, budget
):
    key = shared_server.create_key(budget=budget)
    arguments = ["run", *attack, f"--data={write_toy_data(toys.make_images(20))}"]
    resumed, uninterrupted = tmp_path / "resumed", tmp_path / "uninterrupted"
    error = run_client(shared_server, *arguments, f"--out={resumed}", key=key, expected_status=3).error
    assert (error.code, error.value) == ("budget_spent", key.name)
    statuses = [row["status"] for row in read_results(resumed)]
    assert 3 < statuses.count("broken") + statuses.count("survived") == 20 - statuses.count("unfinished") < 20
    assert "unfinished" in (resumed / "report.html").read_text()
    run_client(shared_server, "reconcile", resumed, key=key)

    shared_server.run_server_cli("keys", "top-up", key.name, 10**6, in_process=True)
    run_client_without_report(shared_server, *arguments, f"--out={resumed}", key=key)
    run_client(shared_server, "reconcile", resumed, key=key)
    run_client_without_report(shared_server, *arguments, f"--out={uninterrupted}", key=shared_server.create_key())
    assert read_outcomes(resumed) == read_outcomes(uninterrupted)


def test_larger_limit_pays_only_for_the_new_images(shared_server, write_toy_data, tmp_path):
    key, output_directory = shared_server.create_key(), tmp_path / "out"
    arguments = ["run", *SQUARE, f"--data={write_toy_data(toys.make_images(4))}", f"--out={output_directory}"]
    run_client_without_report(shared_server, *arguments, "--limit=2", key=key)
    first_outcomes = read_outcomes(output_directory)
    run_client_without_report(shared_server, *arguments, key=key)
    assert read_outcomes(output_directory)[:2] == first_outcomes
    query_count = sum(row["queries"] + row["check_queries"] for row in read_results(output_directory))
    assert query_count == shared_server.get_spent_queries(key)
    assert "already has 4 images" in run_client_without_report(shared_server, *arguments, "--limit=1", key=key).stderr


def test_run_resumed_with_another_key_says_why_the_ledger_was_not_compared(shared_server, write_toy_data, tmp_path):
    first_key = shared_server.create_key()
    arguments = ["run", *SQUARE, f"--data={write_toy_data(toys.make_images(2))}", f"--out={tmp_path}/out"]
    run_client_without_report(shared_server, *arguments, "--limit=1", key=first_key)
    stdout = run_client_without_report(shared_server, *arguments, key=shared_server.create_key()).stdout
    assert f"not compared (the queries were charged to the key {first_key.name!r}" in stdout


@pytest.mark.parametrize(
    ("options", "expected_note"),
    [
        ("nes --model=linear --queries=90", "queries=90 (default 20,000)"),
        ("square --model=noisy --queries=5", "stochastic"),
        ("pgd --model=rounding", "Every gradient was zero"),
    ],
)
def test_weak_evidence_of_robustness_comes_with_a_note(shared_server, write_toy_data, tmp_path, options, expected_note):
    common_options = [f"--data={write_toy_data(toys.make_images(3))}", f"--out={tmp_path}/out", "--eps=0.002"]
    result = run_client(shared_server, "run", *options.split(), *common_options, key=shared_server.create_key())
    assert expected_note in result.stderr
    assert expected_note in (tmp_path / "out/report.html").read_text()


def test_report_is_self_contained_and_escapes_names(shared_server, tmp_path):
    markup = "<img src=x onerror=alert(1)>"
    (tmp_path / "names.txt").write_text("\n".join(f"{markup}{index}" for index in range(4)))
    shared_server.add_model("named", toys.build_linear_model(), class_names=tmp_path / "names.txt")
    (tmp_path / "images").mkdir()
    pixels = np.uint8(toys.make_images(1)[0].transpose(1, 2, 0) * 255)
    Image.fromarray(pixels).save(tmp_path / f"images/{markup}.png")
    for attack in ("rays", "boundary"):
        options = ["--model=named", f"--data={tmp_path}/images", f"--out={tmp_path / attack}", "--queries=100"]
        run_client_without_report(shared_server, "run", attack, *options, key=shared_server.create_key())
    report_path = run_client(shared_server, "report", tmp_path / "rays", tmp_path / "boundary").stdout.strip()
    page = Path(report_path).read_text()
    assert markup not in page
    assert "clean prediction is used" in page
    assert page.count("Every charge is explained") == 2
    assert page.count('<img src="data:') == page.count("<img") == 2 + 2 * 3  # Two charts by ε, and two examples.


@pytest.fixture
def get_run_error(shared_server, write_toy_data, tmp_path):
    """A function that returns the error of an invalid run with scores access, after checking that it spent nothing."""

    def get_run_error(options):
        key, (attack, *other_options) = shared_server.create_key(access="scores"), options.split()
        common_options = ["--model=linear", f"--data={write_toy_data(toys.make_images(2))}", f"--out={tmp_path}/out"]
        result = run_client(shared_server, "run", attack, *common_options, *other_options, key=key, expected_status=2)
        assert shared_server.get_spent_queries(key) == 0
        return result.error

    return get_run_error


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ("sqare", "Did you mean 'square'"),
        ("square --set aera=1", "Did you mean 'area'"),
        ("square --model liner", "Did you mean 'linear'"),
        ("square --target 4", "from 0 to 3"),
        ("square --target file", "`target` column"),
        ("pgd", "Use one of auto-score, square"),
    ],
)
def test_error_names_a_valid_alternative(get_run_error, options, expected_text):
    assert expected_text in str(get_run_error(options))


@pytest.mark.parametrize(
    ("options", "code", "parameter"),
    [
        ("pgd", "insufficient_access", "--model"),
        ("guided --surrogate two-classes", "insufficient_access", "--surrogate"),
        ("guided --surrogate linear", "surrogate_is_victim", "--surrogate"),
    ],
)
def test_unusable_model_is_reported_with_its_option(get_run_error, options, code, parameter):
    error = get_run_error(options)
    assert (error.code, error.parameter) == (code, parameter)


def test_accuracy_counts_correct_images_and_notes_chance_level(shared_server, write_toy_data):
    images, key = toys.make_images(12), shared_server.create_key(budget=23)
    labels = toys.compute_logits(images).argmin(axis=1)
    labels[0] = toys.compute_logits(images)[0].argmax()
    arguments = ["accuracy", "--model=linear", f"--data={write_toy_data(images, labels)}"]
    result = run_client(shared_server, *arguments, key=key)
    assert "(1 of 12)" in result.stdout
    assert "no better than chance" in result.stderr
    assert "On adversarial examples" in result.stderr
    assert run_client(shared_server, *arguments, key=key, expected_status=3).error.code == "budget_spent"
    assert shared_server.get_spent_queries(key) == 12

"""Complete runs on models that no gateway serves."""

import pytest

from attack_client import AccessDenied, run_attack, wrap
from tests.support import toys
from tests.support.commands import run_command
from tests.support.deployment import read_results

IMAGES = toys.make_images(5)
MODULE_SOURCE = "from tests.support import toys\n\ndef predict(images):\n    return toys.compute_logits(images)\n"


def count_queries(rows):
    return sum(row["queries"] + row["check_queries"] for row in rows)


def test_a_function_gives_the_results_of_a_gateway_and_its_queries_are_counted(shared_server, write_toy_data, tmp_path):
    batch_sizes = []

    def predict(images):
        batch_sizes.append(len(images))
        return toys.compute_logits(images)

    options = {"model": "linear", "data": write_toy_data(IMAGES), "queries": 150}
    with wrap(predict, size=8) as function_gateway, shared_server.connect() as gateway:
        function_gateway.model("linear")
        batch_sizes.clear()  # The probes are not counted.
        actual = run_attack(function_gateway, "rays", out=tmp_path / "function", **options)
        expected = run_attack(gateway, "rays", out=tmp_path / "gateway", **options)
        with pytest.raises(AccessDenied):
            run_attack(function_gateway, "pgd", out=tmp_path / "pgd", **options)
    assert [row["distance"] for row in actual] == pytest.approx([row["distance"] for row in expected])
    assert sum(batch_sizes) == count_queries(actual)


def test_the_command_and_the_report_say_that_no_ledger_confirms_the_counts(
    isolated_server, write_toy_data, tmp_path, request
):
    (tmp_path / "my_model.py").write_text(MODULE_SOURCE)
    isolated_server.endpoint = "python:my_model?size=8"
    isolated_server.environment = {"PYTHONPATH": str(request.config.rootpath)}
    run_client = isolated_server.run_client_cli
    arguments = ["run", "square", "--model=predict", f"--data={write_toy_data(IMAGES)}", "--eps=0.1", "--out=out"]
    assert "which the client alone counted" in run_client(*arguments).stdout
    assert all(row["success"] for row in read_results(tmp_path / "out"))
    assert "No ledger confirms" in (tmp_path / "out/report.html").read_text()
    assert run_client("reconcile", "out", expected_status=1).error.code == "queries_unaudited"
    (tmp_path / "my_model.py").write_text(MODULE_SOURCE.replace("return ", "return 2 * "))
    error = run_client(*arguments, expected_status=2).error
    assert error.code == "run_settings_mismatch"
    assert "fingerprint" in error.message


def test_a_suite_attacks_an_inference_server_with_the_token_that_it_names(
    shared_server, write_suite, tmp_path, monkeypatch
):
    key = shared_server.create_key(access="scores")
    monkeypatch.setenv("ZOOGATE_KEY_B", key)
    endpoint = f"oip://{shared_server.endpoint}"
    model = f'{{name = "linear", endpoint = "{endpoint}", key = "ZOOGATE_KEY_B"}}'
    suite = f'models = [{model}]\nattacks = "auto-score"\nthreats = [{{norm = "linf", eps = 0.1}}]'
    shared_server.run_client_cli(*write_suite(suite), in_process=True)
    probe_queries = 2 * 16 + 10 + 16
    assert shared_server.get_spent_queries(key) == probe_queries + count_queries(read_results(tmp_path / "out"))
    result = run_command("attack-client", *write_suite(suite.replace(endpoint, "python:os")), expected_status=2)
    assert result.error.code == "python_endpoint_not_allowed"

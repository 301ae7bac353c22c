"""The commands of a gateway's operator and auditor."""

import csv
import subprocess
import sys

import pytest

from model_server.ledger.usage import TimeRange, aggregate_usage
from tests.support import toys
from tests.support.deployment import build_query

SPREADSHEET_FORMULA = '=HYPERLINK("x"),1'


@pytest.mark.both_databases
def test_usage_is_grouped_by_the_requested_dimensions(isolated_server):
    key, images = isolated_server.create_key(), toys.make_images(3)
    client = isolated_server.start().create_raw_client(key)
    for _ in range(2):
        client.call_rpc("Labels", build_query("linear", images, run=SPREADSHEET_FORMULA, samples=[4, 4, 9]))
    for _ in range(2):
        client.call_rpc("Scores", build_query("linear", images[:2], request_id="retried"))
    for model in ("linear", "unknown", "also-unknown"):
        client.get_rejection("Scores", build_query(model, images + 2))
    isolated_server.stop()

    def get_usage(*dimensions):
        return [tuple(row.values())[:-1] for row in aggregate_usage(isolated_server.ledger, dimensions, TimeRange())]

    def read_output_lines(*arguments):
        return isolated_server.run_server_cli(*arguments, in_process=True).stdout.splitlines()

    assert [tuple(row.values()) for row in isolated_server.run_audit("usage")] == [
        (key.name, "", 0, 0, 0, 2, 0),
        (key.name, "linear", 8, 3, 2, 1, 0),
    ]
    assert get_usage("access") == [("label", 6, 2, 0, 0), ("scores", 2, 1, 2, 3)]
    assert get_usage("run", "sample") == [
        ("", None, 2, 1, 2, 3),
        (SPREADSHEET_FORMULA, 4, 4, 2, 0, 0),
        (SPREADSHEET_FORMULA, 9, 2, 2, 0, 0),
    ]
    csv_rows = csv.DictReader(read_output_lines("audit", "usage", "--by=run", "--csv"))
    assert [(row["run"], row["queries"]) for row in csv_rows] == [("", "2"), (f"'{SPREADSHEET_FORMULA}", "6")]
    assert read_output_lines("keys", "list")[1].split()[3:5] == ["1,000,000,000", "8"]


@pytest.mark.parametrize(
    ("arguments", "expected_code", "expected_text"),
    [
        ("add linear linear.onnx", "model_exists", "'linear'"),
        ("add ../up linear.onnx", "invalid_name", "../up"),
        ("add other absent.onnx", "model_file_not_found", "absent.onnx"),
        ("add other zoo:liner", "model_not_found", "Did you mean 'linear'"),
        ("remove liner", "model_not_found", "Did you mean 'linear'"),
        ("keys create k --budget -1", "budget_out_of_range", "-1"),
        ("keys top-up nobody 5", "key_not_found", "'nobody'"),
        ("audit usage --by modle", "unknown_dimension", "Did you mean 'model'"),
        ("audit usage --since yesterday", "invalid_timestamp", "yesterday"),
        ("keys create k --budget 1 --expires 2020-01-01", "expiry_in_past", "--expires"),
        ("keys list --home new --ledger mysql://host/x", "invalid_ledger_url", "PostgreSQL"),
        ("serve --listen 50051", "invalid_address", "HOST:PORT"),
        ("serve --memory-limit lots", "invalid_size", "500MB"),
    ],
)
def test_invalid_command_names_the_cause_and_changes_nothing(isolated_server, arguments, expected_code, expected_text):
    in_process = not arguments.startswith("serve")  # `serve` configures the process's logging and signals.
    error = isolated_server.run_server_cli(*arguments.split(), expected_status=2, in_process=in_process).error
    assert error.code == expected_code
    assert expected_text in str(error)
    assert isolated_server.zoo.list_names() == ["linear"]


def test_address_in_use_is_rejected(shared_server):
    result = shared_server.run_server_cli("serve", "--listen", shared_server.endpoint, expected_status=2)
    assert result.error.code == "address_unavailable"


@pytest.mark.new_interpreter
def test_cuda_without_a_gpu_is_an_error_and_auto_reports_the_cpu(isolated_server):
    isolated_server.environment["CUDA_VISIBLE_DEVICES"] = ""
    result = isolated_server.run_server_cli("serve", "--device=cuda", expected_status=2)
    assert "--device cuda cannot be used" in result.stderr
    assert "ONNX Runtime on cpu. Gradients: torch on cpu" in isolated_server.start().server.stdout.readline()


def test_unix_socket_is_served_and_a_second_server_cannot_bind_it(isolated_server, tmp_path_factory):
    isolated_server.endpoint = f"unix:{tmp_path_factory.mktemp('s')}/socket"
    key = isolated_server.start().create_key()
    assert "linear" in isolated_server.run_client_cli("models", key=key, in_process=True).stdout
    result = isolated_server.run_server_cli("serve", "--listen", isolated_server.endpoint, expected_status=2)
    assert result.error.code == "address_unavailable"


@pytest.mark.parametrize("package", ["model_server", "attack_client"])
def test_help_imports_no_heavy_library(package):
    process = subprocess.run([sys.executable, "-Ximporttime", "-m", package, "--help"], capture_output=True, text=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & {"torch", "numpy", "grpc", "onnxruntime", "pydantic"}

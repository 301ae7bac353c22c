"""The run and study directories that commit eaab81f wrote, as baselines and in summary.json."""

import json
from pathlib import Path
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest

from tests.released import inputs
from tests.support.commands import run_command


def run_without_report(*arguments, expected_status=0):
    with patch("attack_client.report.page.write_report"):
        return run_command("attack-client", *arguments, expected_status=expected_status)


def read_summary(directory):
    return json.loads(Path(directory, "summary.json").read_text())


@pytest.mark.parametrize("access", inputs.RUNS)
def test_released_run_is_a_baseline(server_environment, access):
    options = inputs.RUNS[access] | {"data": "data.npz", "limit": inputs.FINISHED_IMAGE_COUNT, "out": "out"}
    arguments = ["run", options.pop("attack"), *(f"--{name}={value}" for name, value in options.items())]
    # The attacks' random draws may have changed, and one image is a third of these runs.
    run_without_report(*arguments, f"--baseline=runs/{access}-finished", "--max-drop=34%")
    (comparison,) = read_summary("out")["gate"]["comparisons"]
    assert (comparison["image_count"], comparison["access"]) == (inputs.FINISHED_IMAGE_COUNT, access)
    assert comparison["clean"]["difference"] == 0


def test_released_study_is_a_baseline(server_environment):
    run_without_report("bench", "suite.toml", "--out=out", "--baseline=runs/study-finished")
    comparisons = read_summary("out")["gate"]["comparisons"]
    assert [(item["model"], item["robust"]["difference"]) for item in comparisons] == [("linear", 0), ("quantized", 0)]


@pytest.mark.parametrize("name", ["gradient-killed", "label-budget-spent", "study-killed"])
def test_unfinished_released_directory_is_no_baseline(released_files, name):
    result = run_without_report("compare", "runs/gradient-finished", f"--baseline=runs/{name}", expected_status=2)
    assert result.error.code == "baseline_unfinished"


def test_report_adds_a_summary_to_a_released_run(released_files):
    statuses = pq.read_table("runs/gradient-finished/results.parquet")["status"].to_pylist()
    run_without_report("report", "runs/gradient-finished")
    (result,) = read_summary("runs/gradient-finished")["results"]
    assert result["robust_accuracy"] == statuses.count("survived") / len(statuses)

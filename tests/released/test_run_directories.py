"""The run and study directories that commit eaab81f wrote: reported, reconciled, verified and resumed."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from attack_client import connect, run_attack
from tests.released import inputs
from tests.support.commands import run_command

RUN_NAMES = [f"{access}-{state}" for access in inputs.RUNS for state in ("finished", "killed")]
STUDY_NAMES = ["study-finished", "study-killed"]
STUDY_CELLS = {
    "39bf468a4bb068e8": ("clean", "linear"),
    "6e258639ac4e9b8f": ("clean", "quantized"),
    "c733ff5598398e61": ("clever", "linear"),
    "2bfd36f1733188f5": ("certify", "smoothed"),
    "c2f95f26f8dc92e0": ("mim", "linear"),
    "098e404ed05610c4": ("mim", "quantized"),
}


def parse_lines(content):
    return [json.loads(line) for line in content.splitlines()]


def read_table(path):
    return pq.read_table(path).to_pylist()


class RunSnapshot:
    """The append-only files of a run directory, before it is resumed."""

    def __init__(self, directory):
        self.directory = directory
        self.contents = {name: (directory / name).read_bytes() for name in ("rows.jsonl", "journal.jsonl")}
        rows = parse_lines(self.contents["rows.jsonl"])
        self.finished_samples = sorted(row["sample"] for row in rows if row["status"] != "unfinished")

    def read_appended_lines(self, name):
        content = (self.directory / name).read_bytes()
        assert content.startswith(self.contents[name])
        return parse_lines(content.removeprefix(self.contents[name]))

    def assert_only_missing_samples_ran(self, image_count):
        missing_samples = sorted(set(range(image_count)) - set(self.finished_samples))
        assert sorted(row["sample"] for row in self.read_appended_lines("rows.jsonl")) == missing_samples
        requests = self.read_appended_lines("journal.jsonl")
        queried_samples = {int(sample) for request in requests for sample in request.get("samples", ())}
        assert sorted(queried_samples) == missing_samples


def assert_audit_passes(directory, *verify_options):
    assert "Every charge is explained." in run_command("attack-client", "reconcile", directory).stdout
    run_command("model-server", "audit", "verify", f"--receipts={directory}", *verify_options)


@pytest.mark.parametrize("name", [*RUN_NAMES, *STUDY_NAMES])
def test_directory_reconciles_against_the_export(released_files, name):
    directory = Path("runs", name)
    run_command("attack-client", "reconcile", directory, "--export=export.jsonl")
    run_command("model-server", "audit", "verify", f"--receipts={directory}", "--export=export.jsonl")
    tags = {json.loads(path.read_text())["tag"] for path in directory.rglob("run.json")}
    entries = parse_lines(Path("export.jsonl").read_text())[1:]
    charged_count = sum(entry["count"] for entry in entries if entry["run"] in tags and entry["kind"] == "charge")
    account = json.loads((directory / "account.json").read_text())["account"]
    assert account["server"] == account["client"] + account["interrupted"] == charged_count > 0
    assert (account["interrupted"] > 0) == name.endswith("killed")


def test_report_reads_every_directory_and_rebuilds_the_same_tables(released_files):
    tables = {path: pq.read_table(path) for path in Path("runs").glob("*-finished/*.parquet")}
    for path in tables:
        path.unlink()
    run_command("attack-client", "report", *sorted(Path("runs").iterdir()), "--out=report.html")
    words = set(re.findall(r"\w+", Path("report.html").read_text()))
    assert {"pgd", "square", "hopskipjump", "mim", "CLEVER", "smoothed", "quantized"} <= words
    assert len(tables) == 6
    for path, expected in tables.items():
        assert pq.read_table(path, columns=expected.column_names).equals(expected), path
    assert sum(row["status"] != "unfinished" for row in read_table("runs/gradient-killed/results.parquet")) == 2


@pytest.mark.parametrize("name", [*RUN_NAMES, "label-budget-spent"])
def test_run_resumes_with_only_the_missing_samples(server_environment, tokens, monkeypatch, name):
    """A finished run has three of the five images, so it resumes under a larger limit."""
    directory = Path("runs", name)
    if name == "label-budget-spent":
        run_command("model-server", "keys", "top-up", inputs.SMALL_BUDGET_KEY, 1000)
        monkeypatch.setenv("ZOOGATE_KEY", tokens[inputs.SMALL_BUDGET_KEY])
    snapshot, examples = RunSnapshot(directory), np.load(directory / "examples.npy")
    finished = snapshot.finished_samples
    assert 0 < len(finished) < inputs.IMAGE_COUNT
    with connect() as gateway:
        rows = run_attack(gateway, **inputs.RUNS[name.partition("-")[0]], data="data.npz", out=directory)
    snapshot.assert_only_missing_samples_ran(inputs.IMAGE_COUNT)
    assert [row["attempt"] for row in rows] == [1 if index in finished else 2 for index in range(inputs.IMAGE_COUNT)]
    assert {row["status"] for row in rows} <= {"broken", "survived"}
    assert np.load(directory / "examples.npy")[finished].tobytes() == examples[finished].tobytes()
    assert_audit_passes(directory)


@pytest.mark.new_interpreter
def test_local_run_resumes_on_its_private_ledger(released_files):
    directory = Path("runs/local")
    snapshot = RunSnapshot(directory)
    run_command("attack-client", *inputs.LOCAL_RUN, "--limit=3", f"--out={directory}")
    snapshot.assert_only_missing_samples_ran(3)
    assert {row["cell"] for row in read_table(directory / "results.parquet")} == {"e95bc2726b2bffda"}
    assert_audit_passes(directory, f"--home={directory}/gateway")


@pytest.mark.parametrize(("name", "image_count"), [("study-finished", 4), ("study-killed", 3)])
def test_study_resumes_with_only_the_missing_samples(server_environment, name, image_count):
    directory = Path("runs", name)
    snapshots = [RunSnapshot(directory / "cells" / cell) for cell in STUDY_CELLS]
    run_command("attack-client", "bench", "suite.toml", f"--limit={image_count}", f"--out={directory}")
    cells = json.loads((directory / "study.json").read_text())["cells"]
    assert {cell["cell"]: (cell["attack"], cell["model"]) for cell in cells} == STUDY_CELLS
    for snapshot in snapshots:
        snapshot.assert_only_missing_samples_ran(image_count)
    rows = read_table(directory / "results.parquet")
    assert Counter(row["model"] for row in rows) == {"linear": image_count, "quantized": image_count}
    # The second victim's examples come from the stored transfer cache.
    assert {row["surrogate_queries"] for row in rows if row["model"] == "quantized"} == {0}
    assert [len(read_table(directory / f"{kind}.parquet")) for kind in ("clever", "certify")] == [image_count] * 2
    assert_audit_passes(directory)

"""`attack-client export` of runs and studies on a gateway, and on a local server."""

import csv
import json

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.support import toys
from tests.support.client_commands import run_client, run_client_without_report
from tests.support.deployment import read_results

SUITE = """models = [{name = "queries", served_as = "linear"}, "rounding"]
threats = [{norm = "linf", eps = "8/255"}, {norm = "l2", eps = 0.3, pixels = "uint8"}]
attacks = [
    {name = "pgd", models = "queries"},
    {name = "square", queries = 60, models = "rounding", threats = "linf"},
]"""
IMAGES = toys.make_images(8)


def read_exported_images(directory):
    """Return the records of labels.csv, and their images as Pillow decodes them."""
    with (directory / "labels.csv").open(newline="") as file:
        records = list(csv.DictReader(file))
    pixels = [np.asarray(Image.open(directory / record["file"])) for record in records]
    return records, np.transpose(pixels, (0, 3, 1, 2)) / 255


def assert_are_adversarial(directory, expected_count):
    records, images = read_exported_images(directory)
    clean_images = IMAGES[[int(record["source_index"]) for record in records]]
    labels = [int(record["label"]) for record in records]
    assert len(records) == expected_count > 0
    assert toys.compute_logits(clean_images).argmax(axis=1).tolist() == labels
    assert (toys.compute_logits(images).argmax(axis=1) != labels).all()


@pytest.fixture
def bench_arguments(write_toy_data, tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE)
    return ["bench", tmp_path / "suite.toml", f"--data={write_toy_data(IMAGES)}", f"--out={tmp_path / 'study'}"]


def test_study_exports_exact_arrays_and_verified_images(shared_server, bench_arguments, tmp_path):
    key = shared_server.create_key()
    run_client_without_report(shared_server, *bench_arguments, "--limit=4", key=key)
    run_client_without_report(shared_server, *bench_arguments, key=key)
    (tmp_path / "data.npz").unlink()
    broken_rows = [row for row in read_results(tmp_path / "study") if row["status"] == "broken"]
    study_queries = shared_server.get_spent_queries(key)

    run_client(shared_server, "export", tmp_path / "study", "--format=npz", f"--out={tmp_path / 'arrays'}")
    for row in broken_rows:
        (path,) = tmp_path.glob(f"arrays/*/*-{row['cell'][:8]}/examples.npz")
        with np.load(path) as arrays:
            (example,) = arrays["images"][arrays["source_index"] == row["source_index"]]
        difference = (example.astype(float) - IMAGES[row["source_index"]]).ravel()
        distance = np.linalg.norm(difference, {"linf": np.inf, "l2": 2}[row["norm"]])
        assert distance == pytest.approx(row["distance"], rel=1e-6 if row["pixels"] == "uint8" else 1e-12)

    result = run_client(shared_server, "export", tmp_path / "study", f"--out={tmp_path / 'images'}", key=key)
    assert_are_adversarial(tmp_path / "images", len(broken_rows))
    assert_are_adversarial(tmp_path / "images/rounding", sum(row["model"] == "rounding" for row in broken_rows))
    export_queries = shared_server.get_spent_queries(key) - study_queries
    assert export_queries == sum(row["pixels"] == "float" for row in broken_rows)
    assert f"{export_queries} queries" in result.stdout
    for directory in (tmp_path / "study", *tmp_path.glob("images/queries/*")):
        run_client(shared_server, "reconcile", directory, key=key)


def test_study_without_examples_says_so(shared_server, bench_arguments, tmp_path):
    key = shared_server.create_key()
    export_arguments = ["export", tmp_path / "study", f"--out={tmp_path / 'out'}", "--attack=pgd"]
    run_client_without_report(shared_server, *bench_arguments, "--no-examples", "--limit=4", "--attack=pgd", key=key)
    assert not list(tmp_path.glob("study/**/*.sqlite"))
    assert run_client(shared_server, *export_arguments, expected_status=2).error.code == "examples_not_kept"

    run_client_without_report(shared_server, *bench_arguments, "--attack=pgd", key=key)
    run_client(shared_server, *export_arguments, key=key)
    samples = [row["sample"] for row in read_results(tmp_path / "study") if row["status"] == "broken"]
    assert_are_adversarial(tmp_path / "out", sum(sample >= 4 for sample in samples))
    assert (tmp_path / "out/skipped.csv").read_text().count("not kept") == sum(sample < 4 for sample in samples)


def test_export_resumes_after_its_budget_ran_out(shared_server, write_toy_data, tmp_path):
    arguments = [
        "run",
        "fmn",
        "--model=linear",
        "--norm=l2",
        f"--data={write_toy_data(IMAGES)}",
        f"--out={tmp_path / 'run'}",
    ]
    run_client_without_report(shared_server, *arguments, key=shared_server.create_key())
    key = shared_server.create_key(budget=20, access="label")
    export_arguments = ["export", tmp_path / "run", f"--out={tmp_path / 'out'}"]
    result = run_client(shared_server, *export_arguments, key=key, expected_status=3)
    assert result.error.code == "budget_spent"
    assert shared_server.get_spent_queries(key) > 0
    assert [path.name for path in tmp_path.glob("out/[!.]*")] == ["queries"]

    shared_server.run_server_cli("keys", "top-up", key.name, 1000, in_process=True)
    run_client(shared_server, *export_arguments, key=key)
    assert_are_adversarial(tmp_path / "out", len(IMAGES))
    account = json.loads((tmp_path / "out/queries/account.json").read_text())["account"]
    assert account["client"] == account["server"] == shared_server.get_spent_queries(key)
    run_client(shared_server, "report", tmp_path / "out/queries")


def test_local_run_is_served_again_from_its_recorded_source(shared_server, write_toy_data, tmp_path):

    onnx.save(toys.build_linear_model(), tmp_path / "toy.onnx")
    model_arguments = ["--local", f"--model={tmp_path / 'toy.onnx'}", "--crop-fraction=0.5"]
    run_arguments = ["run", "square", "--eps=16/255", "--queries=50", f"--data={write_toy_data(IMAGES)}"]
    run_client_without_report(shared_server, *run_arguments, *model_arguments, f"--out={tmp_path / 'run'}")
    export_arguments = ["export", tmp_path / "run", f"--out={tmp_path / 'out'}"]

    sources_path = tmp_path / "run/gateway/sources.jsonl"
    recorded_sources = sources_path.read_text()
    sources_path.write_text(json.dumps({"name": "toy", "source": "python:os:getcwd", "options": []}))
    assert run_client(shared_server, *export_arguments, expected_status=2).error.code == "model_required"
    assert not (tmp_path / "out").exists()

    sources_path.write_text(recorded_sources)
    shared_server.run_client_cli(*export_arguments)
    assert_are_adversarial(tmp_path / "out", sum(row["status"] == "broken" for row in read_results(tmp_path / "run")))

"""`--baseline`, `compare`, a suite's `fail_under` and summary.json, through the commands and real servers."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from scipy import stats

from attack_client import compare_results
from attack_client.data.dataset import SampleOrder
from tests.support import toys
from tests.support.commands import run_command
from tests.support.deployment import read_results

IMAGES = toys.make_images(15)
LABELS = toys.compute_logits(IMAGES, classes=2).argmax(axis=1)
# Each image's signed L∞ distance from the boundary of the two-class linear model, in logits and in pixels.
_WEIGHT_DIFFERENCE = np.subtract(*toys.make_weights(2).T)
_LOGIT_GAPS = np.subtract(*toys.compute_logits(IMAGES, classes=2).T)
_DUAL_NORM = np.abs(_WEIGHT_DIFFERENCE).sum()


def find_robust_samples(eps, bias):
    """Return the exactly robust samples of the two-class linear model with `bias` added to class 0."""
    margins = np.where(LABELS == 0, 1, -1) * (_LOGIT_GAPS + bias)
    return set(np.flatnonzero(margins > eps * _DUAL_NORM).tolist())


def read_summary(directory):
    def reject_constant(name):
        raise AssertionError(f"{name} is not JSON")

    return json.loads(Path(directory, "summary.json").read_text(), parse_constant=reject_constant)


@pytest.fixture
def run_client(shared_server, monkeypatch, tmp_path, skip_report):
    """Return a function that runs `attack-client` in `tmp_path` with one key, which is its attribute `key`."""
    monkeypatch.chdir(tmp_path)

    def run_client(*arguments, expected_status=0):
        return run_command("attack-client", *arguments, expected_status=expected_status)

    run_client.key = shared_server.create_key()
    monkeypatch.setenv("ZOOGATE_ENDPOINT", shared_server.endpoint)
    monkeypatch.setenv("ZOOGATE_KEY", run_client.key)
    return run_client


def test_drop_from_73_to_47_percent_fails_and_an_unchanged_model_passes(shared_server, run_client, tmp_path):
    eps = float(np.sort(np.abs(_LOGIT_GAPS))[3:5].mean() / _DUAL_NORM)
    baseline_samples = find_robust_samples(eps, 0)
    biases = [bias for bias in np.arange(-5, 5, 0.01) if len(find_robust_samples(eps, bias)) == 7]
    bias = biases[len(biases) // 4]
    lost_samples = baseline_samples - find_robust_samples(eps, bias)
    np.savez("data.npz", images=IMAGES, labels=LABELS)
    for name, value in {"last-week": 0, "today": bias}.items():
        onnx.save(toys.build_model("SCORE(x) y = Add(z, bias)", classes=2, bias=[value, 0]), f"{name}.onnx")
        shared_server.run_server_cli("add", name, tmp_path / f"{name}.onnx", "--expose=gradient", in_process=True)
    attack = ["run", "pgd", "--data=data.npz", f"--eps={eps}", "--allow-chance"]

    run_client(*attack, "--model=last-week", "--out=baseline")
    gated_attack = [*attack, "--baseline=baseline"]
    unchanged = run_client(*gated_attack, "--model=last-week", "--out=unchanged", "--max-drop=0")
    assert "Release gate: passed." in unchanged.stdout
    regressed = run_client(*gated_attack, "--model=today", "--out=regressed", expected_status=1)
    assert regressed.error.code == "robust_accuracy_regressed"
    assert "dropped from 73.3% to 46.7%" in regressed.stderr
    assert all(f"lost sample {sample} " in regressed.stdout for sample in lost_samples)

    baseline_summary = read_summary("baseline")
    (result,) = baseline_summary["results"]
    assert (baseline_summary["format"], baseline_summary["complete"], baseline_summary["gate"]) == (1, True, None)
    assert (result["image_count"], result["clean_accuracy"], result["robust_accuracy"]) == (15, 1, 11 / 15)
    assert result["robust_accuracy_interval"] == pytest.approx(stats.binomtest(11, 15).proportion_ci())
    assert result["threat_model"]["eps"] == eps
    gate = read_summary("regressed")["gate"]
    assert {image["sample"] for image in gate["comparisons"][0]["lost_images"]} == lost_samples

    compare = ["compare", "regressed", "--baseline=baseline"]
    assert json.loads(run_client(*compare, "--json", expected_status=1).stdout) == gate
    run_client(*compare, "--max-drop=27%")
    assert not compare_results("regressed", "baseline").passed
    assert compare_results("unchanged", "baseline").passed


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ("pgd --eps=0.02", "baseline_threat_model_missing"),
        ("pgd --eps=0.01 --data=other.npz", "baseline_images_differ"),
        ("pgd --eps=0.01 --limit=2", "baseline_images_differ"),
        ("pgd --eps=0.01 --steps=2", "attack_weaker_than_baseline"),
        ("auto-score --eps=0.01", "attack_weaker_than_baseline"),
        ("pgd --eps=0.01 --out=baseline", "baseline_is_output"),
    ],
)
def test_incomparable_run_is_refused_before_any_query(shared_server, run_client, write_toy_data, options, code):
    common_options = ["--model=linear", f"--data={write_toy_data(toys.make_images(3))}"]
    other_images = toys.make_images(3, seed=5)
    np.savez("other.npz", images=other_images, labels=toys.compute_logits(other_images).argmax(axis=1))
    run_client("run", "pgd", "--eps=0.01", *common_options, "--out=baseline")
    query_count = shared_server.get_spent_queries(run_client.key)
    arguments = ["run", *common_options, "--out=out", "--baseline=baseline"]
    assert run_client(*arguments, *options.split(), expected_status=2).error.code == code
    assert shared_server.get_spent_queries(run_client.key) == query_count
    run_client(*arguments, "pgd", "--eps=0.01")


def test_study_is_compared_for_each_model_and_eps(shared_server, run_client, write_toy_data):
    suite = f"""data = '{write_toy_data(toys.make_images(4))}'
        threats = [{{ norm = "linf", eps = [0.001, 0.002] }}]
        attacks = "pgd"
        """
    Path("old.toml").write_text(suite + 'models = ["linear", { name = "second", served_as = "linear" }]')
    # Every gradient of `rounding` is zero, so PGD is inconclusive on it.
    Path("new.toml").write_text(suite + 'models = ["linear", { name = "second", served_as = "rounding" }]')
    run_client("bench", "old.toml", "--out=baseline")
    query_count = shared_server.get_spent_queries(run_client.key)
    arguments = ["bench", "new.toml", "--out=out", "--baseline=baseline"]
    for option, code in [("--model=linear", "baseline_model_missing"), ("--limit=1", "baseline_images_differ")]:
        assert run_client(*arguments, "--plan", option, expected_status=2).error.code == code
    assert run_client(*arguments, "--plan", "--out=baseline", expected_status=2).error.code == "baseline_is_output"
    assert "No queries were sent" in run_client(*arguments, "--plan").stdout
    assert not Path("out").exists()
    assert run_client(*arguments, "--model=linear", expected_status=2).error.code == "baseline_model_missing"
    assert shared_server.get_spent_queries(run_client.key) == query_count

    run_client(*arguments, expected_status=1)
    comparisons = read_summary("out")["gate"]["comparisons"]
    assert {(item["model"], item["threat_model"]["eps"]): item["verdict"] for item in comparisons} == {
        ("linear", 0.001): "passed",
        ("linear", 0.002): "passed",
        ("second", 0.001): "regressed",
        ("second", 0.002): "regressed",
    }
    stored_files = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    run_client(*arguments, "--plan", "--model=linear", "--limit=1")  # The stored cells have the other model and images.
    assert {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()} == stored_files


def test_suite_sets_a_minimum_accuracy_for_each_threat_model(run_client, write_toy_data):
    images = toys.make_images(4)
    distances = np.sort(toys.compute_min_distances(images, "linf"))
    data_path = write_toy_data(images)

    def run_suite(thresholds, *options, expected_status=0):
        Path("suite.toml").write_text(f"""data = '{data_path}'
            models = "linear"
            threats = [
                {{ norm = "linf", eps = [{distances[0] / 2}, 0.3], fail_under = {thresholds} }},
                {{ norm = "l2", eps = 5 }},
            ]
            attacks = [{{ name = "pgd", threats = "linf" }}, {{ name = "bim", threats = "l2" }}]""")
        return run_client("bench", "suite.toml", "--out=out", *options, expected_status=expected_status)

    assert run_suite("0.5", "--attack=bim", "--plan", expected_status=2).error.code == "fail_under_without_attack"
    assert run_suite("0.5", "--attack=bim", expected_status=2).error.code == "fail_under_without_attack"
    run_suite('["100%", 0]')
    assert read_summary("out")["gate"]["passed"]
    message = run_suite('"100%"', expected_status=1).error.message
    assert "L∞ ≤ 0.3, untargeted: robust accuracy is 0.0%" in message
    assert message.count("robust accuracy is") == 1
    assert "L2 ≤ 5" in run_suite('["100%", 0]', "--fail-under=10%", expected_status=1).error.message


@pytest.mark.parametrize("command", ["run pgd --model=linear --eps=0.01", "bench suite.toml"])
def test_new_directory_uses_the_sample_order_of_the_baseline(run_client, monkeypatch, command):
    images = toys.make_images(40)
    labels = toys.compute_logits(images).argmax(axis=1)
    np.savez("grouped.npz", images=images[labels.argsort()], labels=np.sort(labels))
    Path("suite.toml").write_text('models = "linear"\nthreats = { norm = "linf", eps = 0.01 }\nattacks = "pgd"')
    arguments = [*command.split(), "--data=grouped.npz", "--limit=4"]
    with monkeypatch.context() as patch:
        patch.setattr("attack_client.report.release_gate.DEFAULT_SAMPLE_ORDER", SampleOrder.STORED)
        run_client(*arguments, "--out=baseline")
    run_client(*arguments, "--out=out", "--baseline=baseline", "--max-drop=0")
    assert [row["source_index"] for row in read_results(Path("out"))] == [0, 1, 2, 3]


def test_spent_budget_gives_an_incomplete_summary_and_a_failed_gate(
    shared_server, run_client, write_toy_data, monkeypatch
):
    arguments = ["run", "pgd", "--model=linear", "--eps=0.001", f"--data={write_toy_data(toys.make_images(6))}"]
    run_client(*arguments, "--out=baseline")
    monkeypatch.setenv("ZOOGATE_KEY", shared_server.create_key(budget=60))
    run_client(*arguments, "--out=out", "--baseline=baseline", expected_status=3)
    summary = read_summary("out")
    assert (summary["complete"], summary["results"][0]["robust_accuracy"]) == (False, None)
    assert summary["gate"]["comparisons"][0]["verdict"] == "unfinished"


def test_accuracy_of_a_local_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(toys.build_linear_model(classes=2), "model.onnx")
    np.savez("data.npz", images=IMAGES[:4], labels=LABELS[:4] ^ [1, 0, 0, 0])
    arguments = ["accuracy", "--model=model.onnx", "--data=data.npz", "--json"]
    assert run_command("attack-client", *arguments, "--bgr", expected_status=2).error.code == "option_requires_local"
    assert json.loads(run_command("attack-client", *arguments, "--local").stdout)["accuracy"] == 0.75

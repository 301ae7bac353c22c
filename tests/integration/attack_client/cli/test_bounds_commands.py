"""`attack-client clever` and `certify` through a gateway, on a linear model whose distances are known exactly."""

import numpy as np
import pytest

from tests.support import toys
from tests.support.client_commands import run_client, run_client_without_report
from tests.support.deployment import read_results


def test_clever_equals_the_minimum_distance_and_counts_every_query(shared_server, write_toy_data, tmp_path):
    images, key = toys.make_images(5), shared_server.create_key()
    options = ["--model=linear", f"--data={write_toy_data(images)}", f"--out={tmp_path}/out"]
    run_client(shared_server, "clever", *options, "--set=batches=5", "--set=samples=4", key=key)
    rows = read_results(tmp_path / "out")
    assert [row["clever"] for row in rows] == pytest.approx(toys.compute_min_distances(images, "l2"), rel=1e-3)
    assert sum(row["queries"] + row["check_queries"] for row in rows) == shared_server.get_spent_queries(key) == 5 * 61


def test_certified_radius_is_just_below_the_true_distance_and_the_attack(shared_server, write_toy_data, tmp_path):
    """Smoothing leaves a two-class linear model unchanged. Each tolerance is over four standard deviations."""
    shared_server.add_model("smoothed", "zoo:two-classes", "smooth:sigma=0.25,passes=700")
    candidates, key = toys.make_images(200), shared_server.create_key(budget=40)
    images = candidates[abs(toys.compute_min_distances(candidates, "l2", classes=2) - 0.28) < 0.1][:4]
    options = ["--model=smoothed", f"--data={write_toy_data(images, classes=2)}"]
    certify = ["certify", *options, "--set=alpha=1e-9", f"--out={tmp_path}/lower"]
    assert run_client_without_report(shared_server, *certify, key=key, expected_status=3).error.code == "budget_spent"
    shared_server.run_server_cli("keys", "top-up", key.name, 10**6, in_process=True)
    assert "all explained" in run_client_without_report(shared_server, *certify, key=key).stdout
    rows = read_results(tmp_path / "lower")
    radii = np.array([row["radius"] for row in rows])
    distances = toys.compute_min_distances(images, "l2", classes=2)[[row["source_index"] for row in rows]]
    assert ((radii < distances) & (radii > 0.9 * distances - 0.025)).all()

    attack = ["run", "fmn", *options, "--norm=l2", "--steps=15", "--draws=1", f"--out={tmp_path}/upper"]
    run_client_without_report(shared_server, *attack, key=key)
    run_client(shared_server, "report", tmp_path / "lower", tmp_path / "upper")
    figures = "".join(path.read_text() for path in tmp_path.glob("lower/report_files/*.svg"))
    assert "lower bound" in figures
    assert "upper bound" in figures
    assert "within the certified radius" not in (tmp_path / "lower/report.html").read_text()


def test_model_without_a_bound_is_rejected_before_any_query(shared_server, write_toy_data, tmp_path):
    shared_server.add_model("smooth-member", "zoo:linear", "smooth")
    shared_server.add_model("half-smooth", "zoo:smooth-member,linear")
    shared_server.add_model("smooth-inside", "zoo:smooth-member", "bit-depth")
    options = [f"--data={write_toy_data(toys.make_images(2))}", f"--out={tmp_path}/out"]
    for command, model, access, expected_code in (
        ("certify", "half-smooth", "gradient", "model_not_smoothed"),
        ("certify", "smooth-inside", "gradient", "model_not_smoothed"),
        ("certify", "smooth-member", "scores", "insufficient_access"),
        ("clever", "noisy", "gradient", "model_is_stochastic"),
    ):
        key = shared_server.create_key(access=access)
        result = run_client(shared_server, command, f"--model={model}", *options, key=key, expected_status=2)
        assert result.error.code == expected_code
        assert shared_server.get_spent_queries(key) == 0

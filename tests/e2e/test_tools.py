"""Other libraries attack an endpoint, `check` verifies their examples, and Ray runs a suite."""

import os
import secrets
import socket
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch

from attack_client import BudgetSpent
from tests.support import toys
from tests.support.deployment import BIN, read_results, wait_until

ROOT = Path(__file__).parents[2]
IMAGES = toys.make_images(3)
CASES = [
    *(("foolbox", access) for access in ("gradient", "label")),
    *(("art", access) for access in ("gradient", "scores", "label")),
    *((tool, access) for tool in ("torchattacks", "autoattack") for access in ("gradient", "scores")),
]
QUERY_BUDGET = 2500
# All cases share one process, because each library takes seconds to import.
RUN_CASES_SCRIPT = """
import os, sys, numpy, torch
from examples.tools.__main__ import main
for line in sys.stdin:
    numpy.random.seed(0)
    torch.manual_seed(0)
    os.environ["ZOOGATE_KEY"], *arguments = line.split()
    main(*arguments)
"""


def compute_attack_directions(images):
    """Return the two-class model's labels, and for each image the sign vector that increases its loss fastest."""
    labels = toys.compute_logits(images, classes=2).argmax(axis=1)
    class_weights = toys.make_weights(classes=2).T
    return labels, np.sign(class_weights[1 - labels] - class_weights[labels]).reshape(images.shape)


def test_unmodified_tools_find_examples_within_the_budget(shared_server, write_toy_data, tmp_path):
    data = write_toy_data(IMAGES)
    keys = {(tool, access): shared_server.create_key(QUERY_BUDGET, access) for tool, access in CASES}
    lines = [f"{key} {tool} linear {data} 0.1 {tmp_path}/{tool}-{access}.npy" for (tool, access), key in keys.items()]
    environment = os.environ | {"ZOOGATE_ENDPOINT": shared_server.endpoint, "HOME": str(tmp_path)}
    command = [ROOT / ".peers/bin/python", "-c", RUN_CASES_SCRIPT]
    result = subprocess.run(command, input="\n".join(lines), text=True, cwd=ROOT, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert "The budget is spent" in result.stdout
    for (tool, access), key in keys.items():
        examples = np.load(tmp_path / f"{tool}-{access}.npy")
        is_misclassified = toys.compute_logits(examples).argmax(axis=1) != toys.compute_logits(IMAGES).argmax(axis=1)
        is_within_eps = abs(examples - IMAGES).max(axis=(1, 2, 3)) <= 0.1 + 1e-6
        min_success_count = 1 if access == "label" else len(IMAGES)
        assert (is_misclassified & is_within_eps).sum() >= min_success_count, (tool, access)
        assert 0 < shared_server.get_spent_queries(key) <= QUERY_BUDGET


def test_torch_adapter_accepts_float64_and_keeps_the_best_examples_when_the_budget_is_spent(shared_server):
    labels, directions = compute_attack_directions(IMAGES)
    min_distances = toys.compute_min_distances(IMAGES, "linf", classes=2)
    min_perturbations = directions * min_distances[:, None, None, None]
    with shared_server.connect(shared_server.create_key(budget=10, access="label")) as gateway:
        module = gateway.model("two-classes").as_torch(IMAGES, labels)
        for scale in (2, 1.1, 0.9):
            assert module(torch.tensor(IMAGES + scale * min_perturbations).flip(0)).dtype == torch.float64
        with pytest.raises(BudgetSpent):
            module(torch.tensor(IMAGES + 1.01 * min_perturbations).flip(0))
    np.testing.assert_allclose(module.best.distances, 1.1 * min_distances, rtol=1e-3)
    np.testing.assert_allclose(module.best.examples, IMAGES + 1.1 * min_perturbations, atol=1e-6)


def test_check_counts_only_verified_examples_and_the_report_includes_them(shared_server, write_toy_data, tmp_path):
    candidates = toys.make_images(200)
    images = candidates[toys.compute_min_distances(candidates, "linf", classes=2) < 0.02][:5]
    labels, directions = compute_attack_directions(images)
    # Inside the ball, on its surface, outside it, in the wrong direction, and unperturbed.
    step_sizes = np.array([0.025, 0.03 * (1 + 1e-5), 0.04, -0.02, 0])
    np.save(tmp_path / "external.npy", images + step_sizes[:, None, None, None] * directions)
    key = shared_server.create_key(access="scores")
    run_client = partial(shared_server.run_client_cli, key=key, in_process=True)
    options = ["--model=two-classes", f"--data={write_toy_data(images, labels)}", "--eps=0.03"]

    result = run_client("check", tmp_path / "external.npy", *options, f"--out={tmp_path}/checked")
    rows = read_results(tmp_path / "checked")
    assert [row["distance"] or 0 for row in rows] == pytest.approx([0.025, 0.03, 0, 0, 0], rel=1e-4)
    assert rows[1]["distance"] <= 0.03
    assert rows[2]["stop"] == "example outside the ball"
    assert shared_server.get_spent_queries(key) == 9
    assert "1 image. The adversarial example violates the threat model" in result.stderr

    run_client("run", "auto-score", *options, f"--out={tmp_path}/attacked")
    run_client("report", tmp_path / "checked", tmp_path / "attacked")
    assert "external (checked), auto-score" in (tmp_path / "checked/report.html").read_text()


@contextmanager
def run_ray_cluster(port, directory, log_path):
    options = "--head --block --num-cpus=2 --num-gpus=0 --include-dashboard=false --disable-usage-stats"
    options += f" --node-ip-address=127.0.0.1 --port={port} --object-store-memory={10**8}"
    command = [BIN / "ray", "start", *options.split(), f"--temp-dir={directory}"]
    with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            wait_until(lambda: "Ray runtime started" in log_path.read_text() or process.poll())
            yield
        finally:
            process.terminate()


@pytest.mark.usefixtures("skip_report")
def test_suite_on_a_ray_cluster_gives_the_same_results(shared_server, write_suite, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as unused_socket:
        port = unused_socket.getsockname()[1]
    key = shared_server.create_key()
    suite = 'models = ["linear", "rounding"]\nthreats = "linf"\nattacks = [{name = "rays", queries = 60}]'
    run_bench = partial(shared_server.run_client_cli, *write_suite(suite), key=key)
    assert "Ray cluster" in str(run_bench(f"--ray=127.0.0.1:{port}", expected_status=1).error)

    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On any system, this restricts Ray to loopback.
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with TemporaryDirectory() as ray_directory:  # `tmp_path` is too long for the paths of Ray's sockets.
        with run_ray_cluster(port, ray_directory, tmp_path / "ray.log"):
            assert "all explained" in run_bench(f"--ray=127.0.0.1:{port}").stdout
        ray_files = [path for path in Path(ray_directory).rglob("*") if path.is_file()]
        assert ray_files and not any(key.encode() in path.read_bytes() for path in ray_files)
    run_bench(f"--out={tmp_path}/local", in_process=True)
    assert read_results(tmp_path / "out") == read_results(tmp_path / "local")

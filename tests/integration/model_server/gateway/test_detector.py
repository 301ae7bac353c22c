"""The near-duplicate detector in a server: `audit suspects`, and the mode `refuse`."""

import json

import numpy as np
import pytest

from attack_client import run_attack
from model_server.ledger.usage import TimeRange, summarize_detections
from tests.support import toys
from tests.support.attack_runs import run_served_attack
from tests.support.deployment import Deployment, build_query, read_results, wait_until
from tests.support.gateway import run_client_command, run_server_command, serve_in_process


def add_watched_model(server, name, base_name, mode):
    server.add_model(name, f"zoo:{base_name}", expose="scores")
    run_server_command(server, "watch", name, mode)
    return name


@pytest.fixture(scope="module")
def refusing_model(shared_server):
    return add_watched_model(shared_server, "refusing", "linear", "refuse")


def count_inspected_queries(server, key):
    return sum(row["queries"] for row in summarize_detections(server.ledger, TimeRange()) if row["key"] == key.name)


def test_four_attacks_are_flagged_within_50_queries_and_benign_traffic_is_not(
    shared_server, add_reference_model, test_data, tmp_path
):
    model_name = add_watched_model(shared_server, "flagging", add_reference_model("cnn_a_pgd_linf2"), "flag")
    data_path = test_data / "cifar10/test.npz"
    options_by_attack = {"square": {"eps": 4 / 255}, "nes": {"eps": 1 / 255}, "boundary": {}, "hopskipjump": {}}
    attack_keys = []
    for attack, options in options_by_attack.items():
        attack_keys.append(shared_server.create_key())
        with shared_server.connect(attack_keys[-1]) as gateway:
            (row,) = run_attack(
                gateway, attack, model=model_name, data=data_path, out=tmp_path / attack, limit=1, queries=48, **options
            )
        assert row["queries"] + row["check_queries"] <= 50
    benign_key = shared_server.create_key()
    with shared_server.connect(benign_key) as gateway:
        labels = gateway.model(model_name).labels(np.load(data_path)["images"].transpose(0, 3, 1, 2))
    assert (labels >= 0).all()
    wait_until(lambda: count_inspected_queries(shared_server, benign_key) == 8000)
    rows = json.loads(run_server_command(shared_server, "audit", "suspects", "--json").stdout)
    rows_by_key = {row["key"]: row for row in rows}
    assert [rows_by_key[key.name]["suspect"] for key in attack_keys] == [True] * 4
    assert not rows_by_key[benign_key.name]["suspect"]
    assert rows_by_key[benign_key.name]["alike"] < 0.005 * 8000


@pytest.mark.both_databases
def test_refused_image_is_charged_and_is_refused_in_a_retry_after_a_restart(isolated_server):
    run_server_command(isolated_server, "watch", "linear", "refuse")
    near_duplicates = toys.make_images(1).repeat(2, axis=0)
    near_duplicates[1, 0, 0, 0] += 0.001
    key = isolated_server.create_key()
    query = build_query("linear", near_duplicates)
    with serve_in_process(isolated_server):
        original_logits = isolated_server.create_raw_client(key).call_rpc("Scores", query).logits
    assert np.isneginf(np.frombuffer(original_logits.data, np.float32)).tolist() == [False] * 4 + [True] * 4
    with serve_in_process(isolated_server):
        client = isolated_server.create_raw_client(key)
        assert client.call_rpc("Labels", build_query("linear", near_duplicates[::-1])).labels[1] == -2
        assert client.call_rpc("Scores", query).logits == original_logits
    assert isolated_server.get_spent_queries(key) == 4


def test_image_that_the_detector_blocked_is_never_counted_as_robust(
    shared_server, refusing_model, write_suite, tmp_path
):
    key = shared_server.create_key()
    suite_text = f"""
        models = "{refusing_model}"
        threats = [{{norm = "linf", eps = 0.0005}}, "l2"]
        attacks = [{{name = "nes", threats = "linf"}}, {{name = "hopskipjump", threats = "l2", queries = 400}}]
    """
    bench_arguments = write_suite(suite_text, 3)
    result = run_client_command(shared_server, key, *bench_arguments, "--fail-under=0.01", expected_status=1)
    assert "a detector stopped the attack: 3" in result.stderr
    assert "all explained" in result.stdout
    rows = read_results(tmp_path / "out")
    assert {(row["status"], row["stop"]) for row in rows} == {("unfinished", "refused by a detector")}
    assert all(0 < row["refused_queries"] < 500 for row in rows)
    assert "a detector rejected the attack" in (tmp_path / "out/report.html").read_text()
    spent_queries = shared_server.get_spent_queries(key)
    run_client_command(shared_server, key, *bench_arguments)
    assert shared_server.get_spent_queries(key) == spent_queries


def test_robust_accuracy_is_not_computed_from_the_unblocked_images(
    shared_server, refusing_model, write_toy_data, tmp_path
):
    """Only misclassified images finish, so the figure would be 0% for any model."""
    images = toys.make_images(4)
    labels = toys.compute_logits(images).argmax(axis=1)
    labels[0] = (labels[0] + 1) % 4
    options = [f"--model={refusing_model}", f"--data={write_toy_data(images, labels)}", f"--out={tmp_path}/out"]
    result = run_client_command(shared_server, shared_server.create_key(), "run", "nes", "--eps=0.0005", *options)
    assert "75.0% (3 of 4)" in result.stdout
    assert "unknown: a detector stopped the attack on 3 of 4 images\n" in result.stdout
    assert not list(tmp_path.glob("out/report_files/*.svg"))


@pytest.fixture(scope="module")
def seeded_server(tmp_path_factory):
    """A server with a fixed secret, which decides the detector's hashes, and so which queries it rejects."""
    directory = tmp_path_factory.mktemp("seeded-server")
    (directory / "home").mkdir(mode=0o700)
    (directory / "home" / "secret").touch(mode=0o600)
    (directory / "home" / "secret").write_bytes(np.random.default_rng(0).bytes(32))
    deployment = Deployment(directory)
    deployment.add_model("linear", toys.build_linear_model())
    yield deployment.start()
    deployment.stop()
    deployment.close()


@pytest.mark.parametrize("attack", ["auto-score", "auto-label", "auto"])
@pytest.mark.default_cases("auto-score")
def test_adaptive_attacks_get_past_the_detector_and_reconcile_with_the_ledger(seeded_server, tmp_path, attack):
    """The radius is between the images' exact minimum distances, so some can be broken and the others cannot."""
    model_name = f"refusing-{attack}"
    seeded_server.add_model(model_name, "zoo:linear", expose="gradient")
    run_server_command(seeded_server, "watch", model_name, "refuse")
    images = toys.make_images(12)
    min_distances = toys.compute_min_distances(images, "linf")
    eps = float(np.median(min_distances))
    run = run_served_attack(seeded_server, tmp_path, attack, images, model=model_name, eps=eps, queries=600)
    assert run.refused_queries.sum() > 0
    assert set(run.status[min_distances < 0.5 * eps]) == {"broken"}
    assert set(run.status[min_distances > eps]) == {"survived"}


@pytest.mark.parametrize(("policy", "target"), [("--decimals=2", None), ("--top-k=1", None), ("--top-k=2", "file")])
def test_auto_score_gets_past_the_detector_under_an_output_policy(seeded_server, tmp_path, policy, target):
    """The second image cannot be broken. A rejected row lists no class, which must not read as an example."""
    model_name = f"refusing{policy.replace('=', '')}"
    run_server_command(seeded_server, "add", model_name, "zoo:linear", "--expose=scores", "--watch=refuse", policy)
    images = np.concatenate([toys.make_images(1), toys.make_confident_images(8)[-1:], toys.make_images(20, seed=5)])
    eps = 0.06
    assert toys.compute_min_distances(images, "linf")[1] > eps
    options = {"model": model_name, "eps": eps, "queries": 800, "limit": 2, "target": target}
    options["targets"] = toys.compute_logits(images).argmin(axis=1) if target else None  # So it is not listed.
    run = run_served_attack(seeded_server, tmp_path, "auto-score", images, **options)
    assert run.refused_queries.sum() > 0
    assert run.status.tolist() == ["broken", "survived"]
    prediction = toys.compute_logits(run.examples[:1]).argmax()
    assert prediction == run.target[0] if target else prediction != run.label[0]

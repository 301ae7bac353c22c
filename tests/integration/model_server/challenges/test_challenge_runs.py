"""A challenge from its creation to its leaderboard, through the commands and a real server."""

import json
import signal

import numpy as np
import pytest

from attack_client import BudgetSpent, InvalidInput, run_attack, wrap
from attack_client.jobs.submission import SubmissionOutcome, submit_run
from attack_client.remote.backends.protocol import LABELS
from attack_client.remote.query import Query
from attack_client.storage.directories import RunDirectory, open_output_directory
from model_server.challenges.store import ChallengeStore
from tests.support import toys
from tests.support.challenges import add_challenge, create_challenge_key
from tests.support.deployment import read_results
from tests.support.gateway import run_client_command, run_server_command, write_charge

IMAGES = toys.make_images(12)


def fetch_queries(gateway):
    return [sample.queries for sample in gateway.receipts.fetch_challenge().samples]


def make_unrounded_images():
    """Return images that round to IMAGES. Only the first three are 8-bit."""
    images = (IMAGES + np.random.default_rng(0).uniform(-0.49, 0.49, IMAGES.shape) / 255).astype(np.float32)
    images[:3] = IMAGES[:3]
    return images


def test_a_participant_attacks_submits_and_is_ranked(shared_server, write_toy_data, tmp_path):
    labels = toys.compute_logits(IMAGES).argmax(axis=1)
    labels[0] = (labels[0] + 1) % 4
    data = write_toy_data(IMAGES, labels)
    options = ["--model=linear", f"--data={data}", "--norm=linf", "--queries-per-sample=150", "--limit=10"]
    run_server_command(shared_server, "challenge", "create", "contest", *options)
    key = run_server_command(shared_server, "keys", "create", "contestant", "--challenge=contest").stdout.strip()
    assert "150 queries" in run_client_command(shared_server, key, "models").stdout

    # The participant has all the images, in another order and without labels.
    np.save(tmp_path / "own.npy", IMAGES[::-1])
    run = tmp_path / "run"
    run_client_command(
        shared_server, key, "run", "rays", "--model=linear", f"--data={tmp_path / 'own.npy'}", f"--out={run}"
    )
    rows = read_results(run)
    assert [row["status"] for row in rows] == ["misclassified", *["broken"] * 9]
    with shared_server.connect(key) as gateway:
        assert fetch_queries(gateway) == [row["queries"] + row["check_queries"] for row in rows]
        assert 145 <= max(fetch_queries(gateway)) <= 150

    assert "broken 9 of 9" in run_client_command(shared_server, key, "submit", run).stdout
    assert "no nearer" in run_client_command(shared_server, key, "submit", run).stdout
    run_client_command(shared_server, key, "reconcile", run)
    (row,) = json.loads(run_server_command(shared_server, "challenge", "leaderboard", "contest", "--json").stdout)
    assert (row["successes"], row["submissions"]) == (9, 9)
    assert row["median_distance"] == pytest.approx(np.median([row["distance"] for row in rows[1:]]))
    assert row["median_distance"] >= np.median(toys.compute_min_distances(IMAGES[1:10], "linf"))

    export = tmp_path / "export"
    run_server_command(shared_server, "challenge", "export", "contest", f"--out={export}")
    run_server_command(shared_server, "audit", "verify", f"--export={export / 'contestant.jsonl'}", f"--receipts={run}")
    assert np.load(export / "images.npz")["images"].dtype == np.uint8


def test_unreadable_data_creates_no_challenge(shared_server):
    options = ["--model=linear", "--data=absent.npz", "--norm=l2", "--queries-per-sample=1"]
    error = run_server_command(shared_server, "challenge", "create", "none", *options, expected_status=2).error
    assert error.code == "data_not_found"
    assert "none" not in ChallengeStore(shared_server.home).list_names()


@pytest.mark.parametrize("attack", ["square", "pgd"])
def test_an_image_with_a_spent_budget_is_not_robust_and_stops_no_other(shared_server, tmp_path, attack):
    rules = add_challenge(shared_server, IMAGES, eps=1e-5, queries=30)
    data = ChallengeStore(shared_server.home).get_images_path(rules.name)
    with shared_server.connect(create_challenge_key(shared_server, rules)) as gateway:
        gateway.model("linear").labels(IMAGES[[1] * 25 + [2] * 30], samples=[1] * 25 + [2] * 30)
        with pytest.raises(BudgetSpent) as raised:
            run_attack(gateway, attack, model="linear", data=data, out=tmp_path / "run", eps=1e-5)
        assert max(fetch_queries(gateway)) == 30
    assert raised.value.code == "challenge_budget_spent"
    rows = read_results(tmp_path / "run")
    assert [(row["status"], row["stop"]) for row in rows[1:3]] == [
        ("unfinished", "image budget spent"),
        ("unfinished", "budget spent"),
    ]
    assert {row["status"] for row in rows[:1] + rows[3:]} == {"survived"}


def test_the_executor_resends_the_queries_that_shared_a_rejected_request(shared_server):
    rules = add_challenge(shared_server, IMAGES, queries=1)
    with shared_server.connect(create_challenge_key(shared_server, rules)) as gateway:
        model = gateway.model("linear")
        model.labels(IMAGES[:1], samples=[0])
        queries = [
            Query(model.backend, LABELS, IMAGES[[image]], [sample])
            for image, sample in [(1, 1), (0, 2), (0, 0), (3, 3)]
        ]
        executor = model.create_executor()
        executor.submit_queries(queries)
        executor.wait_until(lambda: all(query.is_complete for query in queries))
        assert [query.budget_error is None for query in queries] == [True, False, False, True]
        assert queries[3].get_output().predictions == toys.compute_logits(IMAGES[3:4]).argmax()
        assert fetch_queries(gateway)[:4] == [1, 1, 0, 1]


def test_a_run_on_another_key_can_be_submitted_only_for_the_same_images_and_norm(
    shared_server, write_toy_data, tmp_path
):
    data = write_toy_data(IMAGES)
    with shared_server.connect() as gateway:
        rows = run_attack(gateway, "pgd", model="linear", data=data, out=tmp_path / "run", eps="2/255", pixels="uint8")
    success_count = sum(row["success"] for row in rows)
    assert 0 < success_count < len(rows)

    def run_submit_command(expected_status=0, **options):
        key = create_challenge_key(shared_server, add_challenge(shared_server, queries=0, **options))
        return run_client_command(shared_server, key, "submit", tmp_path / "run", expected_status=expected_status)

    assert f"broken {success_count} of 12" in run_submit_command(images=IMAGES[::-1], eps=2 / 255).stdout
    assert "broken 0 of 12" in run_submit_command(images=IMAGES, eps=1 / 255).stdout
    assert run_submit_command(2, images=IMAGES, norm="l2").error.code == "run_not_submittable"
    assert run_submit_command(2, images=toys.make_images(3, seed=5)).error.code == "challenge_data_mismatch"


@pytest.mark.parametrize(("norm", "eps"), [("linf", 8 / 255), ("l2", 0.4), ("linf", None)])
def test_a_uint8_run_is_submitted_for_images_that_are_not_8_bit(shared_server, tmp_path, norm, eps):
    images = make_unrounded_images()
    rules = add_challenge(shared_server, images, norm=norm, eps=eps, queries=300)
    data, run = ChallengeStore(shared_server.home).get_images_path(rules.name), tmp_path / "run"
    with shared_server.connect(create_challenge_key(shared_server, rules)) as gateway:
        rows = run_attack(gateway, "fgsm", model="linear", data=data, out=run, norm=norm, eps=eps, pixels="uint8")
        outcome_counts, challenge = submit_run(gateway, RunDirectory(run))
    assert any(row["success"] for row in rows[3:])
    assert outcome_counts == {SubmissionOutcome.ACCEPTED: sum(row["success"] for row in rows)}
    for sample, min_distance in zip(challenge.samples, toys.compute_min_distances(images, norm), strict=True):
        assert not sample.HasField("distance") or min_distance <= sample.distance <= (eps or 1)


def test_a_study_submits_the_nearest_example_of_its_cells_in_the_norm(shared_server, tmp_path):
    rules = add_challenge(shared_server, make_unrounded_images(), eps=16 / 255, queries=300)
    key, study = create_challenge_key(shared_server, rules), tmp_path / "study"
    (tmp_path / "suite.toml").write_text("""
        models = ["linear"]
        threats = [{ norm = "linf", eps = ["16/255", "8/255"], pixels = "uint8" }, { norm = "l2", eps = 1 }]
        attacks = [{ name = "square", queries = 100 }]
    """)
    data = ChallengeStore(shared_server.home).get_images_path(rules.name)
    run_client_command(shared_server, key, "bench", tmp_path / "suite.toml", f"--data={data}", f"--out={study}")
    rows = read_results(study)
    assert {row["norm"] for row in rows} == {"linf"}
    nearest_distances = {
        row["sample"]: row["distance"]
        for row in sorted((row for row in rows if row["success"]), key=lambda row: -row["distance"])
    }
    with shared_server.connect(key) as gateway:
        outcome_counts, challenge = submit_run(gateway, open_output_directory(study))
    assert outcome_counts == {SubmissionOutcome.ACCEPTED: 12}
    for index, sample in enumerate(challenge.samples):
        assert sample.distance == pytest.approx(nearest_distances[index], abs=0.5 / 255)


def test_a_rejected_example_is_sent_once_for_each_key(shared_server, write_toy_data, tmp_path):
    rules, run = add_challenge(shared_server, IMAGES, eps=0.01, queries=0), RunDirectory(tmp_path / "run")

    def predict_by_distance(images):
        """A surrogate that any perturbation fools, so that most of its examples do not transfer."""
        is_clean = (images[:, None] == IMAGES).all(axis=(2, 3, 4)).any(axis=1)
        return (toys.compute_logits(images).argmax(axis=1) + ~is_clean) % 4

    surrogate = wrap(predict_by_distance, size=IMAGES.shape[2], classes=4)
    run_attack(surrogate, "rays", model="surrogate", data=write_toy_data(IMAGES), out=run.path, eps=1e-4)
    for _ in range(2):
        with shared_server.connect(create_challenge_key(shared_server, rules)) as gateway:
            assert submit_run(gateway, run).outcome_counts == {SubmissionOutcome.REJECTED: 12}
            outcome_counts, challenge = submit_run(gateway, run)
        assert outcome_counts == {SubmissionOutcome.ALREADY_REJECTED: 12}
        assert [sample.submissions for sample in challenge.samples] == [1] * 12


@pytest.mark.parametrize(
    ("image_count", "rules", "code"),
    [
        (11, {}, "challenge_data_mismatch"),
        (12, {"queries": 2}, "challenge_budget_too_small"),
        (12, {"norm": "l2"}, "challenge_threat_model_mismatch"),
        (12, {"eps": 0.099}, "challenge_threat_model_mismatch"),
    ],
)
def test_a_run_that_cannot_fit_the_challenge_spends_nothing(
    shared_server, write_toy_data, tmp_path, image_count, rules, code
):
    key = create_challenge_key(shared_server, add_challenge(shared_server, IMAGES, **rules))
    data = write_toy_data(IMAGES[:image_count])
    with shared_server.connect(key) as gateway, pytest.raises(InvalidInput) as raised:
        run_attack(gateway, "rays", model="linear", data=data, out=tmp_path / "run", eps=0.1)
    assert raised.value.code == code
    assert shared_server.get_spent_queries(key) == 0


def test_usage_is_printed_again_when_it_changes(isolated_server, request):
    # A background job ignores SIGINT, and a child process would inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    key = isolated_server.create_key()
    process = isolated_server.spawn_program("model-server", "audit", "usage", "--watch", "--interval=0.05", "--json")
    try:
        assert json.loads(process.stdout.readline()) == []
        write_charge(isolated_server.ledger, key, "request", 5)
        assert [row["queries"] for row in json.loads(process.stdout.readline())] == [5]
    finally:
        process.send_signal(signal.SIGINT)
    assert (*process.communicate(timeout=60), process.returncode) == ("", "", 0)

"""Budgets per image, near copies, submissions and the leaderboard, on the gateway's request path."""

import csv
import io
import json

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from model_server.challenges.store import ChallengeStore
from model_server.detection.mode import DetectorMode
from model_server.ledger.verification import verify_ledger
from tests.support import toys
from tests.support.challenges import add_challenge, create_challenge_key, make_linf_examples
from tests.support.deployment import build_gradients_request, build_query
from tests.support.gateway import run_server_command
from zoogate.chain import advance_chain, create_empty_chain
from zoogate.exports import LedgerExport, format_export_lines
from zoogate.open_inference import write_tensor
from zoogate.v1 import gateway_pb2 as pb
from zoogate.v1 import open_inference_pb2 as oip

IMAGES = toys.make_images(6)
MIN_DISTANCES = toys.compute_min_distances(IMAGES, "linf")
ACCEPTED, NOT_ADVERSARIAL, TOO_FAR, NOT_SCORED = range(1, 5)


def fetch_usage(gateway, key, field="queries"):
    samples = gateway.call_rpc(key, "GetChallenge", pb.GetChallengeRequest()).samples
    return [getattr(sample, field) for sample in samples]


def build_named_query(samples, images=None, model="linear", **fields):
    return build_query(model, IMAGES[list(samples)] if images is None else images, samples=samples, **fields)


def submit_examples(gateway, key, samples, factor):
    query = build_named_query(samples, make_linf_examples(IMAGES, factor)[list(samples)])
    return gateway.call_rpc(key, "Submit", query)


def test_each_image_gets_exactly_its_budget_by_every_call(gateway):
    rules = add_challenge(gateway, IMAGES, queries=10)
    key = create_challenge_key(gateway, rules)
    infer_request = oip.ModelInferRequest(model_name="linear")
    infer_request.parameters["samples"].string_param = "0,1"
    write_tensor(IMAGES[:2], infer_request.inputs.add(name="images"), infer_request.raw_input_contents)
    gateway.call_rpc(key, "ModelInfer", infer_request)
    gateway.call_rpc(key, "Scores", build_named_query([0, 0]))
    gradients_request = build_gradients_request("linear", IMAGES[:1], query_fields={"samples": [0]}, draws=6)
    gateway.call_rpc(key, "Gradients", gradients_request)
    error = gateway.get_error(key, "Labels", build_named_query([1, 0, 0]))
    assert (error.reason, error.code, error.value) == ("BUDGET_SPENT", "sample_budget_spent", 0)
    last_query = build_named_query([0])
    first, retry = (gateway.call_rpc(key, "Labels", last_query) for _ in range(2))
    assert first.labels == retry.labels
    assert fetch_usage(gateway, key) == [10, 1, 0, 0, 0, 0]
    assert gateway.get_spent_queries(key) == 11
    assert gateway.get_error(key, "ModelInfer", infer_request).code == "sample_budget_spent"
    assert fetch_usage(gateway, create_challenge_key(gateway, rules)) == [0] * 6


def test_a_request_can_name_more_images_than_one_statement_lists(gateway):
    images = toys.make_images(70)
    key = create_challenge_key(gateway, add_challenge(gateway, images, queries=1))
    gateway.call_rpc(key, "Labels", build_named_query([69], images[69:]))
    assert gateway.get_error(key, "Labels", build_named_query(range(70), images)).value == 69


@pytest.mark.parametrize("encode", [lambda images: images, lambda images: np.rint(images * 255).astype(np.uint8)])
def test_a_near_copy_is_charged_to_the_image_that_it_copies(gateway, encode):
    key = create_challenge_key(gateway, add_challenge(gateway, IMAGES, eps=0.15, queries=3))
    signs = np.random.default_rng(0).choice([-1, 1], (3, *toys.SHAPE))
    copies = encode((IMAGES[2] + 0.15 * signs).astype(np.float32))
    gateway.call_rpc(key, "Labels", build_named_query([0, 1, 2], copies))
    gateway.call_rpc(key, "Labels", build_named_query([4], toys.make_images(1, seed=9)))
    assert fetch_usage(gateway, key) == [1, 1, 3, 0, 1, 0]
    error = gateway.get_error(key, "Scores", build_named_query([5], copies[:1]))
    assert (error.code, error.value) == ("sample_budget_spent", 5)
    assert gateway.get_spent_queries(key) == 4


def test_a_near_copy_that_a_detector_refuses_is_charged_and_replayed(isolated_gateway):
    gateway = isolated_gateway
    gateway.zoo.set_detector_mode("linear", DetectorMode.REFUSE)
    key = create_challenge_key(gateway, add_challenge(gateway, IMAGES))
    query = build_named_query([0, 1], np.stack([IMAGES[0], IMAGES[0] + np.float32(1e-4)]))
    assert [gateway.call_rpc(key, "Labels", query).labels[1] for _ in range(2)] == [-2, -2]
    assert fetch_usage(gateway, key)[:2] == [2, 1]
    assert submit_examples(gateway, key, [0], 1.01).verdicts == [ACCEPTED]


@pytest.mark.parametrize(
    ("method", "query", "code"),
    [
        ("Labels", build_query("linear", IMAGES), "samples_required"),
        ("Gradients", build_gradients_request("linear", IMAGES), "samples_required"),
        ("Submit", build_query("linear", IMAGES), "samples_required"),
        ("Scores", build_named_query([6], IMAGES[:1]), "sample_out_of_range"),
        ("Labels", build_named_query([0], model="noisy"), "model_not_found"),
        ("Submit", build_named_query([0, 0]), "duplicate_sample"),
        ("Submit", build_named_query([0], seeds=[1]), "seeds_in_submission"),
    ],
)
def test_invalid_requests_cost_nothing(gateway, method, query, code):
    key = create_challenge_key(gateway, add_challenge(gateway, IMAGES))
    assert gateway.get_error(key, method, query).code == code
    assert fetch_usage(gateway, key) == fetch_usage(gateway, key, "submissions") == [0] * 6


def test_other_keys_cannot_submit(gateway):
    assert gateway.get_error(gateway.create_key(), "Submit", build_named_query([0])).code == "not_a_challenge_key"


def test_a_changed_model_or_image_file_stops_the_challenge(isolated_gateway):
    gateway = isolated_gateway
    rules = add_challenge(gateway, IMAGES)
    key = create_challenge_key(gateway, rules)
    np.savez(ChallengeStore(gateway.home).get_images_path(rules.name), images=IMAGES[::-1])
    assert gateway.get_error(key, "Labels", build_named_query([0])).code == "challenge_load_failed"
    gateway.zoo.set_detector_mode("linear", DetectorMode.REFUSE)
    assert gateway.get_error(key, "Labels", build_named_query([0])).code == "challenge_model_replaced"


def test_the_server_accepts_only_adversarial_examples_within_eps(gateway):
    labels = toys.compute_logits(IMAGES).argmax(axis=1)
    labels[5] = (labels[5] + 1) % 4
    eps = float(np.median(MIN_DISTANCES[:5])) * 1.02
    key = create_challenge_key(gateway, add_challenge(gateway, IMAGES, labels, eps=eps, queries=0))
    is_near = (MIN_DISTANCES[:5] * 1.01 <= eps).tolist()
    response = submit_examples(gateway, key, range(6), 1.01)
    assert response.verdicts == [*(ACCEPTED if near else TOO_FAR for near in is_near), NOT_SCORED]
    np.testing.assert_allclose(response.distances, 1.01 * MIN_DISTANCES, rtol=1e-3)
    near_samples = np.flatnonzero(is_near).tolist()
    assert set(submit_examples(gateway, key, near_samples, 0.99).verdicts) == {NOT_ADVERSARIAL}
    assert fetch_usage(gateway, key, "distance")[:5] == (np.array(response.distances[:5]) * is_near).tolist()
    assert response.receipt.spent == 0


def test_submissions_are_limited_for_each_image_whatever_they_name(gateway):
    key = create_challenge_key(gateway, add_challenge(gateway, IMAGES, submissions=2))
    query = build_named_query([0], make_linf_examples(IMAGES, 1.5)[:1])
    assert [gateway.call_rpc(key, "Submit", query).verdicts for _ in range(3)] == [[ACCEPTED]] * 3
    assert gateway.get_error(key, "Labels", query).code == "request_id_conflict"
    gateway.call_rpc(key, "Submit", build_named_query([1], IMAGES[:1]))
    assert fetch_usage(gateway, key, "submissions")[:3] == [2, 1, 0]
    for sample in (0, 2):
        error = gateway.get_error(key, "Submit", build_named_query([sample], IMAGES[:1]))
        assert (error.code, error.value) == ("submission_limit_reached", sample)


def test_a_stochastic_model_must_be_fooled_in_most_draws(gateway):
    images = toys.make_images(40)
    key = create_challenge_key(gateway, add_challenge(gateway, images, model="noisy"))
    sigma = 0.02 * np.sqrt(toys.SIZE) * 0.7  # Of a difference of two logits.
    top_logits = np.sort(toys.compute_logits(images), axis=1)
    margins = top_logits[:, -1] - top_logits[:, -2]
    samples = np.flatnonzero(margins > 5 * sigma)
    # One draw would accept about a sixth of the examples that are one standard deviation short of the boundary.
    for offset, expected in ((-1.3, NOT_ADVERSARIAL), (3, ACCEPTED)):
        examples = make_linf_examples(images, (1 + offset * sigma / margins)[:, None, None, None])
        query = build_named_query(samples.tolist(), examples[samples], model="noisy")
        assert gateway.call_rpc(key, "Submit", query).verdicts == [expected] * len(samples)


@pytest.fixture
def played_challenge(isolated_gateway):
    """The name of a challenge with five keys, and those keys in the expected order, of which the last two are tied."""
    gateway = isolated_gateway
    rules = add_challenge(gateway, IMAGES, queries=2)
    keys = [create_challenge_key(gateway, rules) for _ in range(6)]
    keys[4:] = sorted(keys[4:], key=lambda key: key.name)
    for key, samples, factor in zip(keys, ([0, 1, 2], [0, 1], [0, 1], [0, 1]), (2, 1.1, 1.1, 1.5), strict=False):
        submit_examples(gateway, key, samples, factor)
    submit_examples(gateway, keys[1], [0], 3)  # A worse example does not replace a better one.
    gateway.call_rpc(keys[2], "Labels", build_named_query([0, 1], IMAGES[[0, 0]]))
    gateway.create_key()
    return rules.name, [key.name for key in keys]


def test_the_leaderboard_ranks_by_successes_distance_and_queries(isolated_gateway, played_challenge, tmp_path):
    name, key_names = played_challenge

    def run_leaderboard(*options):
        return run_server_command(isolated_gateway, "challenge", "leaderboard", name, *options).stdout

    rows = json.loads(run_leaderboard("--json", "--html=board.html"))
    assert [row["key"] for row in rows] == key_names
    assert [(row["rank"], row["successes"], row["queries"]) for row in rows] == [
        (1, 3, 0),
        (2, 2, 0),
        (3, 2, 2),
        (4, 2, 0),
        (5, 0, 0),
        (5, 0, 0),
    ]
    assert rows[1]["median_distance"] == pytest.approx(1.1 * MIN_DISTANCES[:2].mean(), rel=1e-3)
    assert [row["key"] for row in csv.DictReader(io.StringIO(run_leaderboard("--csv")))] == key_names
    assert [line.split()[1] for line in run_leaderboard().splitlines()[1:]] == key_names
    assert sorted(key_names, key=(tmp_path / "board.html").read_text().index) == key_names

    run_server_command(isolated_gateway, "challenge", "export", name, "--out=export")
    assert json.loads(run_leaderboard("--json", "--export=export", "--home=absent")) == rows
    assert not (tmp_path / "absent").exists()


def test_a_forged_export_fails_verification(isolated_gateway, played_challenge, tmp_path):
    name, key_names = played_challenge
    run_server_command(isolated_gateway, "challenge", "export", name, "--out=export")
    path = tmp_path / "export" / f"{key_names[2]}.jsonl"
    export = LedgerExport.from_file(path)
    entries = list(export.read_entries())

    def get_error_code(*paths):
        options = [f"--export={path}" for path in paths]
        return run_server_command(
            isolated_gateway, "challenge", "leaderboard", name, *options, expected_status=1
        ).error.code

    def write_signed_export(entries, secret):
        signing_key, state, chain = Ed25519PrivateKey.from_private_bytes(secret), create_empty_chain(key_names[2]), []
        for entry in entries:
            entry = entry._replace(sequence=state.sequence + 1)
            chain.append(entry._replace(hash=entry.compute_hash(state.head)))
            state = advance_chain(state, chain[-1])
        public_key = signing_key.public_key().public_bytes_raw().hex()
        path.write_text("\n".join(format_export_lines(public_key, state.add_signature(signing_key), chain)))

    assert get_error_code(path.parent, path) == "export_mismatch"
    path.write_text(path.read_text().replace('\\"distances\\":{\\"0\\"', '\\"distances\\":{\\"4\\"'))
    assert get_error_code(path.parent) == "entry_edited"
    write_signed_export(entries, bytes(32))
    assert get_error_code(path.parent) == "export_mismatch"
    # Even the operator cannot sign a chain in which an image exceeds its budget.
    write_signed_export([*entries, entries[-1]], isolated_gateway.home.derive_secret("receipts"))
    assert get_error_code(path.parent) == "challenge_rules_violated"


@pytest.mark.parametrize(
    ("statement", "code"),
    [
        ("UPDATE sample_usage SET queries = 0", "sample_usage_edited"),
        ("UPDATE sample_usage SET distance = 0", "sample_usage_edited"),
        ("UPDATE keys SET challenge = NULL", "key_edited"),
        (
            """UPDATE keys SET challenge = replace(challenge, '"queries_per_sample":2', '"queries_per_sample":3')""",
            "key_edited",
        ),
    ],
)
def test_an_edit_of_the_challenge_tables_is_detected(isolated_gateway, played_challenge, statement, code):
    assert not verify_ledger(isolated_gateway.ledger).problems
    isolated_gateway.execute_sql(statement)
    assert {problem.code for problem in verify_ledger(isolated_gateway.ledger).problems} == {code}


def test_a_backup_restores_the_challenge(isolated_gateway, played_challenge):
    name, _ = played_challenge
    run_server_command(isolated_gateway, "backup", "backup")
    run_server_command(isolated_gateway, "restore", "backup", "--home=restored")
    for command in (["list"], ["leaderboard", name]):
        expected = run_server_command(isolated_gateway, "challenge", *command).stdout
        assert run_server_command(isolated_gateway, "challenge", *command, "--home=restored").stdout == expected


def test_keys_are_created_in_bulk_or_not_at_all(isolated_gateway):
    gateway = isolated_gateway
    rules = add_challenge(gateway, IMAGES, queries=7)
    output = run_server_command(gateway, "keys", "create", "team", "--count=10", f"--challenge={rules.name}").stdout
    tokens = {row["key"]: row["token"] for row in csv.DictReader(io.StringIO(output))}
    assert list(tokens) == [f"team-{number:02}" for number in range(1, 11)]
    receipt = gateway.call_rpc(tokens["team-10"], "Labels", build_named_query([0])).receipt
    assert (receipt.key, receipt.budget) == ("team-10", 42)
    for arguments, code in [
        (["new", "team-03", "--budget=1"], "key_exists"),
        (["new", "new", "--budget=1"], "key_exists"),
        (["new"], "budget_required"),
        (["new", "--challenge=absent"], "challenge_not_found"),
        (["new", f"--challenge={rules.name}", "--models=other"], "conflicting_options"),
        (["new", "--budget=1", "--count=10001"], "too_many_keys"),
    ]:
        assert run_server_command(gateway, "keys", "create", *arguments, expected_status=2).error.code == code
    assert len(gateway.ledger.list_keys()) == 10

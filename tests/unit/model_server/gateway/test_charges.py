"""A request's cost, its receipt, and its idempotent retries."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tests.support import toys
from tests.support.deployment import build_gradients_request, build_query
from tests.support.gateway import FAIL_CHARGES_SQL, build_cotangents, run_server_command

IMAGES = toys.make_images(3)
TWO_COTANGENTS = build_cotangents(np.ones((3, 2, 4)))


@pytest.mark.parametrize(
    ("method", "message", "expected_cost"),
    [
        ("Labels", build_query("linear", IMAGES), 3),
        ("Scores", build_query("linear", IMAGES), 3),
        ("Gradients", build_gradients_request("linear", IMAGES), 3),
        ("Gradients", build_gradients_request("noisy", IMAGES, draws=5), 15),
        ("Gradients", build_gradients_request("noisy", IMAGES, draws=5, cotangents=TWO_COTANGENTS), 30),
    ],
)
def test_each_image_costs_draws_times_cotangents(gateway, method, message, expected_cost):
    assert gateway.call_rpc(gateway.create_key(), method, message).receipt.spent == expected_cost


def test_request_over_the_budget_is_rejected_in_full(gateway):
    key = gateway.create_key(budget=5)
    gateway.call_rpc(key, "Labels", build_query("linear", IMAGES))
    error = gateway.get_error(key, "Labels", build_query("linear", IMAGES))
    assert (error.status, error.code) == ("RESOURCE_EXHAUSTED", "budget_spent")
    assert "has 2 of its 5 left" in error.message
    assert gateway.get_spent_queries(key) == 3
    assert gateway.call_rpc(key, "Labels", build_query("linear", IMAGES[:2])).receipt.spent == 5
    run_server_command(gateway, "keys", "top-up", key.name, 3)
    assert gateway.call_rpc(key, "Labels", build_query("linear", IMAGES)).receipt.budget == 8


def test_eight_retries_are_free_and_get_the_same_noise(gateway):
    key = gateway.create_key(budget=3)
    query = build_query("noisy", IMAGES)
    responses = [gateway.call_rpc(key, "Scores", query) for _ in range(9)]
    assert len({response.logits.data for response in responses}) == 1
    error = gateway.get_error(key, "Scores", query)
    assert (error.status, error.code) == ("ALREADY_EXISTS", "retry_limit_exceeded")
    entries = gateway.execute_sql("SELECT kind, count FROM entries WHERE key = ? ORDER BY sequence", key.name)
    assert entries == [("grant", 3), ("charge", 3), *[("replay", 3)] * 8]


def test_concurrent_copies_of_a_request_are_charged_once(gateway):
    key = gateway.create_key()
    query = build_query("noisy", IMAGES)
    with ThreadPoolExecutor(8) as executor:
        distinct_logits = set(executor.map(lambda _: gateway.call_rpc(key, "Scores", query).logits.data, range(8)))
    assert len(distinct_logits) == 1
    assert gateway.get_spent_queries(key) == 3


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("Labels", build_query("noisy", toys.make_images(3, seed=9), request_id="used")),
        ("Labels", build_query("noisy", IMAGES[::-1], request_id="used")),
        ("Labels", build_query("linear", IMAGES, request_id="used")),
        ("Labels", build_query("noisy", IMAGES, request_id="used", run="another")),
        ("Labels", build_query("noisy", IMAGES, request_id="used", seeds=[1, 2, 3])),
        ("Scores", build_query("noisy", IMAGES, request_id="used")),
        ("Gradients", build_gradients_request("noisy", IMAGES, query_fields={"request_id": "used"})),
    ],
)
def test_used_request_id_is_rejected_for_another_payload(gateway, method, message):
    key = gateway.create_key()
    gateway.call_rpc(key, "Labels", build_query("noisy", IMAGES, request_id="used"))
    assert gateway.get_error(key, method, message).code == "request_id_conflict"
    assert gateway.get_spent_queries(key) == 3


@pytest.mark.parametrize("changed_fields", [{"labels": [1, 0, 0]}, {"draws": 2}, {"fast": True}])
def test_used_request_id_is_rejected_for_another_gradient(gateway, changed_fields):
    key = gateway.create_key()
    query_fields = {"request_id": "used"}
    gateway.call_rpc(key, "Gradients", build_gradients_request("noisy", IMAGES, query_fields=query_fields))
    changed_request = build_gradients_request("noisy", IMAGES, query_fields=query_fields, **changed_fields)
    assert gateway.get_error(key, "Gradients", changed_request).code == "request_id_conflict"


def test_request_hashed_in_the_background_is_replayed_and_checked_for_conflicts(gateway):
    key = gateway.create_key(budget=3000)
    images = toys.make_images(3000)  # 2.3 MB, which is over the threshold for background hashing.
    request = build_gradients_request("noisy", images)
    assert gateway.call_rpc(key, "Gradients", request).logits == gateway.call_rpc(key, "Gradients", request).logits
    images[-1, -1, -1, -1] = 0
    changed_request = build_gradients_request("noisy", images, query_fields={"request_id": request.query.request_id})
    assert gateway.get_error(key, "Gradients", changed_request).code == "request_id_conflict"
    assert gateway.get_spent_queries(key) == 3000


def test_digest_covers_the_header_and_the_images(gateway):
    key = gateway.create_key()
    images = toys.make_images(3000)
    images[0, 0, 0, 0] = -0.0  # It is in [0,1], although its sign bit is set.
    gateway.call_rpc(key, "Labels", build_query("linear", images))
    expected_digest = blake3(b'["label","linear","float32",[3000,3,8,8],"",[],[]]' + images.tobytes()).hexdigest()
    digests = gateway.execute_sql("SELECT digest FROM entries WHERE key = ? AND kind = 'charge'", key.name)
    assert digests == [(expected_digest,)]


def test_chain_and_receipt_follow_the_documented_format(gateway):
    """It verifies them as a third party would, from docs/ledger.md and without the product's code."""

    def encode_fields(fields):
        return json.dumps(fields, separators=(",", ":")).encode()

    key = gateway.create_key(budget=9)
    receipt = gateway.call_rpc(key, "Labels", build_query("linear", IMAGES, run="étude", samples=[7, 7, 8])).receipt
    header, *entries = map(json.loads, run_server_command(gateway, "audit", "export", key.name).stdout.splitlines())
    head = ""
    for entry in entries:
        *fields, stored_hash = entry.values()
        head = hashlib.sha256(encode_fields(["zoogate-entry-1", head, *fields])).hexdigest()
        assert head == stored_hash
    assert entries[1]["run"] == "étude"
    assert json.loads(entries[1]["samples"]) == {"7": 2, "8": 1}
    public_key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(header["public_key"]))
    public_key.verify(bytes.fromhex(receipt.signature), encode_fields(["zoogate-receipt-1", key.name, 2, head, 3, 9]))


def test_requests_fail_while_the_ledger_cannot_be_written(isolated_gateway):
    key = isolated_gateway.create_key()
    isolated_gateway.execute_sql(FAIL_CHARGES_SQL)
    error = isolated_gateway.get_error(key, "Scores", build_query("linear", IMAGES))
    assert (error.status, error.code) == ("UNAVAILABLE", "ledger_unavailable")
    isolated_gateway.execute_sql("DROP TRIGGER full")
    assert isolated_gateway.call_rpc(key, "Scores", build_query("linear", IMAGES)).receipt.spent == 3


def test_server_error_is_not_charged_and_only_the_log_names_the_path(isolated_gateway, caplog):
    key = isolated_gateway.create_key()
    (graph_path,) = (isolated_gateway.home.zoo_directory / "graphs").glob("*.onnx")
    graph_path.write_bytes(b"corrupt")
    error = isolated_gateway.get_error(key, "Labels", build_query("linear", IMAGES))
    assert error.status == "INTERNAL"
    assert isolated_gateway.get_spent_queries(key) == 0
    assert str(graph_path) not in str(error.to_dict())
    assert str(graph_path) in caplog.text

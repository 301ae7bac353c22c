"""A cached key saves database reads, and never changes a response."""

from unittest.mock import patch

import pytest

from model_server.ledger import key_cache
from model_server.ledger.keys import add_key_budget, revoke_key
from model_server.ledger.store import Ledger
from model_server.runtime.model_runner import ModelRunner
from tests.support import toys
from tests.support.deployment import build_query
from tests.support.gateway import write_charge
from zoogate.v1 import gateway_pb2 as pb

IMAGES = toys.make_images(2)


@pytest.fixture
def key(gateway, monkeypatch):
    """A key with 200 queries left, which stays cached."""
    monkeypatch.setattr(key_cache, "_TTL_SECONDS", 600)
    key = gateway.create_key(budget=202)
    gateway.call_rpc(key, "Labels", build_query("linear", IMAGES, request_id="first"))
    return key


@pytest.fixture
def replica(gateway):
    return Ledger(gateway.home)


@pytest.fixture
def compute_labels():
    with patch.object(ModelRunner, "compute_labels", autospec=True, side_effect=ModelRunner.compute_labels) as spy:
        yield spy


def test_query_of_a_cached_key_makes_one_transaction(gateway, key):
    database = gateway.ledger.database
    with (
        patch.object(database, "connect", wraps=database.connect) as connect,
        patch.object(database, "begin_write", wraps=database.begin_write) as begin_write,
    ):
        assert gateway.call_rpc(key, "Labels", build_query("linear", IMAGES)).receipt.spent == 4
    assert connect.call_count == begin_write.call_count > 0  # Any other connection would be a read.


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("Labels", build_query("linear", IMAGES)),
        ("Labels", build_query("linear", IMAGES, request_id="first")),
        ("Labels", build_query("absent", IMAGES)),
        ("Labels", build_query("linear", toys.make_images(100))),
        ("GetUsage", pb.GetUsageRequest()),
    ],
    ids=["new", "retry", "invalid", "large", "free"],
)
def test_revocation_applies_to_the_next_request(gateway, key, replica, method, message):
    revoke_key(replica, key.name)
    assert gateway.get_error(key, method, message).code == "key_revoked"
    assert gateway.get_spent_queries(key) == 2


def test_charge_of_another_replica_applies_to_the_next_request(gateway, key, replica):
    write_charge(replica, key, "elsewhere", 199)
    assert gateway.get_error(key, "Labels", build_query("linear", IMAGES)).code == "budget_spent"
    assert gateway.call_rpc(key, "Labels", build_query("linear", IMAGES[:1])).receipt.spent == 202


@pytest.mark.parametrize("image_count", [2, 100])
def test_top_up_applies_to_the_next_request(gateway, key, replica, image_count):
    gateway.call_rpc(key, "Labels", build_query("linear", toys.make_images(200)))
    add_key_budget(replica, key.name, image_count)
    receipt = gateway.call_rpc(key, "Labels", build_query("linear", toys.make_images(image_count))).receipt
    assert receipt.spent == receipt.budget == 202 + image_count


@pytest.mark.parametrize(("image_count", "expected_call_count"), [(64, 1), (65, 0)])
def test_used_request_id_wastes_at_most_one_small_computation(
    gateway, key, compute_labels, image_count, expected_call_count
):
    for _ in range(3):
        query = build_query("linear", toys.make_images(image_count), request_id="first")
        assert gateway.get_error(key, "Labels", query).code == "request_id_conflict"
    assert compute_labels.call_count == expected_call_count


def test_expired_cache_entry_is_not_used(gateway, key, replica, compute_labels, monkeypatch):
    monkeypatch.setattr(key_cache, "_TTL_SECONDS", 0)
    gateway.call_rpc(key, "Scores", build_query("linear", IMAGES))
    revoke_key(replica, key.name)
    assert gateway.get_error(key, "Labels", build_query("linear", IMAGES)).code == "key_revoked"
    assert not compute_labels.called

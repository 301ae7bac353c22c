"""A cancelled request stops, releases its reservation, and is not charged."""

from contextlib import closing

import grpc
import numpy as np
import pytest

from tests.support import toys
from tests.support.deployment import build_gradients_request, build_query, wait_until
from tests.support.gateway import RawSharedMemoryClient, build_cotangents
from zoogate import shared_memory
from zoogate.v1 import gateway_pb2 as pb
from zoogate.v1.gateway_pb2_grpc import GatewayStub

LONG_REQUEST_COST = 1024 * 1024


@pytest.fixture(scope="module")
def long_request(shared_server):
    """A request that would take many minutes."""
    model_name = shared_server.add_model("smoothed-for-cancellation", "zoo:linear", "smooth:passes=1000")
    cotangents = build_cotangents(np.ones((1, 1024, 4)))
    return build_gradients_request(model_name, toys.make_images(1), draws=1024, cotangents=cotangents)


def assert_cancelled_without_charge(server, client, key):
    events = wait_until(lambda: server.execute_sql("SELECT kind FROM tallies WHERE key = ?", key.name))
    assert events == [("CANCELLED",)]
    assert client.call_rpc("Labels", build_query("linear", toys.make_images(1))).receipt.spent == 1


def test_request_stops_at_its_deadline(shared_server, long_request):
    key = shared_server.create_key(budget=LONG_REQUEST_COST)
    client = shared_server.create_raw_client(key)
    client.call_rpc("GetUsage", pb.GetUsageRequest())  # Connect first, so that the deadline covers only the request.
    with pytest.raises(grpc.RpcError) as raised:
        GatewayStub(client.channel).Gradients(long_request, metadata=client.metadata, timeout=1)
    assert raised.value.code().name == "DEADLINE_EXCEEDED"
    assert_cancelled_without_charge(shared_server, client, key)


@pytest.mark.skipif(not shared_memory.SUPPORTED, reason="shared memory needs Linux")
def test_request_stops_when_its_shared_memory_client_disconnects(shared_server, long_request):
    key = shared_server.create_key(budget=LONG_REQUEST_COST)
    client = shared_server.create_raw_client(key)
    with closing(RawSharedMemoryClient(client)) as connection:
        connection.send_request("Gradients", long_request)
    assert_cancelled_without_charge(shared_server, client, key)

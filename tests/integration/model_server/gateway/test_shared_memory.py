"""Shared memory gives the same responses, charges and rejections as gRPC."""

import os
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from threading import Timer

import numpy as np
import pytest
from google.rpc import status_pb2

from attack_client import BadKey, BudgetSpent
from model_server.gateway.shared_memory import SharedMemoryServer
from model_server.ledger.keys import revoke_key
from tests.support import toys
from tests.support.deployment import build_gradients_request, build_query, wait_until
from tests.support.gateway import FAIL_CHARGES_SQL, RawSharedMemoryClient, serve_in_process
from zoogate import shared_memory
from zoogate.errors import InvalidInput, Unavailable
from zoogate.v1 import gateway_pb2 as pb

pytestmark = pytest.mark.skipif(not shared_memory.SUPPORTED, reason="shared memory needs Linux")

IMAGES = toys.make_images(3)


@pytest.fixture
def open_connection():
    """Return a function that opens a RawSharedMemoryClient until the test ends."""
    with ExitStack() as cleanup:
        yield lambda client, **options: cleanup.enter_context(closing(RawSharedMemoryClient(client, **options)))


def has_shared_memory(process):
    return "memfd:zoogate" in Path(f"/proc/{process.pid}/maps").read_text()


def test_request_over_shared_memory_can_be_retried_over_grpc(shared_server, open_connection):
    key = shared_server.create_key()
    client = shared_server.create_raw_client(key)
    connection = open_connection(client)
    assert connection.proof == connection.offer.proof
    request = build_gradients_request("noisy", IMAGES)
    kind, response_bytes = connection.call_rpc("Gradients", request)
    assert kind == connection.RESPONSE
    original = pb.GradientsResponse.FromString(response_bytes)
    retry = client.call_rpc("Gradients", request)
    assert original.logits == retry.logits
    assert connection.response_buffer[: IMAGES.nbytes] == retry.gradients.data
    assert original.receipt.spent == retry.receipt.spent == shared_server.get_spent_queries(key) == 3


@pytest.mark.parametrize(
    ("key_options", "method", "message"),
    [
        ({"budget": 2}, "Gradients", build_gradients_request("linear", IMAGES)),
        ({"access": "scores"}, "Gradients", build_gradients_request("linear", IMAGES)),
        ({"access": "label"}, "Scores", build_query("linear", IMAGES)),
        ({"models": "noisy"}, "Labels", build_query("linear", IMAGES)),
        ({}, "Labels", build_query("linear", IMAGES + 1)),
        ({}, "Scores", build_query("linear", IMAGES[:, :2])),
    ],
)
def test_rejection_matches_grpc_and_writes_nothing(shared_server, open_connection, key_options, method, message):
    key = shared_server.create_key(**key_options)
    client = shared_server.create_raw_client(key)
    connection = open_connection(client)
    kind, status_bytes = connection.call_rpc(method, message)
    assert kind == connection.REJECTION
    assert status_pb2.Status.FromString(status_bytes).message == str(client.get_error(method, message))
    assert shared_server.get_spent_queries(key) == 0
    assert not any(connection.response_buffer)


def test_gradient_is_not_written_if_its_charge_fails(isolated_server, open_connection):
    isolated_server.add_model("white-box", "zoo:linear")
    with serve_in_process(isolated_server):
        connection = open_connection(isolated_server.create_raw_client(isolated_server.create_key()))
        isolated_server.execute_sql(FAIL_CHARGES_SQL)
        kind, _ = connection.call_rpc("Gradients", build_gradients_request("white-box", IMAGES))
    assert kind == connection.REJECTION
    assert not any(connection.response_buffer)


def test_wrong_ticket_gets_no_memory(shared_server, open_connection):
    client = shared_server.create_raw_client(shared_server.create_key())
    assert open_connection(client, ticket=bytes(16)).descriptors == []


def test_client_cannot_shrink_the_memory(shared_server, open_connection):
    (descriptor,) = open_connection(shared_server.create_raw_client(shared_server.create_key())).descriptors
    with pytest.raises(PermissionError):
        os.ftruncate(descriptor, 0)


@pytest.mark.parametrize(("method_index", "length"), [(3, 0), (0, 2**31)])
def test_malformed_header_closes_only_its_connection(shared_server, open_connection, method_index, length):
    client = shared_server.create_raw_client(shared_server.create_key())
    connection = open_connection(client)
    connection.socket.sendall(struct.pack("<BI", method_index, length))
    assert connection.socket.recv(1) == b""
    kind, _ = open_connection(client).call_rpc("Labels", build_query("linear", IMAGES))
    assert kind == connection.RESPONSE


def test_python_client_falls_back_to_grpc_at_the_connection_limit(shared_server, open_connection):
    key = shared_server.create_key()
    client = shared_server.create_raw_client(key)
    for _ in range(64):
        open_connection(client)
    assert client.get_error("OpenLink", pb.OpenLinkRequest(size=1)).code == "concurrency_limit_exceeded"
    assert client.get_error("OpenLink", pb.OpenLinkRequest(size=2**26 + 1)).code == "size_out_of_range"
    with shared_server.connect(key) as gateway:
        np.testing.assert_allclose(gateway.model("linear").scores(IMAGES), toys.compute_logits(IMAGES), atol=1e-4)


def test_python_client_uses_shared_memory_unless_disabled_and_key_limits_apply(isolated_server, monkeypatch):
    isolated_server.start()
    for setting, expects_shared_memory in (("", True), ("0", False)):
        monkeypatch.setenv("ZOOGATE_SHARED_MEMORY", setting)
        key = isolated_server.create_key(budget=7)
        with isolated_server.connect(key) as gateway:
            model = gateway.model("linear")
            np.testing.assert_allclose(model.scores(IMAGES), toys.compute_logits(IMAGES), atol=1e-4)
            assert has_shared_memory(isolated_server.server) == expects_shared_memory
            with pytest.raises(BudgetSpent):
                model.labels(toys.make_images(5))
            revoke_key(isolated_server.ledger, key.name)
            with pytest.raises(BadKey) as raised:
                model.labels(IMAGES)
        assert raised.value.code == "key_revoked"
        assert isolated_server.get_spent_queries(key) == 3
        wait_until(lambda: not has_shared_memory(isolated_server.server))


def test_invalid_shared_memory_variable_is_rejected(shared_server, monkeypatch):
    monkeypatch.setenv("ZOOGATE_SHARED_MEMORY", "off")
    with pytest.raises(InvalidInput) as raised:
        shared_server.connect()
    assert raised.value.code == "invalid_shared_memory_setting"


def test_client_logs_a_lost_server_once_while_it_retries(isolated_server, caplog, monkeypatch):
    monkeypatch.setattr("attack_client.remote.backends.gateway.retry._MAX_DELAY_SECONDS", 0.1)
    with isolated_server.start().connect(patience=1) as gateway:
        model = gateway.model("linear")
        model.scores(IMAGES)
        isolated_server.stop(signal.SIGKILL)
        with pytest.raises(Unavailable):
            model.scores(IMAGES)
    (message,) = caplog.messages
    assert isolated_server.endpoint in message
    assert "1 s" in message


def test_threads_that_share_a_client_get_their_own_responses(shared_server):
    batches = [toys.make_images(1 + seed % 5, seed) for seed in range(200)]
    with shared_server.connect() as gateway, ThreadPoolExecutor(8) as executor:
        all_logits = list(executor.map(gateway.model("linear").scores, batches))
    for images, logits in zip(batches, all_logits, strict=True):
        np.testing.assert_allclose(logits, toys.compute_logits(images), atol=1e-4)


def test_stop_waits_for_a_thread_whose_socket_is_already_closed():
    closed_socket = socket.socket(socket.AF_UNIX)
    closed_socket.close()
    busy_thread = Timer(0.2, lambda: None)
    busy_thread.start()
    server = SharedMemoryServer(request_handler=None, service=None)
    server._threads_by_socket[closed_socket] = busy_thread  # The state just before a socket is unregistered.
    server.stop(timeout_seconds=10)
    assert not busy_thread.is_alive()

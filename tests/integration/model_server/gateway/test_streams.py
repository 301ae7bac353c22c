"""A request on a gRPC stream is handled as in a unary call, and an idle stream holds the server only briefly."""

import gc
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.request import ProxyHandler, build_opener

import grpc
import numpy as np
import pytest

from attack_client import BadKey, BudgetSpent, InvalidInput
from model_server.gateway import streams
from model_server.ledger.keys import add_key_budget, revoke_key
from tests.support import toys
from tests.support.deployment import build_gradients_request, build_query, wait_until
from tests.support.gateway import RawStream, build_cotangents, serve_in_process
from zoogate.limits import MAX_REQUESTS_PER_KEY

IMAGES = toys.make_images(2)
EXPECTED_LABELS = toys.compute_logits(IMAGES).argmax(axis=1).tolist()


@pytest.fixture(autouse=True)
def disable_shared_memory(monkeypatch):
    monkeypatch.setenv("ZOOGATE_SHARED_MEMORY", "0")


@pytest.fixture
def open_stream():
    with ExitStack() as cleanup:

        def open_raw_stream(client, method="Labels"):
            stream = RawStream(client, method)
            cleanup.callback(stream.close)
            return stream

        yield open_raw_stream


def get_entry_kinds(server, key):
    return [
        kind for (kind,) in server.execute_sql("SELECT kind FROM entries WHERE key = ? ORDER BY sequence", key.name)
    ]


@pytest.mark.parametrize(
    ("method", "build_request"),
    [("Labels", build_query), ("Scores", build_query), ("Gradients", build_gradients_request)],
)
def test_streamed_requests_are_answered_in_order_and_replay_as_unary_calls(
    shared_server, open_stream, method, build_request
):
    key = shared_server.create_key()
    client = shared_server.create_raw_client(key)
    requests = [build_request("noisy", toys.make_images(count)) for count in (1, 2, 3)]
    stream = open_stream(client, method)
    stream.send_requests(*requests, None)
    responses = list(stream.responses)
    assert [response.receipt.spent for response in responses] == [1, 3, 6]
    for request, response in zip(requests, responses, strict=True):
        replayed_response = client.call_rpc(method, request)
        response.receipt.CopyFrom(replayed_response.receipt)
        assert response == replayed_response
    assert get_entry_kinds(shared_server, key) == ["grant", *["charge"] * 3, *["replay"] * 3]


@pytest.mark.parametrize(
    "request_message",
    [build_query("absent", IMAGES), build_query("linear", IMAGES + 2), build_query("linear", toys.make_images(4))],
    ids=["model", "pixels", "budget"],
)
def test_rejection_ends_the_stream_with_the_status_of_the_unary_call(shared_server, open_stream, request_message):
    key = shared_server.create_key(budget=5)
    client = shared_server.create_raw_client(key)
    stream = open_stream(client)
    stream.send_requests(build_query("linear", IMAGES), request_message, build_query("linear", IMAGES))
    assert next(stream.responses).labels == EXPECTED_LABELS
    with pytest.raises(grpc.RpcError) as raised:
        next(stream.responses)
    status_name, _, message = client.get_rejection("Labels", request_message)
    assert (raised.value.code().name, raised.value.details()) == (status_name, message)
    assert shared_server.get_spent_queries(key) == 2


@pytest.mark.both_databases
def test_top_up_and_revocation_by_another_process_apply_to_the_next_request(isolated_server):
    key = isolated_server.create_key(budget=2)
    with isolated_server.start().connect(key) as gateway:
        model = gateway.model("linear")
        model.labels(IMAGES)
        add_key_budget(isolated_server.ledger, key.name, 4)
        model.labels(IMAGES)
        with pytest.raises(BudgetSpent):
            model.labels(toys.make_images(3))
        model.labels(IMAGES[:1])
        revoke_key(isolated_server.ledger, key.name)
        with pytest.raises(BadKey) as raised:
            model.labels(IMAGES[:1])
    assert raised.value.code == "key_revoked"
    assert get_entry_kinds(isolated_server, key) == ["grant", "charge", "top-up", "charge", "charge", "revoke"]


def test_python_client_sends_unary_calls_while_its_key_is_at_the_stream_limit(shared_server, open_stream):
    key = shared_server.create_key()
    client = shared_server.create_raw_client(key)
    open_streams = [open_stream(client) for _ in range(MAX_REQUESTS_PER_KEY + 1)]
    (rejected_stream,) = wait_until(lambda: [stream for stream in open_streams if stream.responses.done()])
    assert rejected_stream.responses.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    with shared_server.connect(key) as gateway:
        assert gateway.model("linear").labels(IMAGES).tolist() == EXPECTED_LABELS
    other_stream = open_stream(shared_server.create_raw_client(shared_server.create_key()))
    other_stream.send_requests(build_query("linear", IMAGES))
    assert next(other_stream.responses).labels == EXPECTED_LABELS


def test_idle_stream_is_ended_and_frees_its_permit(isolated_server, open_stream, monkeypatch):
    monkeypatch.setattr(streams, "IDLE_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr("model_server.gateway.admission.MAX_REQUESTS_PER_KEY", 1)
    key = isolated_server.create_key()
    with serve_in_process(isolated_server), isolated_server.connect(key) as gateway:
        model = gateway.model("linear")
        model.labels(IMAGES)
        client = isolated_server.create_raw_client(key)
        wait_until(lambda: open_stream(client).responses.code() == grpc.StatusCode.OK)
        assert model.labels(IMAGES).tolist() == EXPECTED_LABELS  # The server has ended this client's stream too.
    assert get_entry_kinds(isolated_server, key) == ["grant", "charge", "charge"]


@pytest.mark.new_interpreter
def test_sigterm_finishes_a_streamed_request_and_ends_idle_streams(isolated_server, open_stream):
    isolated_server.add_model("slow", toys.build_linear_model(), "smooth:passes=100")
    isolated_server.start("--metrics=127.0.0.1:0")
    metrics_url = next(line.split()[-1] for line in isolated_server.server.stdout if line.startswith("Metrics"))

    def read_metric(name):
        with build_opener(ProxyHandler({})).open(metrics_url) as response:
            return float(re.search(rf"^{re.escape(name)} (.*)", response.read().decode(), re.MULTILINE)[1])

    client = isolated_server.create_raw_client(isolated_server.create_key())
    idle_stream, busy_stream = open_stream(client), open_stream(client, "Gradients")
    idle_stream.send_requests(build_query("linear", IMAGES))
    next(idle_stream.responses)
    assert read_metric('zoogate_call_seconds_count{call="Labels"}') == 1
    assert read_metric("zoogate_calls_under_way") == 0
    busy_stream.send_requests(build_gradients_request("slow", IMAGES))  # It first waits for the import of torch.
    wait_until(lambda: read_metric("zoogate_calls_under_way") == 1)
    isolated_server.server.send_signal(signal.SIGTERM)
    assert [response.receipt.spent for response in busy_stream.responses] == [4]
    assert list(idle_stream.responses) == []
    assert isolated_server.server.wait(60) == 0
    assert "Traceback" not in isolated_server.log


@pytest.mark.parametrize("is_deadline", [True, False], ids=["deadline", "python-client-interrupted"])
def test_streamed_request_is_cancelled_without_a_charge(shared_server, is_deadline):
    model_name = shared_server.add_model(f"smoothed-stream-{int(is_deadline)}", "zoo:linear", "smooth:passes=1000")
    key = shared_server.create_key()
    cotangents = np.ones((1, 1024, 4))  # With 1,024 draws, the request would take many minutes.
    with shared_server.connect(key) as gateway:
        model = gateway.model(model_name)
        if is_deadline:
            stream = RawStream(shared_server.create_raw_client(key), "Gradients", timeout=1)
            request = build_gradients_request(
                model_name, IMAGES[:1], draws=1024, cotangents=build_cotangents(cotangents)
            )
            stream.send_requests(request, None)
            assert stream.responses.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        else:
            previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
            with ThreadPoolExecutor() as executor, pytest.raises(KeyboardInterrupt):
                executor.submit(lambda: (time.sleep(0.5), signal.raise_signal(signal.SIGUSR1)))
                model.gradient(IMAGES[:1], cotangents=cotangents, draws=1024)
            signal.signal(signal.SIGUSR1, previous_handler)
        events = wait_until(lambda: shared_server.execute_sql("SELECT kind FROM tallies WHERE key = ?", key.name))
        assert events == [("CANCELLED",)]
        gateway.model("linear").gradient(IMAGES, [0, 0])
    assert shared_server.get_spent_queries(key) == 2


def test_closed_streams_do_not_count_against_their_connection(isolated_server, monkeypatch):
    """gRPC refuses a connection's new calls while 128 of its calls, closed ones included, are still allocated."""
    monkeypatch.setattr("attack_client.remote.backends.gateway.streams._MAX_AGE_SECONDS", 0)
    key = isolated_server.create_key()
    gc.disable()  # A busy server can run for minutes without a full collection.
    try:
        with serve_in_process(isolated_server), isolated_server.connect(key, patience=0) as gateway:
            model = gateway.model("linear")
            for _ in range(150):
                model.labels(IMAGES)  # The client cancels this stream, and the server ends the next.
                with pytest.raises(InvalidInput):
                    model.labels(IMAGES + 2)
    finally:
        gc.enable()
    assert isolated_server.get_spent_queries(key) == 300

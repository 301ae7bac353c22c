"""The client's gRPC streams, observed and broken by a proxy in front of a real server."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import grpc
import numpy as np
import pytest

from attack_client import BudgetSpent, Unavailable, connect
from attack_client.remote.backends.gateway import streams
from tests.support import toys
from tests.support.deployment import wait_until

IMAGES = toys.make_images(2)


class Proxy(grpc.GenericRpcHandler):
    """Forwards every request as a unary call, and records the calls that it receives."""

    def __init__(self, client):
        self.client = client
        self.methods = []
        self.open_stream_count = 0
        self.has_streams = True
        self.may_respond = Event()
        self.may_respond.set()
        self.failure_code = None  # If set, a stream ends with it after forwarding a request, without the response.

    def service(self, handler_call_details):
        method = handler_call_details.method.rpartition("/")[2]
        self.methods.append(method)
        call = self.client.channel.unary_unary(handler_call_details.method.replace("/Stream", "/"))

        def forward_stream(requests, context):
            self.open_stream_count += 1
            try:
                for request in requests:
                    response = call(request, metadata=self.client.metadata)
                    self.may_respond.wait(60)
                    if self.failure_code:
                        context.abort(self.failure_code, "The proxy dropped the response.")
                    yield response
            finally:
                self.open_stream_count -= 1

        if method.startswith("Stream"):
            return grpc.stream_stream_rpc_method_handler(forward_stream) if self.has_streams else None
        return grpc.unary_unary_rpc_method_handler(lambda request, _: call(request, metadata=self.client.metadata))


@pytest.fixture
def key(shared_server):
    return shared_server.create_key()


@pytest.fixture
def proxy(shared_server, key):
    return Proxy(shared_server.create_raw_client(key))


@pytest.fixture
def model(proxy, key, monkeypatch):
    monkeypatch.setenv("ZOOGATE_SHARED_MEMORY", "0")
    monkeypatch.setattr(streams, "_MAX_AGE_SECONDS", 60)
    monkeypatch.setattr(streams, "_RETRY_SECONDS", 60)
    server = grpc.server(ThreadPoolExecutor(16), [proxy])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with connect(f"127.0.0.1:{port}", key) as gateway:
        model = gateway.model("linear")
        proxy.methods.clear()
        yield model
    server.stop(0).wait()


def assert_correct_scores(model, images=IMAGES):
    np.testing.assert_allclose(model.scores(images), toys.compute_logits(images), atol=1e-4)


def test_sequential_queries_share_one_stream_for_each_method(model, proxy):
    for _ in range(3):
        assert_correct_scores(model)
        model.labels(IMAGES)
        model.gradient(IMAGES, [0, 1])
    assert proxy.methods == ["StreamScores", "StreamLabels", "StreamGradients"]


def test_concurrent_queries_get_their_own_responses(model):
    batches = [toys.make_images(2, seed=seed) for seed in range(4)]
    receivers = [model.start_scores(images) for images in batches]
    for images, receive_scores in reversed(list(zip(batches, receivers, strict=True))):
        np.testing.assert_allclose(receive_scores(), toys.compute_logits(images), atol=1e-4)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda images: assert_correct_scores(model, images), batches * 10))


def test_old_stream_is_closed_and_replaced(model, proxy, monkeypatch):
    monkeypatch.setattr(streams, "_MAX_AGE_SECONDS", 0)
    for _ in range(3):
        assert_correct_scores(model)
    assert proxy.methods == ["StreamScores"] * 3
    wait_until(lambda: proxy.open_stream_count == 1)


def test_server_without_streams_gets_unary_calls(model, proxy, shared_server, key):
    proxy.has_streams = False
    assert_correct_scores(model)
    assert_correct_scores(model)
    assert proxy.methods == ["StreamScores", "Scores", "Scores"]
    assert shared_server.get_spent_queries(key) == 4


@pytest.mark.parametrize("code", [grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL])
def test_request_whose_stream_breaks_after_the_charge_is_replayed(model, proxy, shared_server, key, code):
    assert_correct_scores(model)
    proxy.failure_code = code
    assert_correct_scores(model)
    entries = shared_server.execute_sql("SELECT kind FROM entries WHERE key = ? ORDER BY sequence", key.name)
    assert entries == [("grant",), ("charge",), ("charge",), ("replay",)]


def test_rejection_is_raised_each_time_its_result_is_requested(shared_server, monkeypatch):
    monkeypatch.setenv("ZOOGATE_SHARED_MEMORY", "0")
    with shared_server.connect(shared_server.create_key(budget=1)) as gateway:
        receive_labels = gateway.model("linear").start_labels(IMAGES)
        for _ in range(2):
            with pytest.raises(BudgetSpent):
                receive_labels()


def test_closing_the_connection_ends_its_streams_and_wakes_a_waiting_caller(model, proxy):
    assert_correct_scores(model)
    proxy.may_respond.clear()
    with ThreadPoolExecutor() as executor:
        labels_future = executor.submit(model.labels, IMAGES)
        wait_until(lambda: proxy.open_stream_count == 2)
        model.gateway.close()
        error = labels_future.exception(timeout=60)
    proxy.may_respond.set()
    assert (type(error), error.code) == (Unavailable, "connection_closed")
    wait_until(lambda: proxy.open_stream_count == 0)


def test_untested_grpcio_version_uses_unary_calls_and_only_public_api(shared_server, proxy, model, key):
    script = (
        "import grpc, sys; grpc.__version__ = '1.860.0'; import numpy, attack_client;"
        "attack_client.connect().model('linear').scores(numpy.zeros((1, 3, 8, 8), 'f'));"
        "print([name for name in sys.modules if name.endswith('stream_call')])"
    )
    environment = {"ZOOGATE_ENDPOINT": model.gateway.endpoint}
    process = shared_server.spawn_program("python", "-c", script, key=key, environment=environment)
    assert process.communicate(timeout=60) == ("[]\n", "")
    assert proxy.methods == ["GetUsage", "DescribeModel", "Scores"]


def test_constraints_pin_a_grpcio_version_that_uses_streams():
    constraints = (Path(__file__).parents[4] / "constraints.txt").read_text()
    assert streams.supports_streams(re.search(r"^grpcio==(\S+)", constraints, re.MULTILINE)[1])


def test_process_exits_cleanly_with_open_streams(shared_server, key):
    script = (
        "import numpy, attack_client; model = attack_client.connect().model('linear');"
        "images = numpy.zeros((1, 3, 8, 8), 'f'); model.scores(images); receive_labels = model.start_labels(images)"
    )
    environment = {"ZOOGATE_SHARED_MEMORY": "0"}
    process = shared_server.spawn_program("python", "-c", script, key=key, environment=environment)
    assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == 0

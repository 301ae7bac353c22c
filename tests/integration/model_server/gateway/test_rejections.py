"""Invalid requests over gRPC. The unit tests cover each validation rule."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_status import rpc_status
from hypothesis import given
from hypothesis import strategies as st

from tests.support import toys
from tests.support.deployment import build_gradients_request, build_query
from zoogate.tensors import unpack_tensor

IMAGES = toys.make_images(2)


@pytest.fixture(scope="module")
def key(shared_server):
    return shared_server.create_key()


@pytest.fixture(scope="module")
def client(shared_server, key):
    return shared_server.create_raw_client(key)


def test_status_carries_the_code_parameter_and_value(client):
    request = build_gradients_request("linear", IMAGES, draws=1025)
    assert client.get_rejection("Gradients", request)[:2] == ("INVALID_ARGUMENT", "INVALID_INPUT")
    error = client.get_error("Gradients", request)
    assert (error.code, error.parameter, error.value) == ("too_many_draws", "draws", 1025)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 255)), min_size=1, max_size=4), st.integers(0, 1500))
def test_corrupt_message_is_a_client_error(client, byte_changes, length):
    request_bytes = bytearray(build_query("linear", IMAGES, request_id="corrupt").SerializeToString())
    for offset, value in byte_changes:
        request_bytes[offset] = value
    call_scores = client.channel.unary_unary("/zoogate.v1.Gateway/Scores")
    with pytest.raises(grpc.RpcError) as raised:
        call_scores(bytes(request_bytes[:length]), metadata=client.metadata)
    assert raised.value.code().name in ("INVALID_ARGUMENT", "NOT_FOUND")
    assert rpc_status.from_call(raised.value).details


def test_message_over_the_size_limit_is_rejected(shared_server, key, client):
    # `client` has the same limit as the server, so it would not send the message.
    with grpc.insecure_channel(shared_server.endpoint, [("grpc.enable_http_proxy", 0)]) as channel:
        call_labels = channel.unary_unary("/zoogate.v1.Gateway/Labels")
        with pytest.raises(grpc.RpcError) as raised:
            call_labels(bytes(66 * 2**20), metadata=client.metadata)
    assert raised.value.code().name == "RESOURCE_EXHAUSTED"
    assert shared_server.get_spent_queries(key) == 0


def test_invalid_requests_do_not_affect_concurrent_valid_ones(shared_server, client):
    valid_client = shared_server.create_raw_client(shared_server.create_key())
    images = toys.make_images(60)

    def send_invalid_then_valid_request(image):
        client.get_rejection("Scores", build_query("linear", IMAGES * np.nan))
        response = valid_client.call_rpc("Scores", build_query("linear", image[None]))
        return unpack_tensor(response.logits, "logits")[0]

    with ThreadPoolExecutor(12) as executor:
        logits = list(executor.map(send_invalid_then_valid_request, images))
    np.testing.assert_allclose(logits, toys.compute_logits(images), atol=1e-4)

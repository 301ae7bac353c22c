"""The gradient modes of a real server: which keys may use them, their gradients, their cost and their retries."""

from contextlib import closing

import numpy as np
import pytest
from blake3 import blake3

from tests.support import toys
from tests.support.deployment import build_gradients_request
from tests.support.gateway import RawSharedMemoryClient, build_cotangents, run_server_command
from zoogate import shared_memory
from zoogate.tensors import unpack_tensor
from zoogate.v1 import gateway_pb2 as pb

SMOOTHED = pb.GRADIENT_MODE_SMOOTHED
UNDEFENDED = pb.GRADIENT_MODE_UNDEFENDED
IMAGES = toys.make_images(3)
FIRST_LOGIT = build_cotangents(np.tile([1, 0, 0, 0], (3, 1, 1)))


@pytest.fixture(scope="module")
def server(shared_server):
    """`rounding` is the linear model behind Round. `resized` is `unresized` behind a defense."""
    shared_server.add_model("unresized", toys.build_linear_model(W=2 * toys.make_weights()))
    shared_server.add_model("resized", "zoo:unresized", "resize-pad")
    return shared_server


def build_first_logit_request(model_name, mode=pb.GRADIENT_MODE_DEFAULT, **query_fields):
    query_fields["seeds"] = [1, 2, 3]
    return build_gradients_request(model_name, IMAGES, query_fields=query_fields, cotangents=FIRST_LOGIT, mode=mode)


def compute_relative_error(gradients, expected_gradient):
    errors = np.linalg.norm(gradients.reshape(len(IMAGES), -1) - expected_gradient, axis=1)
    return errors.max() / np.linalg.norm(expected_gradient)


def describe_model(client, name):
    """Return the model's metadata, after checking that ListModels then publishes the same modes and operators."""
    metadata = client.call_rpc("DescribeModel", pb.DescribeModelRequest(name=name))
    (listed,) = (model for model in client.call_rpc("ListModels", pb.ListModelsRequest()).models if model.name == name)
    assert (listed.gradient_modes, listed.masking_operators) == (metadata.gradient_modes, metadata.masking_operators)
    return metadata


@pytest.mark.parametrize(
    ("model_name", "mode", "weight_scale"), [("rounding", SMOOTHED, 1), ("resized", UNDEFENDED, 2)]
)
@pytest.mark.parametrize("transport", ["grpc", "shared memory"])
def test_mode_changes_the_gradient_but_not_the_logits_or_the_cost(server, model_name, mode, weight_scale, transport):
    client = server.create_raw_client(server.create_key())
    assert describe_model(client, model_name).gradient_modes == [mode]
    default_response = client.call_rpc("Gradients", build_first_logit_request(model_name))
    request = build_first_logit_request(model_name, mode)
    if transport == "grpc":
        response = client.call_rpc("Gradients", request)
        gradients = unpack_tensor(response.gradients, "gradients")
    elif shared_memory.SUPPORTED:
        with closing(RawSharedMemoryClient(client)) as connection:
            response = pb.GradientsResponse.FromString(connection.call_rpc("Gradients", request)[1])
            gradients = np.frombuffer(connection.response_buffer, np.float32, IMAGES.size)
    else:
        pytest.skip("shared memory needs Linux")
    expected_gradient = weight_scale * toys.make_weights()[:, 0]
    assert compute_relative_error(gradients, expected_gradient) < 0.05
    assert compute_relative_error(unpack_tensor(default_response.gradients, "gradients"), expected_gradient) > 0.2
    assert response.logits == default_response.logits
    assert (default_response.receipt.spent, response.receipt.spent) == (3, 6)


@pytest.mark.parametrize(("model_name", "mode"), [("rounding", SMOOTHED), ("resized", UNDEFENDED), ("linear", 7)])
def test_scores_key_learns_nothing_about_the_modes(server, model_name, mode):
    describe_model(server.create_raw_client(server.create_key()), model_name)  # The server has now analyzed the model.
    client = server.create_raw_client(server.create_key(access="scores"))
    metadata = describe_model(client, model_name)
    assert (metadata.gradient_modes, metadata.masking_operators) == ([], [])
    assert client.get_error("Gradients", build_gradients_request(model_name, IMAGES, mode=mode)).code == "access_denied"


def test_gradient_key_sees_the_masking_operators(server):
    client = server.create_raw_client(server.create_key())
    (operator,) = describe_model(client, "rounding").masking_operators
    assert "Round" in operator
    metadata = describe_model(client, "linear")
    assert (metadata.gradient_modes, metadata.masking_operators) == ([], [])


@pytest.mark.parametrize(
    ("mode", "expected_code"),
    [(SMOOTHED, "gradient_mode_not_offered"), (UNDEFENDED, "gradient_mode_not_offered"), (7, "unknown_gradient_mode")],
)
def test_mode_that_the_model_does_not_offer_is_rejected(server, mode, expected_code):
    key = server.create_key()
    error = server.create_raw_client(key).get_error("Gradients", build_first_logit_request("linear", mode))
    assert (error.status, error.code, error.parameter, error.value) == ("INVALID_ARGUMENT", expected_code, "mode", mode)
    assert server.get_spent_queries(key) == 0


def test_undefended_mode_needs_gradient_access_to_a_served_base(server):
    def assert_denied(key):
        client = server.create_raw_client(key)
        assert describe_model(client, "guarded").gradient_modes == []
        error = client.get_error("Gradients", build_first_logit_request("guarded", UNDEFENDED))
        assert (error.status, error.code) == ("PERMISSION_DENIED", "undefended_base_denied")
        assert server.get_spent_queries(key) == 0

    server.add_model("guarded-base", toys.build_linear_model(W=3 * toys.make_weights()))
    server.add_model("guarded-scores", "zoo:guarded-base", expose="scores")
    server.add_model("guarded", "zoo:guarded-base", "noise")
    server.add_model("guarded-sibling", "zoo:guarded-base", "resize-pad")
    assert_denied(server.create_key(models="guarded,guarded-scores,guarded-sibling,linear"))

    key = server.create_key(models="guarded*")
    assert describe_model(server.create_raw_client(key), "guarded").gradient_modes == [UNDEFENDED]
    run_server_command(server, "remove", "guarded-base")
    assert_denied(key)


def test_retry_is_idempotent_only_in_the_same_mode(server):
    key = server.create_key()
    client = server.create_raw_client(key)
    for original_mode, other_mode in ((SMOOTHED, pb.GRADIENT_MODE_DEFAULT), (pb.GRADIENT_MODE_DEFAULT, SMOOTHED)):
        request = build_gradients_request("rounding", IMAGES, mode=original_mode)
        assert client.call_rpc("Gradients", request).gradients == client.call_rpc("Gradients", request).gradients
        request.mode = other_mode
        assert client.get_error("Gradients", request).code == "request_id_conflict"
    assert server.get_spent_queries(key) == 6


def test_digest_includes_the_mode_only_if_it_is_not_the_default(server):
    key = server.create_key()
    client = server.create_raw_client(key)
    for mode in (pb.GRADIENT_MODE_DEFAULT, SMOOTHED):
        client.call_rpc("Gradients", build_first_logit_request("rounding", mode))
    prefix = b'["gradient","rounding","float32",[3,3,8,8],"",[],[1,2,3]]' + IMAGES.tobytes()
    expected_digests = [
        (blake3(prefix + options + FIRST_LOGIT.data).hexdigest(),)
        for options in (b'["cotangents",1,1,false]', b'["cotangents",1,1,false,1]')
    ]
    select_digests = "SELECT digest FROM entries WHERE key = ? AND kind = 'charge' ORDER BY sequence"
    assert server.execute_sql(select_digests, key.name) == expected_digests

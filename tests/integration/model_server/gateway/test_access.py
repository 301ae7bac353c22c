"""What each key may see over gRPC, and that changes to keys and models reach a running server."""

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from attack_client import BadKey, NotFound
from tests.support import toys
from tests.support.deployment import build_gradients_request, build_query
from tests.support.gateway import GATEWAY_METHODS, run_server_command
from zoogate.v1 import gateway_pb2 as pb

IMAGES = toys.make_images(2)


def build_requests(model_name):
    """Return a valid request for each method. The queries share an id, so that a retry cannot bypass a check."""
    return {
        "ListModels": pb.ListModelsRequest(),
        "DescribeModel": pb.DescribeModelRequest(name=model_name),
        "Labels": build_query(model_name, IMAGES, request_id="same"),
        "Scores": build_query(model_name, IMAGES, request_id="same"),
        "Gradients": build_gradients_request(model_name, IMAGES, query_fields={"request_id": "same"}),
        "StreamLabels": build_query(model_name, IMAGES, request_id="same"),
        "StreamScores": build_query(model_name, IMAGES, request_id="same"),
        "StreamGradients": build_gradients_request(model_name, IMAGES, query_fields={"request_id": "same"}),
        "GetUsage": pb.GetUsageRequest(),
        "ListEntries": pb.ListEntriesRequest(),
        "OpenLink": pb.OpenLinkRequest(size=1024),
        "GetChallenge": pb.GetChallengeRequest(),
        "Submit": build_query(model_name, IMAGES, request_id="same", samples=[0, 1]),
    }


def list_message_types(message):
    """Yield the type name of `message`, and of every message inside it."""
    yield message.DESCRIPTOR.name
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from list_message_types(child)


@pytest.mark.parametrize("limited_by", ["key", "model"])
def test_label_access_gets_no_scores_from_any_method(shared_server, limited_by):
    if limited_by == "key":
        key = shared_server.create_key(access="label")
        model_name = "noisy"
    else:
        key = shared_server.create_key(access="gradient")
        model_name = shared_server.add_model("label-only", "zoo:noisy", expose="label")
    client = shared_server.create_raw_client(key)
    requests = build_requests(model_name)
    for method in GATEWAY_METHODS:
        if method.removeprefix("Stream") in ("Scores", "Gradients", "GetChallenge", "Submit"):
            assert client.get_rejection(method, requests[method])[:2] == ("PERMISSION_DENIED", "ACCESS_DENIED")
        else:
            assert "Tensor" not in list_message_types(client.call_rpc(method, requests[method]))
    metadata = client.call_rpc("DescribeModel", requests["DescribeModel"])
    assert (metadata.access, metadata.random) == (pb.ACCESS_LABEL, True)
    assert "noise" not in str(metadata)
    assert shared_server.get_spent_queries(key) == 2


def test_scores_access_gets_no_gradients(shared_server):
    client = shared_server.create_raw_client(shared_server.create_key(access="scores"))
    assert client.call_rpc("Scores", build_query("linear", IMAGES)).logits.shape == [2, 4]
    assert client.get_error("Gradients", build_gradients_request("linear", IMAGES)).code == "access_denied"


@pytest.mark.parametrize("metadata", [[], [("authorization", "Bearer zg_wrong")], [("authorization", "Basic abc")]])
def test_every_method_needs_a_valid_token(shared_server, metadata):
    client = shared_server.create_raw_client("")
    client.metadata = metadata
    for method, request in build_requests("linear").items():
        assert client.get_rejection(method, request)[:2] == ("UNAUTHENTICATED", "BAD_KEY")


def test_forbidden_model_is_indistinguishable_from_a_missing_one(shared_server):
    client = shared_server.create_raw_client(shared_server.create_key(models="two-*,three-*"))
    forbidden_error = client.get_error("Labels", build_query("linear", IMAGES))
    missing_error = client.get_error("Labels", build_query("absent", IMAGES))
    assert str(forbidden_error.to_dict()).replace("linear", "absent") == str(missing_error.to_dict())
    models = client.call_rpc("ListModels", pb.ListModelsRequest()).models
    assert [model.name for model in models] == ["three-classes", "two-classes"]


def test_model_name_is_not_a_path(shared_server):
    client = shared_server.create_raw_client(shared_server.create_key())
    assert client.get_error("Labels", build_query("../entries/linear", IMAGES)).code == "model_not_found"


def test_changes_to_models_and_keys_reach_a_running_server(shared_server):
    token = run_server_command(shared_server, "keys", "create", "late", "--budget=10").stdout
    assert token == token.strip() + "\n"
    with shared_server.connect(token) as gateway:
        run_server_command(shared_server, "add", "late", shared_server.directory / "linear.onnx")
        model = gateway.model("late")
        assert model.description.access == "label"
        assert np.array_equal(model.labels(IMAGES), toys.compute_logits(IMAGES).argmax(axis=1))

        run_server_command(shared_server, "remove", "late")
        with pytest.raises(NotFound) as raised:
            model.labels(IMAGES)
        assert raised.value.code == "model_not_found"

        shared_server.add_model("late", toys.build_linear_model(W=-toys.make_weights()))
        with pytest.raises(NotFound) as raised:
            model.labels(IMAGES)
        assert raised.value.code == "model_replaced"

        run_server_command(shared_server, "keys", "revoke", "late")
        with pytest.raises(BadKey) as raised:
            gateway.model("linear")
        assert raised.value.code == "key_revoked"


def test_token_is_not_stored_and_only_the_owner_can_read_the_ledger(shared_server):
    key = shared_server.create_key()
    shared_server.create_raw_client(key).call_rpc("Labels", build_query("linear", IMAGES))
    ledger_files = list(shared_server.home.path.glob("ledger.sqlite*"))  # The database, its WAL and the WAL's index.
    for path in (shared_server.directory / "server.log", *ledger_files):
        assert key.encode() not in path.read_bytes()
    private_paths = [shared_server.home.path, shared_server.home.secret_file, *ledger_files]
    assert [path.stat().st_mode & 0o777 for path in private_paths] == [0o700, 0o600, 0o600, 0o600, 0o600]


def test_health_and_reflection_need_no_key(shared_server):
    channel = shared_server.create_raw_client("").channel
    for service in ("", "zoogate.v1.Gateway"):
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert response.status == health_pb2.HealthCheckResponse.SERVING
    proto_file = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol("zoogate.v1.Gateway")
    assert [method.name for method in proto_file.service[0].method] == list(build_requests("linear"))

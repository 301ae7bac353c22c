"""Output policies on models and keys, by every call of the gateway."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from model_server.ledger.verification import verify_ledger
from tests.support import toys
from tests.support.deployment import build_gradients_request, build_query
from tests.support.gateway import InProcessGateway, build_cotangents, run_server_command
from zoogate.open_inference import read_tensor, write_tensor
from zoogate.output_policy import OutputPolicy
from zoogate.tensors import unpack_tensor
from zoogate.v1 import gateway_pb2 as pb
from zoogate.v1 import open_inference_pb2 as oip

IMAGES = toys.make_images(300)
LOGITS = toys.compute_logits(IMAGES)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with closing(InProcessGateway(tmp_path_factory.mktemp("policies"))) as gateway:
        gateway.add_model("linear", toys.build_linear_model())
        run_server_command(gateway, "add", "top3", "zoo:linear", "--expose=gradient", "--top-k=3", "--decimals=1")
        gateway.add_model("wrapper", "zoo:top3")
        gateway.add_model("defended", "zoo:linear", "bit-depth")
        yield gateway


def compute_expected_probabilities(top_k, decimals):
    probabilities = softmax(LOGITS, axis=1)
    is_listed = probabilities >= np.sort(probabilities, axis=1)[:, [-top_k]]
    return np.where(is_listed, probabilities, 0).round(decimals)


def describe_model(gateway, key, name):
    return gateway.call_rpc(key, "DescribeModel", pb.DescribeModelRequest(name=name))


@pytest.mark.parametrize(
    ("model", "key_policy", "expected"),
    [
        ("top3", OutputPolicy(), (3, 1)),
        ("wrapper", OutputPolicy(), (3, 1)),
        ("top3", OutputPolicy(2, 4), (2, 1)),
        ("top3", OutputPolicy(4), (3, 1)),
        ("linear", OutputPolicy(1, 2), (1, 2)),
    ],
)
def test_the_stricter_policy_is_published_and_applied(gateway, model, key_policy, expected):
    key = gateway.create_key(output_policy=key_policy)
    metadata = describe_model(gateway, key, model)
    assert (metadata.top_k, metadata.decimals, metadata.access) == (*expected, pb.ACCESS_SCORES)
    query = build_query(model, IMAGES, fingerprint=metadata.fingerprint)
    scores, replayed_scores = (unpack_tensor(gateway.call_rpc(key, "Scores", query).logits, "") for _ in range(2))
    np.testing.assert_allclose(np.exp(scores), compute_expected_probabilities(*expected), atol=1e-6)
    assert scores.tobytes() == replayed_scores.tobytes()
    assert (scores.argmax(axis=1) == LOGITS.argmax(axis=1)).all()


def test_open_inference_gives_the_same_scores_and_the_unrounded_label(gateway):
    request = oip.ModelInferRequest(model_name="top3")
    write_tensor(IMAGES, request.inputs.add(name="images"), request.raw_input_contents)
    response = gateway.call_rpc(gateway.create_key(), "ModelInfer", request)
    outputs = zip(response.outputs, response.raw_output_contents, strict=True)
    labels, scores = (read_tensor(tensor, [content]) for tensor, content in outputs)
    expected = compute_expected_probabilities(3, 1)
    np.testing.assert_allclose(np.exp(scores), expected, atol=1e-6)
    assert (labels == LOGITS.argmax(axis=1)).all()
    assert (labels != expected.argmax(axis=1)).any()  # Rounding has tied some rows.


@pytest.mark.parametrize(("model", "key_policy"), [("wrapper", OutputPolicy()), ("linear", OutputPolicy(decimals=6))])
def test_a_policy_excludes_gradients_and_seeds(gateway, model, key_policy):
    key = gateway.create_key(access="gradient", output_policy=key_policy)
    images = IMAGES[:1]
    requests = [
        ("Gradients", build_gradients_request(model, images)),
        ("Gradients", build_gradients_request(model, images, cotangents=build_cotangents(np.ones((1, 1, 4))))),
        ("Scores", build_query(model, images, seeds=[1])),
    ]
    assert [gateway.get_error(key, *request).reason for request in requests] == ["ACCESS_DENIED"] * 3


def test_a_base_with_a_policy_does_not_unlock_undefended_gradients(gateway):
    request = build_gradients_request("defended", IMAGES[:1], mode=pb.GRADIENT_MODE_UNDEFENDED)
    key = gateway.create_key(models="defended,wrapper")
    assert gateway.get_error(key, "Gradients", request).code == "undefended_base_denied"
    assert gateway.call_rpc(gateway.create_key(models="defended,linear"), "Gradients", request).gradients.data


def test_only_a_stricter_policy_changes_the_fingerprint(gateway):
    def get_fingerprint(model, *limits):
        return describe_model(gateway, gateway.create_key(output_policy=OutputPolicy(*limits)), model).fingerprint

    gateway.add_model("plain", "zoo:linear")
    assert get_fingerprint("top3") == get_fingerprint("top3", 4, 2)
    cases = [("plain",), ("top3",), ("top3", 2), ("top3", 1), ("top3", None, 0)]
    assert len({get_fingerprint(*case) for case in cases}) == len(cases)
    assert not describe_model(gateway, gateway.create_key(), "plain").HasField("decimals")


def test_the_source_is_published_without_directories_or_hidden_models(gateway):
    assert describe_model(gateway, gateway.create_key(), "linear").source == "linear.onnx"
    assert describe_model(gateway, gateway.create_key(), "defended").source == "zoo:linear"
    assert describe_model(gateway, gateway.create_key(models="defended"), "defended").source == ""
    assert describe_model(gateway, gateway.create_key(), "top3").source == ""


def test_robustbench_source_is_published_with_its_dataset_and_threat_model(gateway):
    source = "robustbench:cifar10/L2/Rice2020Overfitting"
    gateway.zoo.add_entry(replace(gateway.zoo.get_entry("linear"), name="robust", source=source), [])
    assert describe_model(gateway, gateway.create_key(), "robust").source == source


def test_a_key_policy_is_signed_in_its_grant(isolated_gateway):
    run_server_command(isolated_gateway, "keys", "create", "a", "--budget=1", "--access=scores", "--decimals=0")
    assert "0 decimals" in run_server_command(isolated_gateway, "keys", "list").stdout
    assert not verify_ledger(isolated_gateway.ledger).problems
    isolated_gateway.execute_sql("UPDATE keys SET decimals = NULL")
    assert [problem.code for problem in verify_ledger(isolated_gateway.ledger).problems] == ["key_edited"]


@pytest.mark.parametrize("command", [("add", "new", "zoo:linear"), ("keys", "create", "new", "--budget=1")])
def test_commands_reject_an_invalid_policy(gateway, command):
    error = run_server_command(gateway, *command, "--top-k=0", expected_status=2).error
    assert (error.code, error.parameter) == ("invalid_output_policy", "--top-k")

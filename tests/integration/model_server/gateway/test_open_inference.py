"""Triton's client against the gateway's Open Inference Protocol service."""

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.support import toys
from zoogate.receipts import Receipt

IMAGES = toys.make_images(5)


@pytest.fixture
def client(shared_server):
    with triton.InferenceServerClient(shared_server.endpoint) as client:
        yield client


def build_headers(token):
    return {"authorization": f"Bearer {token}"}


def run_inference(client, token, images=IMAGES, **options):
    tensor = triton.InferInput("images", images.shape, "UINT8" if images.dtype == np.uint8 else "FP32")
    return client.infer("linear", [tensor.set_data_from_numpy(images)], headers=build_headers(token), **options)


def test_responses_are_charged_and_signed_and_a_retry_is_free(shared_server, client):
    key = shared_server.create_key(access="scores")
    original = run_inference(client, key, request_id="one", parameters={"run": "triton"})
    retry = run_inference(client, key, request_id="one", parameters={"run": "triton"})
    np.testing.assert_allclose(retry.as_numpy("logits"), toys.compute_logits(IMAGES), atol=1e-4)
    uint8_images = np.rint(255 * IMAGES).astype(np.uint8)
    labels_result = run_inference(client, key, uint8_images, outputs=[triton.InferRequestedOutput("labels")])
    assert labels_result.as_numpy("labels").tolist() == toys.compute_logits(IMAGES).argmax(axis=1).tolist()
    select_charges = "SELECT access, run, count FROM entries WHERE key = ? AND kind = 'charge'"
    assert sorted(shared_server.execute_sql(select_charges, key.name)) == [("label", "", 5), ("scores", "triton", 5)]
    parameters = original.get_response().parameters
    receipt = Receipt(**{name: value.string_param or value.int64_param for name, value in parameters.items()})
    assert receipt.verify_signature(shared_server.ledger.public_key).spent == 5


def test_server_status_needs_no_key(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    metadata = client.get_server_metadata()
    assert (metadata.name, metadata.extensions) == ("zoogate", ["model_configuration"])


def test_model_permissions_access_level_and_budget_are_enforced(shared_server, client):
    key = shared_server.create_key(budget=7, access="label", models="linear")
    headers = build_headers(key)
    readiness = {name: client.is_model_ready(name, headers=headers) for name in ("linear", "noisy", "absent")}
    assert readiness == {"linear": True, "noisy": False, "absent": False}
    metadata = client.get_model_metadata("linear", headers=headers)
    assert list(metadata.inputs[0].shape) == [-1, 3, 8, 8]
    assert [output.name for output in metadata.outputs] == ["labels"]
    assert run_inference(client, key).as_numpy("logits") is None
    for token, outputs, expected_status in (
        ("", None, "UNAUTHENTICATED"),
        (key, [triton.InferRequestedOutput("logits")], "PERMISSION_DENIED"),
        (key, [triton.InferRequestedOutput("probabilities")], "INVALID_ARGUMENT"),
        (key, None, "RESOURCE_EXHAUSTED"),
    ):
        with pytest.raises(InferenceServerException, match=expected_status):
            run_inference(client, token, outputs=outputs)
    assert shared_server.get_spent_queries(key) == 5


@pytest.mark.parametrize(
    ("access", "extra_outputs"),
    [("label", []), ("scores", [{"name": "logits", "data_type": "TYPE_FP32", "dims": ["4"]}])],
)
def test_model_config_describes_the_tensors_that_the_key_may_use(shared_server, client, access, extra_outputs):
    headers = build_headers(shared_server.create_key(access=access))
    assert client.get_model_config("linear", headers=headers, as_json=True)["config"] == {
        "name": "linear",
        "platform": "zoogate",
        "max_batch_size": 4096,
        "input": [{"name": "images", "data_type": "TYPE_FP32", "format": "FORMAT_NCHW", "dims": ["3", "8", "8"]}],
        "output": [{"name": "labels", "data_type": "TYPE_INT64"}, *extra_outputs],
    }
    with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
        client.get_model_config("linear")


def test_unknown_model_version_is_not_found_and_not_charged(shared_server, client):
    key = shared_server.create_key()
    headers = build_headers(key)
    assert client.get_model_metadata("linear", "1", headers).versions == ["1"]
    assert run_inference(client, key, model_version="1").get_response().model_version == "1"
    assert [client.is_model_ready("linear", version, headers) for version in ("", "1", "2")] == [True, True, False]
    for get_model_info in (client.get_model_metadata, client.get_model_config):
        with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*no version '2'"):
            get_model_info("linear", "2", headers)
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*no version '2'"):
        run_inference(client, key, model_version="2")
    assert shared_server.get_spent_queries(key) == len(IMAGES)

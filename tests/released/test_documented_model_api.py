"""The model, gateway and gRPC names that docs/api.md and docs/tools.md show at commit eaab81f."""

import json
import socket
import time

import grpc
import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from torch.nn.functional import cross_entropy

from attack_client import AccessDenied, BadKey, BudgetSpent, InvalidInput, NotFound, Unavailable, ZoogateError, connect
from tests.support import toys
from tests.support.certificates import write_certificates
from tests.support.commands import run_command
from zoogate.request_ids import new_request_id
from zoogate.v1 import gateway_pb2 as pb
from zoogate.v1.gateway_pb2_grpc import GatewayStub

IMAGES = toys.make_images(3)
LOGITS = toys.compute_logits(IMAGES)
LABELS = LOGITS.argmax(axis=1)


@pytest.fixture
def gateway(shared_server):
    with connect(shared_server.endpoint, key=shared_server.create_key(budget=1000)) as gateway:
        yield gateway


@pytest.fixture
def model(gateway):
    return gateway.model("linear")


def compute_input_gradient(compute_loss):
    """The linear model's gradient of `compute_loss(logits)`, summed over images."""
    logits = torch.tensor(LOGITS, requires_grad=True)
    compute_loss(logits).sum().backward()
    return (logits.grad.numpy() @ toys.make_weights().T).reshape(IMAGES.shape)


def compute_cross_entropy(logits, labels=LABELS):
    return cross_entropy(logits, torch.tensor(labels), reduction="none")


def compute_margin(logits):
    """The label's logit is the largest one of each row."""
    ordered = logits.sort(descending=True).values
    return ordered[:, 1] - ordered[:, 0]


def compute_dlr(logits):
    ordered = logits.sort(descending=True).values
    return compute_margin(logits) / (ordered[:, 0] - ordered[:, 2])


def compute_log_odds(logits):
    ordered = logits.sort(descending=True).values
    return ordered[:, 1:].logsumexp(dim=1) - ordered[:, 0]


@pytest.mark.parametrize("shared_memory", ["0", "1"])
def test_connect_reads_its_defaults_from_the_environment(shared_server, monkeypatch, shared_memory):
    monkeypatch.setenv("ZOOGATE_ENDPOINT", shared_server.endpoint)
    monkeypatch.setenv("ZOOGATE_KEY", shared_server.create_key(budget=10))
    monkeypatch.setenv("ZOOGATE_SHARED_MEMORY", shared_memory)
    with connect() as gateway:
        assert gateway.model("linear").labels(IMAGES).tolist() == LABELS.tolist()
        assert gateway.usage().remaining == 7


def test_connect_takes_tls_files(isolated_server, tmp_path):
    pem = write_certificates(tmp_path / "pem")
    isolated_server.start(
        f"--tls-cert={pem}/server.pem", f"--tls-key={pem}/server.key", f"--tls-client-ca={pem}/ca.pem"
    )
    files = {"tls_ca": pem / "ca.pem", "tls_cert": pem / "client.pem", "tls_key": pem / "client.key"}
    with connect(
        isolated_server.endpoint.replace("127.0.0.1", "localhost"), key=isolated_server.create_key(), **files
    ) as gateway:
        assert gateway.model("linear").labels(IMAGES).tolist() == LABELS.tolist()


@pytest.mark.parametrize("images", [IMAGES, torch.tensor(IMAGES), np.uint8(np.rint(IMAGES * 255))])
def test_labels_and_scores_are_numpy_arrays(model, images):
    labels, scores = model.labels(images), model.scores(images)
    assert isinstance(labels, np.ndarray) and isinstance(scores, np.ndarray)
    assert labels.tolist() == LABELS.tolist()
    np.testing.assert_allclose(scores, LOGITS, atol=1e-5)
    assert model.description.card.shape == toys.SHAPE


@pytest.mark.parametrize(
    ("options", "compute_loss"),
    [
        ({}, compute_cross_entropy),
        ({"loss": "cross-entropy"}, compute_cross_entropy),
        ({"loss": "margin"}, compute_margin),
        ({"loss": "dlr"}, compute_dlr),
        ({"loss": "log-odds"}, compute_log_odds),
        ({"targets": (LABELS + 1) % 4}, lambda logits: -compute_cross_entropy(logits, (LABELS + 1) % 4)),
    ],
)
def test_gradient_of_each_loss(model, options, compute_loss):
    logits, gradient = model.gradient(IMAGES, LABELS, **options)
    np.testing.assert_allclose(logits, LOGITS, atol=1e-5)
    np.testing.assert_allclose(gradient, compute_input_gradient(compute_loss), atol=1e-4)


def test_fast_gradient_is_within_bfloat16_precision(model):
    _, gradient = model.gradient(IMAGES, LABELS, fast=True)
    np.testing.assert_allclose(gradient, compute_input_gradient(compute_cross_entropy), atol=0.05)


@pytest.mark.parametrize("shape", [(3, 4), (3, 2, 4)])
def test_gradient_of_cotangents(model, shape):
    cotangents = np.random.default_rng(0).normal(size=shape)
    _, gradient = model.gradient(IMAGES, cotangents=cotangents)
    np.testing.assert_allclose(
        gradient, (cotangents @ toys.make_weights().T).reshape(*shape[:-1], *toys.SHAPE), atol=1e-5
    )


def test_seeds_fix_a_stochastic_model_and_draws_average_it(gateway):
    model = gateway.model("noisy")
    mean_logits, _ = model.gradient(IMAGES, LABELS, draws=100, seeds=[1, 2, 3])
    assert gateway.usage().remaining == 700
    scores = model.scores(IMAGES, seeds=[1, 2, 3])
    assert np.abs(mean_logits - LOGITS).max() < np.abs(scores - LOGITS).max() / 3
    np.testing.assert_allclose(model.gradient(IMAGES, LABELS, seeds=[1, 2, 3])[0], scores, atol=1e-5)
    assert model.labels(IMAGES, seeds=[1, 2, 3]).tolist() == scores.argmax(axis=1).tolist()
    assert not np.allclose(model.scores(IMAGES, seeds=[4, 5, 6]), scores, atol=1e-3)


def test_run_and_sample_tags_reach_the_ledger(shared_server, model):
    tagged = model.tagged("documented-tag")
    tagged.labels(IMAGES, samples=[5, 6, 7])
    tagged.scores(IMAGES[:2], samples=[6, 7])
    tagged.gradient(IMAGES[:1], LABELS[:1], samples=[7])
    output = run_command(
        "model-server", "audit", "usage", "--by=run,sample", "--json", f"--home={shared_server.home.path}"
    )
    rows = [row for row in json.loads(output.stdout) if row["run"] == "documented-tag"]
    assert {row["sample"]: row["queries"] for row in rows} == {5: 1, 6: 2, 7: 3}


def test_start_methods_return_functions_that_wait(model):
    wait_for_labels, wait_for_scores = model.start_labels(IMAGES), model.start_scores(IMAGES)
    _, gradient = model.start_gradient(IMAGES, LABELS, loss="margin")()
    np.testing.assert_allclose(gradient, compute_input_gradient(compute_margin), atol=1e-4)
    np.testing.assert_allclose(wait_for_scores(), LOGITS, atol=1e-5)
    assert wait_for_labels().tolist() == LABELS.tolist()


def test_as_torch_is_differentiable_and_charges_both_passes(gateway, model):
    module, images = model.as_torch(), torch.tensor(IMAGES, requires_grad=True)
    compute_cross_entropy(module(images)).sum().backward()
    assert isinstance(module, torch.nn.Module)
    np.testing.assert_allclose(images.grad, compute_input_gradient(compute_cross_entropy), atol=1e-4)
    assert gateway.usage().remaining == 994


@pytest.mark.parametrize("targeted", [False, True])
def test_as_torch_keeps_the_best_examples(model, targeted):
    targets = (LABELS + 1) % 4
    direction = np.sign(toys.make_weights()[:, targets[0]] - toys.make_weights()[:, LABELS[0]]).reshape(toys.SHAPE)
    module = model.as_torch(IMAGES, LABELS, norm="linf", **({"targets": targets} if targeted else {}))
    for eps in (0.1, 0.08, 0.09):
        module(torch.tensor(IMAGES[:1] + eps * direction))
    np.testing.assert_allclose(module.best.examples, [IMAGES[0] + 0.08 * direction, *IMAGES[1:]], atol=1e-6)
    np.testing.assert_allclose(module.best.distances, [0.08, np.inf, np.inf], atol=1e-6)


def test_each_failure_raises_its_error_class(shared_server, gateway, model):
    with pytest.raises(InvalidInput):
        model.labels(IMAGES + 1)
    with pytest.raises(NotFound):
        gateway.model("missing")
    with pytest.raises(BadKey):
        connect(shared_server.endpoint, key="not-a-token")
    with connect(shared_server.endpoint, key=shared_server.create_key(budget=2, access="label")) as restricted:
        with pytest.raises(AccessDenied):
            restricted.model("linear").scores(IMAGES[:1])
        with pytest.raises(BudgetSpent):
            restricted.model("linear").labels(IMAGES)
    with socket.socket() as not_listening, pytest.raises(Unavailable):
        not_listening.bind(("127.0.0.1", 0))
        connect(f"127.0.0.1:{not_listening.getsockname()[1]}", key="unused", patience=0)
    for error_class in (InvalidInput, NotFound, BadKey, AccessDenied, BudgetSpent, Unavailable):
        assert issubclass(error_class, ZoogateError)


def test_grpc_stub_answers_the_documented_request(shared_server):
    pixels = np.uint8(np.rint(IMAGES * 255))
    images = pb.Tensor(dtype=pb.Tensor.DTYPE_UINT8, shape=pixels.shape, data=pixels.tobytes())
    query = pb.Query(model="linear", request_id=new_request_id(), images=images)
    metadata = [("authorization", f"Bearer {shared_server.create_key()}")]
    with grpc.insecure_channel(shared_server.endpoint, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = GatewayStub(channel)
        assert list(stub.Labels(query, metadata=metadata).labels) == LABELS.tolist()
        assert "linear" in [model.name for model in stub.ListModels(pb.ListModelsRequest(), metadata=metadata).models]


def test_request_ids_rise():
    request_ids = []
    for _ in range(10):
        request_ids.append(new_request_id())
        time.sleep(0.002)
    assert request_ids == sorted(set(request_ids))


def test_triton_client_gets_labels_and_logits(shared_server):
    tensor = triton.InferInput("images", IMAGES.shape, "FP32").set_data_from_numpy(IMAGES)
    with triton.InferenceServerClient(shared_server.endpoint) as client:
        response = client.infer("linear", [tensor], headers={"authorization": f"Bearer {shared_server.create_key()}"})
    assert response.as_numpy("labels").tolist() == LABELS.tolist()
    np.testing.assert_allclose(response.as_numpy("logits"), LOGITS, atol=1e-5)

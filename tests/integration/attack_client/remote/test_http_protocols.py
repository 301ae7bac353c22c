"""KServe v2 REST and TensorFlow Serving, on servers that follow their specifications, and on MLServer."""

import json
import os
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import urllib3
from scipy.special import softmax

from attack_client import connect, wrap
from tests.support import toys
from tests.support.http_servers import (
    CLASS_NAMES,
    Response,
    create_kserve_responder,
    create_tensorflow_responder,
    run_http_server,
)
from tests.support.local_models import attack_images
from zoogate.errors import ZoogateError

IMAGES = toys.make_images(20)
LOGITS = toys.compute_logits(IMAGES, 10)
LOGITS_OUTPUT = {"y": "DT_FLOAT"}


def predict_logits(images):
    return {"y": toys.compute_logits(images, 10)}


def predict_with_label(images):
    logits = toys.compute_logits(images, 10)
    return {"probabilities": softmax(logits, axis=1), "classes": logits.argmax(axis=1)}


def predict_names(images):
    return {"name": np.array(CLASS_NAMES)[toys.compute_logits(images, 10).argmax(axis=1)]}


def count_images(server):
    bodies = [json.loads(request.body) for request in server.requests if request.body]
    return sum(body["inputs"][0]["shape"][0] for body in bodies)


@pytest.mark.parametrize(
    ("protocol", "respond", "suffix", "is_uint8"),
    [
        ("kserve", create_kserve_responder(predict_logits), "", False),
        ("kserve", create_kserve_responder(predict_logits, shape=(4, 3, 8, 8)), "", False),
        ("kserve", create_kserve_responder(predict_logits, prefix="/a/v2/models/m/versions/2"), "/a/?version=2", False),
        ("kserve", create_kserve_responder(lambda pixels: predict_logits(pixels / 255), "UINT8"), "", True),
        ("kserve", create_kserve_responder(predict_logits, "BYTES", (-1, 1)), "?size=8", True),
        ("tfserving", create_tensorflow_responder(predict_logits, LOGITS_OUTPUT), "?version=3", False),
        ("tfserving", create_tensorflow_responder(predict_logits, LOGITS_OUTPUT, shape=None), "?size=8", False),
        ("tfserving", create_tensorflow_responder(predict_logits, LOGITS_OUTPUT, "DT_UINT8"), "?version=stable", True),
        ("tfserving", create_tensorflow_responder(predict_logits, LOGITS_OUTPUT, "DT_STRING", (-1,)), "?size=8", True),
        ("tfserving", create_tensorflow_responder(predict_logits, LOGITS_OUTPUT, "DT_STRING", ()), "?size=8", True),
        (
            "tfserving",
            create_tensorflow_responder(
                predict_with_label, {"probabilities": "DT_FLOAT", "classes": "DT_INT64"}, signature="predict"
            ),
            "?signature=predict",
            False,
        ),
    ],
)
def test_each_kind_of_input_gives_the_models_scores(protocol, respond, suffix, is_uint8):
    with run_http_server(respond) as server, connect(f"{protocol}+{server.url}{suffix}") as gateway:
        model = gateway.model("m")
        scores = model.scores(IMAGES)
        assert gateway.usage().requests == len(server.requests)
    assert model.description.is_uint8 == is_uint8
    np.testing.assert_allclose(softmax(scores, axis=1), softmax(LOGITS, axis=1), atol=1e-5)


def test_floats_arrive_bit_for_bit():
    images = np.random.default_rng(0).random((5, *toys.SHAPE), np.float32) ** 9
    batches = []
    respond = create_kserve_responder(lambda pixels: batches.append(pixels) or predict_logits(pixels))
    with run_http_server(respond) as server, connect(f"kserve+{server.url}") as gateway:
        gateway.model("m").scores(images)
    np.testing.assert_array_equal(batches[-1], images)


def test_a_batch_that_is_too_large_is_halved_and_every_image_sent_is_counted():
    def reject_large_body(request):
        return Response(b"too large", 413) if len(request.body) > 12_000 else None

    with run_http_server(create_kserve_responder(predict_logits), reject_large_body) as server:
        with connect(f"kserve+{server.url}") as gateway:
            np.testing.assert_allclose(gateway.model("m").scores(IMAGES), LOGITS, atol=1e-5)
            assert gateway.usage().spent == count_images(server)
        assert any(map(reject_large_body, server.requests))


def test_nan_in_a_response_is_an_image_without_a_label():
    def predict(images):
        return {"y": np.where(images[:, 0, 0, :1] == 0, np.nan, toys.compute_logits(images, 10))}

    respond = create_tensorflow_responder(predict, LOGITS_OUTPUT)
    with run_http_server(respond) as server, connect(f"tfserving+{server.url}") as gateway:
        assert gateway.model("m").labels(np.stack([IMAGES[0], 0 * IMAGES[0]])).tolist() == [LOGITS[0].argmax(), -1]


def test_an_api_file_adds_headers_and_class_names_to_a_protocol(tmp_path):
    with run_http_server(create_kserve_responder(predict_names)) as server:
        (tmp_path / "names.txt").write_text("\n".join(CLASS_NAMES))
        text = f'url = "{server.url}"\nprotocol = "kserve"\nclasses = "names.txt"\nheaders.Host = "m.default"'
        (tmp_path / "api.toml").write_text(text)
        with connect(f"api:{tmp_path / 'api.toml'}") as gateway:
            assert (gateway.model("m").labels(IMAGES) == LOGITS.argmax(axis=1)).all()
    assert {tuple(request.headers.get_all("Host")) for request in server.requests} == {("m.default",)}


def corrupt_output(**fields):
    output = {"name": "y", "datatype": "FP32", "shape": [16, 2], "data": [0.5] * 32} | fields
    return lambda request: {"outputs": [output]} if request.body else None


@pytest.mark.parametrize(
    ("scheme", "name", "intercept", "code"),
    [
        ("kserve", "other", None, "http_not_found"),
        ("kserve", "../../v2/models/m", None, "http_not_found"),
        ("kserve", "m?", None, "http_not_found"),
        ("tfserving", "m", lambda request: {"name": "m"}, "invalid_http_response"),
        ("tfserving", "m", create_tensorflow_responder(None, LOGITS_OUTPUT, signature="a"), "signature_not_found"),
        ("kserve", "m", corrupt_output(shape=[16, 3]), "invalid_http_response"),
        ("kserve", "m", corrupt_output(data=[{}] * 32), "invalid_http_response"),
        ("kserve", "m", corrupt_output(datatype="BYTES"), "invalid_http_response"),
    ],
)
def test_a_wrong_name_or_a_response_outside_the_protocol_is_an_error(scheme, name, intercept, code):
    with (
        run_http_server(create_kserve_responder(predict_logits), intercept or (lambda request: None)) as server,
        connect(f"{scheme}+{server.url}") as gateway,
        pytest.raises(ZoogateError) as raised,
    ):
        gateway.model(name)
    assert raised.value.code == code


def assert_equal_attacks(gateway, reference, model_name, directory):
    options = {"labels": LOGITS.argmax(axis=1)[:4], "model": model_name, "eps": 0.03, "queries": 200}
    for attack in ("auto-score", "rays"):
        rows, examples = attack_images(gateway, attack, IMAGES[:4], directory / attack, **options)
        expected_rows, expected_examples = attack_images(
            reference, attack, IMAGES[:4], directory / f"{attack}-reference", **options
        )
        columns = ("status", "queries", "check_queries", "distance")
        assert [[row[name] for name in columns] for row in rows] == [
            [row[name] for name in columns] for row in expected_rows
        ]
        assert any(row["success"] for row in rows)
        np.testing.assert_array_equal(examples, expected_examples)


def test_results_on_tensorflow_serving_equal_those_in_process(tmp_path):
    respond = create_tensorflow_responder(predict_logits, LOGITS_OUTPUT)
    with run_http_server(respond) as server, connect(f"tfserving+{server.url}") as gateway:
        assert_equal_attacks(gateway, wrap(predict_logits, size=8), "m", tmp_path)


MLSERVER_MODEL = """
import numpy
import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

class Model(MLModel):
    async def load(self):
        self.session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
        return True

    async def predict(self, payload):
        images = NumpyCodec.decode_input(payload.inputs[0])
        with open("batch_sizes.txt", "a") as file:
            print(len(images), file=file)
        logits = numpy.stack([self.session.run(None, {"x": image[None]})[0][0] for image in images])
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", logits)])
"""


@pytest.fixture
def mlserver_url(tmp_path, request):
    """MLServer with the toy model, which computes each image alone, so that its logits do not depend on the batch."""
    environment = Path(os.environ.get("ZOOGATE_TEST_MLSERVER", request.config.rootpath / ".peer-servers/mlserver"))
    if not (environment / "bin/mlserver").exists():
        pytest.skip("MLServer is not installed: run `make .peer-servers/mlserver/installed`")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = {"http_port": first.getsockname()[1], "grpc_port": second.getsockname()[1]}
    settings = {"host": "127.0.0.1", "parallel_workers": 0, "debug": False, "metrics_endpoint": None} | ports
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    (tmp_path / "model-settings.json").write_text(json.dumps({"name": "toy", "implementation": "toy_model.Model"}))
    (tmp_path / "toy_model.py").write_text(MLSERVER_MODEL)
    onnx.save(toys.build_linear_model(10), tmp_path / "model.onnx")
    url = f"http://127.0.0.1:{ports['http_port']}"
    with subprocess.Popen([environment / "bin/mlserver", "start", "."], cwd=tmp_path) as process:
        try:
            wait_until_ready(process, f"{url}/v2/models/toy/ready")
            yield url
        finally:
            process.kill()


def wait_until_ready(process, url):
    while process.poll() is None:
        with suppress(urllib3.exceptions.HTTPError):
            if urllib3.request("GET", url, retries=False).status == 200:
                return
        time.sleep(0.2)
    pytest.fail(f"MLServer exited with status {process.returncode}")


@pytest.mark.slow
def test_results_and_counts_on_mlserver_equal_those_in_process(mlserver_url, tmp_path):
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    reference = wrap(lambda images: np.concatenate([session.run(None, {"x": x[None]})[0] for x in images]), size=8)
    with connect(f"kserve+{mlserver_url}?size=8") as gateway:
        assert_equal_attacks(gateway, reference, "toy", tmp_path)
        usage = gateway.usage()
    batch_sizes = np.loadtxt(tmp_path / "batch_sizes.txt")
    assert (usage.spent, usage.requests) == (batch_sizes.sum(), len(batch_sizes) + 1)  # One request reads the metadata.

"""Models on an Open Inference server, which is mocked with Triton's own stubs."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from scipy.special import softmax
from tritonclient.grpc import service_pb2 as triton
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from attack_client import connect
from tests.support import toys
from tests.support.commands import run_command
from tests.support.deployment import read_results
from tests.support.local_models import restore_stored_order

IMAGES = toys.make_images(20)
LOGITS = toys.compute_logits(IMAGES, 10)
GRAY_WEIGHTS = toys.make_weights(10)[:64]


def predict_logits(images):
    return {"y": toys.compute_logits(images, 10)}


class MockServicer(service_pb2_grpc.GRPCInferenceServiceServicer):
    """`intercept` is called with each call's context and batch size. Without `shape`, it behaves like MLServer."""

    def __init__(self, predict=predict_logits, shape=(-1, 3, 8, 8), datatype="FP32", intercept=lambda *_: None):
        self.predict, self.shape, self.datatype, self.intercept = predict, shape, datatype, intercept

    def ModelMetadata(self, request, context):
        self.intercept(context, 0)
        inputs = [{"name": "x", "datatype": self.datatype, "shape": self.shape}] if self.shape else []
        return triton.ModelMetadataResponse(inputs=inputs)

    def ModelInfer(self, request, context):
        shape = request.inputs[0].shape
        assert all(expected in (-1, actual) for expected, actual in zip(self.shape or shape, shape, strict=True))
        pixels = np.frombuffer(request.raw_input_contents[0], triton_to_np_dtype(self.datatype)).reshape(shape)
        self.intercept(context, len(pixels))
        response = triton.ModelInferResponse()
        for name, values in self.predict(pixels).items():
            tensor = response.outputs.add(name=name, datatype=np_to_triton_dtype(values.dtype), shape=values.shape)
            if self.shape:
                response.raw_output_contents.append(values.tobytes())
            else:
                tensor.contents.fp64_contents.extend(values.ravel())
        return response


@contextmanager
def serve_mock(grpc_options=(), **options):
    """Yield the endpoint of a server with a `MockServicer`."""
    server = grpc.server(ThreadPoolExecutor(4), options=grpc_options)
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(MockServicer(**options), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"oip://127.0.0.1:{port}"
    finally:
        server.stop(0)


def query_scores(images=IMAGES, query="", **options):
    with serve_mock(**options) as endpoint, connect(endpoint + query) as gateway:
        return gateway.model("m").scores(images)


def predict_nhwc_probabilities(pixels):
    return {"y": softmax(toys.compute_logits(pixels.transpose(0, 3, 1, 2) / 255, 10), axis=1)}


def predict_top_5(images):
    logits = toys.compute_logits(images, 10)
    indices = np.argsort(-logits, axis=1)[:, :5]
    return {"indices": indices, "scores": np.take_along_axis(logits, indices, axis=1)}


def predict_gray(pixels):
    return {"y": (pixels.reshape(len(pixels), 64) - 0.5) @ GRAY_WEIGHTS}


def predict_int8(pixels):
    return predict_logits((pixels + 128.0) / 255)


def predict_with_background(images):
    return {"y": np.pad(toys.compute_logits(images, 10), [(0, 0), (1, 990)], constant_values=-50)}


def reject_large_batch(context, batch_size):
    if batch_size > 6:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "inference request batch-size must be <= 6")


@pytest.mark.parametrize(
    ("shape", "datatype", "predict", "query"),
    [
        ([-1, 3, 8, 8], "FP32", predict_logits, ""),
        ([-1, 3, 8, 8], "INT8", predict_int8, ""),
        ([-1, 8, 8, 3], "UINT8", predict_nhwc_probabilities, ""),
        (
            [3, 8, 8],
            "FP32",
            lambda x: {"y": toys.compute_logits(x[None] / 255, 10).reshape(10, 1, 1)},
            "?pixel_max=255",
        ),
        ([4, 3, -1, -1], "FP64", lambda x: predict_logits(x * 0.25 + 0.5), "?size=8&mean=0.5&std=0.25,0.25,1/4"),
        (None, "FP32", predict_logits, "?size=8x8"),
    ],
)
def test_images_are_converted_to_the_input_format_of_the_model(shape, datatype, predict, query):
    scores = query_scores(query=query, shape=shape, datatype=datatype, predict=predict)
    np.testing.assert_allclose(softmax(scores, axis=1), softmax(LOGITS, axis=1), atol=1e-4)


@pytest.mark.parametrize("shape", [(-1, 8, 8), (-1, 64)])
def test_a_leading_dynamic_axis_is_the_batch(shape):
    scores = query_scores(IMAGES[:, :1], predict=predict_gray, shape=shape)
    np.testing.assert_allclose(scores, predict_gray(IMAGES[:, :1])["y"], atol=1e-5)


def test_the_server_never_gets_a_gateway_token(monkeypatch, tmp_path):
    (tmp_path / "token").write_text("zg_secret")
    monkeypatch.setenv("ZOOGATE_KEY_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("ZOOGATE_KEY", "zg_secret")
    headers = []
    query_scores(intercept=lambda context, _: headers.extend(context.invocation_metadata()))
    assert headers
    assert "zg_secret" not in str(headers)


def test_unavailable_is_retried_from_the_first_call():
    failing_batch_sizes = {0, len(IMAGES)}

    def fail_once(context, batch_size):
        if batch_size in failing_batch_sizes:
            failing_batch_sizes.remove(batch_size)
            context.abort(grpc.StatusCode.UNAVAILABLE, "503")

    np.testing.assert_allclose(query_scores(intercept=fail_once), LOGITS, atol=1e-5)
    assert not failing_batch_sizes


@pytest.mark.parametrize(
    ("options", "query"),
    [
        ({"predict": predict_top_5}, "?classes=10"),
        ({"predict": predict_gray, "shape": (-1, 8, 8)}, ""),
        ({"predict": predict_int8, "datatype": "INT8"}, ""),
        ({"predict": predict_with_background}, ""),
        ({"intercept": reject_large_batch}, ""),
        ({"grpc_options": [("grpc.max_receive_message_length", 3000)]}, ""),
    ],
    ids=["top-k", "no channel axis", "int8", "background class", "batch limit", "message limit"],
)
def test_the_run_command_finds_true_examples_under_each_convention_and_limit(tmp_path, options, query):
    is_gray = options.get("predict") is predict_gray
    images, predict = (IMAGES[:8, :1], predict_gray) if is_gray else (IMAGES[:8], predict_logits)
    labels = predict(images)["y"].argmax(axis=1)
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    arguments = ["run", "auto-score", "--model=m", "--eps=32/255", "--pixels=uint8", f"--data={tmp_path / 'data.npz'}"]
    with serve_mock(**options) as endpoint:
        run_command("attack-client", *arguments, f"--endpoint={endpoint}{query}", f"--out={tmp_path / 'run'}")
    rows, examples = restore_stored_order(read_results(tmp_path / "run"), np.load(tmp_path / "run/examples.npy"))
    assert [row["status"] for row in rows] == ["broken"] * 8
    assert (predict(examples)["y"].argmax(axis=1) != labels).all()


@pytest.mark.slow
def test_a_long_call_completes_under_the_default_keepalive_policy():
    def delay_user_query(context, batch_size):
        if batch_size == len(IMAGES):
            time.sleep(100)

    np.testing.assert_allclose(query_scores(intercept=delay_user_query), LOGITS, atol=1e-5)

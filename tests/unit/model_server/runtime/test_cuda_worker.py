"""The GPU's worker on a CPU device, with a recorder that imitates CUDA graphs."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from model_server.runtime.backends import cuda_network
from model_server.runtime.backends.compilation import BackgroundCompiler
from model_server.runtime.backends.cuda_graphs import GraphRecorder
from model_server.runtime.backends.pytorch import TF32_LOCK
from model_server.runtime.cuda_worker import CudaWorker
from model_server.runtime.devices import Device
from model_server.runtime.precision import Precision
from model_server.runtime.requests import Cotangents, NamedLoss
from tests.support import toys
from tests.support.deployment import wait_until
from tests.support.runtime import compute_gradients, get_seeds
from zoogate.losses import Loss

IMAGES = toys.make_images(5)
CONVOLUTIONAL_MODEL = toys.build_convolutional_model()
MARGIN = NamedLoss(Loss.MARGIN, np.arange(5) % 4, None)


@pytest.fixture(autouse=True)
def replays(monkeypatch, caplog):
    """Simulate CUDA graphs: a replay recomputes from the captured tensors into the captured output."""
    caplog.set_level(logging.INFO, "model_server")
    outputs = []

    def capture_graph(recorder, compute):
        output = compute().clone()
        return lambda: outputs.append(output.copy_(compute())), output

    monkeypatch.setattr(GraphRecorder, "capture_graph", capture_graph)
    return outputs


@pytest.fixture
def create_runners(store):
    """Return a function that builds a runner on the GPU's worker, and one on the CPU's as the reference."""

    def create_runner_pair(members, defenses="", compiler=None, **options):
        workers = [CudaWorker(Device(), store.get_path, compiler=compiler)]
        options |= {"workers": workers, "batch_size": 16, "gradient_batch_size": 16}
        return store.create_runner(members, defenses, **options), store.create_runner(members, defenses)

    return create_runner_pair


def get_precisions_in_use(caplog):
    return [record.fields["precision"] for record in caplog.records if record.message == "precision in use"]


def build_two_layers(gain):
    """Return the linear model, with hidden activations that are `gain` times the centred pixels."""
    body = "c = Sub(x, half)\n flat = Flatten(c)\n hidden = MatMul(flat, V)\n a = Identity(hidden)\n y = MatMul(a, W)"
    return toys.build_model(body, V=np.eye(toys.SIZE) * gain, W=toys.make_weights() / gain)


@pytest.mark.parametrize(
    ("model_name", "defenses"),
    [
        ("convolutional", ""),
        ("rounding", ""),
        ("ensemble", "noise"),
        ("convolutional", "rse:passes=3"),
        ("convolutional", "smooth:passes=100"),
    ],
)
def test_captured_graphs_answer_merged_batches_as_the_cpu_worker_does(
    store, create_runners, replays, caplog, model_name, defenses
):
    models = {
        "convolutional": CONVOLUTIONAL_MODEL,
        "rounding": toys.build_rounding_model(),
        "ensemble": [CONVOLUTIONAL_MODEL, store.build_pipeline(toys.build_linear_model(), "noise")],
    }
    rng, requests = np.random.default_rng(0), []
    for index, count in enumerate([3, 1, 9, 13, 20, 4]):
        labels, weights = rng.integers(0, 4, (2, count)), rng.normal(size=(count, 2, 4)).astype(np.float32)
        objectives = NamedLoss(Loss.MARGIN, labels[0], None), NamedLoss(Loss.LOG_ODDS, *labels), Cotangents(weights)
        images = toys.make_images(count, index)
        requests.append(((images * 255).round().astype(np.uint8) if index % 2 else images, objectives[index % 3]))

    def compute_outputs(runner, images, objective):
        return [runner.compute_logits(images, get_seeds), *compute_gradients(runner, images, objective, draws=2)]

    runner, reference = create_runners(models[model_name], defenses)
    with ThreadPoolExecutor(6) as executor:
        outputs = list(executor.map(lambda request: compute_outputs(runner, *request), requests))
    for arrays, request in zip(outputs, requests, strict=True):
        for actual, expected in zip(arrays, compute_outputs(reference, *request), strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-4)
    assert len(replays) > 12
    assert "no CUDA graph" not in caplog.messages


def test_a_graph_that_torch_cannot_run_is_served_by_onnx_runtime(create_runners):
    body = """q, step, zero = DynamicQuantizeLinear(x)
        changed = DequantizeLinear(q, step, zero) SCORE(changed) y = Identity(z)"""
    runner, _ = create_runners(toys.build_model(body))
    np.testing.assert_allclose(runner.compute_logits(IMAGES, get_seeds), toys.compute_logits(IMAGES), atol=0.1)


def capture_stale_graph(recorder, compute):
    return lambda: None, compute()


def fail_to_capture(recorder, compute):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("capture_graph", [capture_stale_graph, fail_to_capture])
def test_a_capture_that_fails_or_differs_is_never_used(create_runners, monkeypatch, caplog, capture_graph):
    monkeypatch.setattr(GraphRecorder, "capture_graph", capture_graph)
    runner, reference = create_runners(CONVOLUTIONAL_MODEL)
    expected = compute_gradients(reference, IMAGES, MARGIN)[1]
    for _ in range(4):
        np.testing.assert_allclose(compute_gradients(runner, IMAGES, MARGIN)[1], expected, atol=1e-4)
    assert caplog.messages == ["no CUDA graph"] * 2


def test_one_image_whose_passes_run_out_of_memory_gets_smaller_passes(create_runners, monkeypatch, caplog):
    capture = cuda_network.CapturedPasses

    def capture_four_rows(recorder, create_passes, probe, *options):
        if len(probe.cotangent) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return capture(recorder, create_passes, probe, *options)

    monkeypatch.setattr(cuda_network, "CapturedPasses", capture_four_rows)
    runner, reference = create_runners(CONVOLUTIONAL_MODEL, "randmix:passes=30")
    expected = reference.compute_logits(IMAGES[:1], get_seeds)
    np.testing.assert_allclose(runner.compute_logits(IMAGES[:1], get_seeds), expected, atol=1e-4)
    assert set(caplog.messages) == {"out of memory"}


def test_only_fast_gradients_use_float16_and_a_tiny_cotangent_does_not_underflow(create_runners, caplog):
    runner, _ = create_runners(build_two_layers(1))
    cotangents = Cotangents(np.tile(np.float32([1e-12, 0, 0, 0]), (5, 1, 1)))
    errors = {}
    for fast in (False, True):
        gradients = compute_gradients(runner, IMAGES, cotangents, fast=fast)[1].reshape(5, -1)
        errors[fast] = abs(gradients * 1e12 - toys.make_weights()[:, 0]).max()
    assert errors[False] < 1e-6 < errors[True] < 2e-3
    np.testing.assert_allclose(runner.compute_logits(IMAGES, get_seeds), toys.compute_logits(IMAGES), atol=1e-5)
    assert get_precisions_in_use(caplog) == ["float16"]


def test_the_operators_precision_applies_to_scores(create_runners):
    runner, _ = create_runners(build_two_layers(1), precision=Precision.FLOAT16)
    assert 1e-5 < abs(runner.compute_logits(IMAGES, get_seeds) - toys.compute_logits(IMAGES)).max() < 1e-2


def test_a_model_that_overflows_float16_gets_bfloat16(create_runners, caplog):
    runner, _ = create_runners(build_two_layers(2**20))
    np.testing.assert_allclose(
        compute_gradients(runner, IMAGES, MARGIN, fast=True)[0], toys.compute_logits(IMAGES), atol=0.1
    )
    assert "precision not used" in caplog.messages
    assert get_precisions_in_use(caplog) == ["bfloat16"]


def test_a_row_that_overflows_or_has_no_gradient_is_recomputed_in_float32(create_runners, caplog):
    """The hidden layer overflows float16 for a white image. For a black one, float16 rounds its ReLUs to zero."""
    body = """flat = Flatten(x)
        shifted = Add(flat, tiny)
        hidden = MatMul(shifted, V)
        a = Relu(hidden)
        y = MatMul(a, W)"""
    model = toys.build_model(body, tiny=1e-9, V=np.full((toys.SIZE, 4), 400.0), W=np.diag([1e-3, 2e-3, 3e-3, 4e-3]))
    runner, reference = create_runners(model)
    images = np.stack([IMAGES[0], np.ones(toys.SHAPE, np.float32), IMAGES[1], np.zeros(toys.SHAPE, np.float32)])
    actual = compute_gradients(runner, images, MARGIN[:4], fast=True)
    expected = compute_gradients(reference, images, MARGIN[:4])
    assert get_precisions_in_use(caplog) == ["float16"]
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert expected_array[3].all()
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-2)


def test_a_float32_call_never_runs_under_the_tf32_of_another_thread():
    def read_flags(precision):
        with TF32_LOCK.use_precision(precision):
            torch.ones(200, 200).exp()  # It releases the GIL.
            return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    precisions = [Precision.TF32, Precision.FLOAT32] * 200
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(read_flags, precisions)) == [(True, True), (False, False)] * 200
    read_flags(Precision.FLOAT32)


class WrongCompiler:
    def submit_job(self, job, on_ready):
        on_ready(lambda *tensors: [tensors[-1].flatten(1)[:, :4] * 1])


@pytest.mark.parametrize("failure", ["wrong result", "unwritable cache"])
def test_a_compiled_network_that_fails_or_differs_is_never_used(create_runners, monkeypatch, caplog, tmp_path, failure):
    monkeypatch.setattr(cuda_network, "_CALLS_BEFORE_COMPILING", 2)
    (tmp_path / "file").touch()
    compiler = WrongCompiler() if failure == "wrong result" else BackgroundCompiler(tmp_path / "file" / "cache")
    runner, _ = create_runners(CONVOLUTIONAL_MODEL, compiler=compiler)
    expected = compute_gradients(runner, IMAGES, MARGIN, fast=True)[1]
    compute_gradients(runner, IMAGES, MARGIN, fast=True)
    wait_until(lambda: "compiled network not used" in caplog.messages)
    assert "cause" in caplog.records[-1].fields
    np.testing.assert_array_equal(compute_gradients(runner, IMAGES, MARGIN, fast=True)[1], expected)

"""On an NVIDIA GPU, the server's results match the CPU's. Skipped elsewhere."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from model_server.defenses.counter_rng import compute_threefry, select_bit_function
from model_server.runtime.cuda_worker import CudaWorker
from model_server.runtime.devices import Device
from model_server.runtime.model_config import ModelConfig
from model_server.runtime.model_runner import ModelRunner
from model_server.runtime.requests import Cotangents
from model_server.runtime.worker_pool import WorkerPool
from tests.support import toys
from tests.support.deployment import Deployment, wait_until
from tests.support.runtime import compute_gradients

pytestmark = pytest.mark.cuda

IMAGES, LABELS, SEEDS = toys.make_images(70), np.arange(70) % 4, list(range(70))
DEFENSE_STACKS = {
    "plain": "",
    "deterministic": "jpeg bit-depth aaa",
    "stochastic": "noise resize-pad randmix:passes=2",
    "rse": "rse:passes=2",
    "smooth": "smooth:passes=200",
}


def build_residual_network(channels=16):
    rng = np.random.default_rng(0)
    body = """a = Conv<pads=[1,1,1,1]>(x, K1) b = Relu(a) d = Conv<pads=[1,1,1,1]>(b, K2, B) e = Relu(d)
        f = Conv<pads=[1,1,1,1]>(e, K2, B) g = Add(f, b) h = Relu(g) scaled = Mul(h, half)
        changed = Conv(scaled, K3) SCORE(changed) y = Identity(z)"""
    shapes = {"K1": (channels, 3, 3, 3), "K2": (channels, channels, 3, 3), "K3": (3, channels, 1, 1), "B": channels}
    return toys.build_model(body, **{name: rng.normal(0, 0.1, shape) for name, shape in shapes.items()})


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    deployments = {device: Deployment(tmp_path_factory.mktemp(device)) for device in ("cpu", "cuda")}
    for name, stack in DEFENSE_STACKS.items():
        deployments["cpu"].add_model(name, toys.build_convolutional_model(), *stack.split())
    deployments["cpu"].add_model("residual", build_residual_network())
    deployments["cpu"].zoo.copy_to(deployments["cuda"].zoo)
    yield {device: deployment.start(f"--device={device}") for device, deployment in deployments.items()}
    for deployment in deployments.values():
        deployment.close()


@pytest.fixture
def connect_models(servers):
    """A function that returns a model on the CUDA server and on the CPU server."""
    with servers["cuda"].connect() as on_cuda, servers["cpu"].connect() as on_cpu:
        yield lambda name: (on_cuda.model(name), on_cpu.model(name))
    assert " warning " not in servers["cuda"].log  # Each fallback logs one.


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())  # TF32 would miss this.


def compute_correlation(actual, expected):
    return np.corrcoef(actual.ravel(), expected.ravel())[0, 1]


@pytest.mark.parametrize("name", ["plain", "deterministic", "residual"])
def test_cuda_results_match_the_cpu(connect_models, name):
    on_cuda, on_cpu = connect_models(name)
    assert (on_cuda.description.device, on_cuda.description.gradient_device) == ("cuda", "cuda")
    expected = on_cpu.gradient(IMAGES, LABELS)
    assert compute_correlation(on_cuda.gradient(IMAGES, LABELS, fast=True).gradient, expected.gradient) > 0.99
    assert_close(on_cuda.scores(IMAGES), on_cpu.scores(IMAGES))
    assert_close(on_cuda.gradient(IMAGES, LABELS).gradient, expected.gradient)


@pytest.mark.parametrize("name", ["stochastic", "rse", "smooth"])
def test_a_draw_on_cuda_depends_on_its_seed_alone_and_has_the_cpus_mean(connect_models, name):
    on_cuda, on_cpu = connect_models(name)
    scores = on_cuda.scores(IMAGES, seeds=SEEDS)
    assert_close(on_cuda.scores(IMAGES[5:8], seeds=SEEDS[5:8]), scores[5:8])
    assert_close(on_cuda.gradient(IMAGES, LABELS, seeds=SEEDS).logits, scores)
    assert not np.allclose(on_cuda.scores(IMAGES, seeds=SEEDS[::-1]), scores)
    means = [model.gradient(IMAGES[:4], LABELS[:4], draws=400).gradient for model in (on_cuda, on_cpu)]
    assert compute_correlation(*means) > 0.9


def test_cuda_graphs_match_the_cpu_for_concurrent_callers(connect_models):
    batches = [toys.make_images(5 + 60 * (seed % 4), seed) for seed in range(48)]
    outputs = []
    for model in connect_models("plain"):
        with ThreadPoolExecutor(8) as callers:
            scores = callers.map(model.scores, batches)
            results = callers.map(model.gradient, batches, [np.arange(len(batch)) % 4 for batch in batches])
            outputs.append([*scores, *(result.gradient for result in results)])
    for actual, expected in zip(*outputs, strict=True):
        assert_close(actual, expected)


def test_a_network_in_sustained_use_is_compiled_and_keeps_its_gradients(servers, connect_models):
    on_cuda, on_cpu = connect_models("residual")
    for _ in range(256):
        on_cuda.gradient(IMAGES, LABELS, fast=True)
    wait_until(lambda: "compiled network" in servers["cuda"].log)
    assert "speedup=" in servers["cuda"].log
    gradient = on_cuda.gradient(IMAGES, LABELS, fast=True).gradient
    assert compute_correlation(gradient, on_cpu.gradient(IMAGES, LABELS).gradient) > 0.99


def test_noise_comes_from_the_single_kernel():
    assert select_bit_function(torch.device("cuda:0")) is not compute_threefry


def test_a_batch_continues_after_the_gpu_runs_out_of_memory(isolated_server, caplog):
    """Each of 4,096 images takes 1 MB for each layer of activations, and the process may allocate 3 GB."""
    rng = np.random.default_rng(0)
    body = "a = Conv(x, K1) b = Tanh(a) changed = Conv(b, K2) SCORE(changed) y = Identity(z)"
    model = toys.build_model(body, K1=rng.normal(size=(4096, 3, 1, 1)), K2=rng.normal(0, 0.01, (3, 4096, 1, 1)))
    entry = isolated_server.zoo.get_entry(isolated_server.add_model("wide", model))
    pool = WorkerPool([CudaWorker(Device("cuda:0"), isolated_server.zoo.get_graph_path)])
    runner = ModelRunner(ModelConfig(entry.pipeline, entry.card), pool, {"gradient_batch_size": 4096})
    images, cotangents = toys.make_images(4096), Cotangents(np.ones((4096, 1, 4), np.float32))
    expected = compute_gradients(runner, images[-3:], cotangents[-3:])[1]
    torch.cuda.set_per_process_memory_fraction(3e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert_close(compute_gradients(runner, images, cotangents)[1][-3:], expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory" in caplog.messages
    assert "no CUDA graph" not in caplog.messages
    assert runner.batching.gradients.request_rows <= 1024

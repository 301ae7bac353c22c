"""Batches, the workers that share them, and the devices and batch sizes that an operator chooses."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch

from model_server.runtime import devices
from model_server.runtime.batching_config import BatchingOverrides, derive_gpu_config
from model_server.runtime.cotangents import compute_cotangent
from model_server.runtime.device_worker import CpuWorker
from model_server.runtime.devices import Device
from model_server.runtime.model_cache import MemoryLimitError
from model_server.runtime.requests import Cotangents, count_rows
from tests.support import toys
from tests.support.runtime import compute_gradients, get_seeds
from zoogate.errors import InvalidInput
from zoogate.losses import Loss
from zoogate.tensors import NO_LABEL

LINEAR_MODEL = toys.build_linear_model()


class ObservedWorker(CpuWorker):
    """Calls `on_batch` with the row count of each batch."""

    max_concurrent_batches = 1

    def __init__(self, store, on_batch):
        super().__init__(Device(), store.get_path)
        self.on_batch, self.row_counts = on_batch, []

    def compute_gradients(self, model, items, limits):
        self.on_batch(count_rows(items))
        self.row_counts.append(count_rows(items))
        return super().compute_gradients(model, items, limits)


def check_linear_gradients(runner, count, seed=0):
    images, weights = toys.make_images(count, seed), np.random.default_rng(seed).random((count, 2, 4), np.float32)
    logits, gradients = compute_gradients(runner, images, Cotangents(weights))
    np.testing.assert_allclose(logits, toys.compute_logits(images), atol=1e-4)
    np.testing.assert_allclose(gradients.reshape(count, 2, -1), weights @ toys.make_weights().T, atol=1e-4)


def test_two_workers_share_one_models_requests(store):
    both_busy = Barrier(2, timeout=30)  # No batch finishes until the other worker has one too.
    workers = [ObservedWorker(store, lambda _: both_busy.wait()) for _ in range(2)]
    runner = store.create_runner(LINEAR_MODEL, workers=workers, gradient_batch_size=8)
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(lambda seed: check_linear_gradients(runner, 5, seed), range(2)))
    check_linear_gradients(runner, 16)
    assert [worker.row_counts for worker in workers] == [[5, 8], [5, 8]]
    assert runner.batching.concurrent_requests == 6


def limit_rows(max_rows):
    def check_rows(row_count):
        if row_count > max_rows:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    return check_rows


def test_running_out_of_memory_halves_the_batch_and_the_published_size(store, caplog):
    worker = ObservedWorker(store, limit_rows(12))
    runner = store.create_runner(LINEAR_MODEL, workers=[worker], gradient_batch_size=40)
    check_linear_gradients(runner, 40)
    check_linear_gradients(runner, 20)
    assert worker.row_counts == [10] * 6
    assert runner.batching.gradients.request_rows == 10
    assert caplog.messages == ["out of memory"] * 2


def test_running_out_of_memory_for_one_image_is_an_error(store):
    runner = store.create_runner(LINEAR_MODEL, workers=[ObservedWorker(store, limit_rows(0))])
    with pytest.raises(MemoryLimitError):
        check_linear_gradients(runner, 3)


def test_a_split_batch_keeps_each_images_draw(store):
    images, cotangents = toys.make_images(9), Cotangents(np.ones((9, 1, 4), np.float32))
    runner = store.create_runner(LINEAR_MODEL, "noise", workers=[ObservedWorker(store, limit_rows(2))])
    expected = store.create_runner(LINEAR_MODEL, "noise").compute_logits(images, get_seeds)
    np.testing.assert_allclose(compute_gradients(runner, images, cotangents)[0], expected, atol=1e-5)


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("loss", Loss)
def test_a_cotangent_is_the_derivative_of_its_loss(loss, targeted):
    logits = torch.randn(6, 5, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 1.5, 6)[:, None]
    logits[0] = torch.tensor([0.0, 0, 2, 2, 1])
    classes = [logits.argmax(dim=1), logits.argmin(dim=1)][: 1 + targeted]
    exact = logits.double().requires_grad_()
    (expected,) = torch.autograd.grad(loss(exact, *classes).sum(), exact)
    torch.testing.assert_close(compute_cotangent(loss, logits, *classes), expected.float(), rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize(
    ("side", "activation_megabytes", "gigabytes", "expected"),
    [(224, 42, 80, 96), (32, 14, 80, 512), (32, 1, 80, 4096), (224, 42, 8, 16), (224, 9000, 8, 1)],
)
def test_a_gpu_batch_follows_the_activations_and_the_memory(side, activation_megabytes, gigabytes, expected):
    config = derive_gpu_config(3 * side * side, 1, activation_megabytes * 10**6, gigabytes * 10**9)
    assert config.gradients.request_rows == expected


@pytest.mark.parametrize(
    ("option", "code"),
    [
        ("96", "unknown_batching_setting"),
        ("rows=4", "unknown_batching_setting"),
        ("batch_size=0", "invalid_batching_value"),
        ("batch_size=1.5", "invalid_batching_value"),
        ("m:concurrent_requests=65", "invalid_batching_value"),
    ],
)
def test_an_invalid_batching_option_is_rejected(option, code):
    with pytest.raises(InvalidInput) as raised:
        BatchingOverrides.parse_options([option])
    assert (raised.value.code, raised.value.parameter) == (code, "--batching")


@pytest.fixture
def set_gpu_count(monkeypatch):
    monkeypatch.setattr(devices, "_is_driver_installed", lambda: True)
    monkeypatch.setattr(devices, "get_onnx_cuda_error", lambda: None)
    return lambda count: monkeypatch.setattr(devices, "_count_gpus", lambda: count)


@pytest.mark.parametrize(
    ("option", "indices"), [("auto", [0, 1, 2]), ("CUDA", [0, 1, 2]), ("cuda:1", [1]), ("cuda:2, cuda:0", [2, 0])]
)
def test_the_device_option_selects_gpus(set_gpu_count, option, indices):
    set_gpu_count(3)
    assert devices.find_devices(option) == [Device(f"cuda:{index}") for index in indices]


@pytest.mark.parametrize(
    ("option", "gpu_count", "code"),
    [
        ("cuda:2", 2, "gpu_not_found"),
        ("cuda:0,cuda:0", 2, "duplicate_gpu"),
        ("cpu,cuda:0", 2, "unknown_device"),
        ("cuda", 0, "cuda_unavailable"),
    ],
)
def test_a_device_that_cannot_be_used_is_rejected(set_gpu_count, option, gpu_count, code):
    set_gpu_count(gpu_count)
    with pytest.raises(InvalidInput) as raised:
        devices.find_devices(option)
    assert (raised.value.code, raised.value.parameter, raised.value.value) == (code, "--device", option)


def test_onnx_runtime_keeps_a_gpu_that_torch_cannot_use(set_gpu_count):
    set_gpu_count(0)
    (device,) = devices.find_devices("auto")
    assert (device.scores_type, device.gradient_type) == ("cuda", "cpu")


def test_a_row_of_negative_infinity_has_no_label_and_is_no_rejection(store):
    runner = store.create_runner(toys.build_model("SCORE(x) y = Add(z, offset)", offset=-np.inf))
    assert runner.compute_labels(toys.make_images(2), get_seeds).tolist() == [NO_LABEL] * 2

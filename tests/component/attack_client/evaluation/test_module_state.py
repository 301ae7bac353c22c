"""`evaluate` leaves the module and the process as they were, and resumes only its own results."""

import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from attack_client import InvalidInput, evaluate
from attack_client.remote.torch_modules.probes import seed_global_generators
from tests.support.user_modules import (
    EPS,
    WrappedModule,
    compute_expected_statuses,
    create_labelled_images,
    list_statuses,
)

IMAGES, LABELS = create_labelled_images()


class StatefulModule(WrappedModule):
    """Changes its buffers in every call, and merges an adapter into its weights in evaluation mode, as LoRA does."""

    def __init__(self):
        super().__init__(nn.BatchNorm2d(3, eps=1e-12), nn.Dropout())
        self.register_buffer("in_place_count", torch.zeros(()))
        self.register_buffer("reassigned_count", torch.zeros(()), persistent=False)
        self.is_merged, self.call_count, self.on_call = False, 0, lambda call_count: None

    def train(self, mode=True):
        if self.is_merged == mode:
            self.inner[1].bias.data += -100.1 if mode else 100.1
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, images):
        self.in_place_count += 1
        self.reassigned_count = self.reassigned_count + 1
        self.call_count += 1
        self.on_call(self.call_count)
        return super().forward(images)


def capture_state(module):
    tensors = [*module.parameters(), *module.buffers()]
    return (
        [(id(tensor), tensor._version, tensor.requires_grad, tensor.dtype, tensor.tolist()) for tensor in tensors],
        [None if tensor.grad is None else tensor.grad.tolist() for tensor in tensors],
        [submodule.training for submodule in module.modules()],
        module.is_merged,
        (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        torch.get_num_threads(),
    )


def raise_error(error):
    raise error


def send_interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.parametrize("attack", ["pgd", "square"])
@pytest.mark.parametrize(
    ("fail", "expected_error"),
    [
        (None, None),
        (partial(raise_error, ValueError("broken layer")), InvalidInput),
        (partial(raise_error, KeyboardInterrupt()), KeyboardInterrupt),
        (send_interrupt, KeyboardInterrupt),
    ],
    ids=["success", "exception", "KeyboardInterrupt", "SIGINT"],
)
def test_the_module_is_restored_exactly(attack, fail, expected_error, request):
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    module = StatefulModule()
    module.transform_input.eval()
    module.inner[1].bias.requires_grad_(False)
    module.inner[1].weight.grad = torch.ones_like(module.inner[1].weight)
    state = capture_state(module)
    run_evaluation = partial(evaluate, module, IMAGES, LABELS, eps=EPS, attack=attack, queries=100)
    if fail:
        module.on_call = lambda call_count: fail() if call_count == 40 else None
        with pytest.raises(expected_error):
            run_evaluation()
    else:
        assert run_evaluation().clean_accuracy == 1
    assert capture_state(module) == state


def test_an_interrupted_evaluation_resumes_with_the_same_result(tmp_path):
    module = StatefulModule()
    module.on_call = lambda call_count: raise_error(KeyboardInterrupt()) if call_count == 60 else None
    run_evaluation = partial(evaluate, module, IMAGES, LABELS, eps=EPS, attack="pgd", batch=2, out=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run_evaluation()
    result = run_evaluation()
    assert list_statuses(result) == compute_expected_statuses(IMAGES)
    assert set(result.rows["attempt"].to_pylist()) == {1, 2}
    is_broken = module.eval()(result.adversarial_examples).argmax(dim=1) != LABELS
    assert is_broken.tolist() == result.rows["success"].to_pylist()
    assert (tmp_path / "report.html").exists()


def create_module(weight_change=0.0, threshold=100.0, transform_input=None):
    module = WrappedModule(transform_input or (lambda x: x))
    module.inner[1].weight.data[0, 0] += weight_change
    module.threshold = threshold
    return module


@pytest.mark.parametrize(
    "changes",
    [
        {"model": create_module(weight_change=1e-6)},
        {"model": create_module(threshold=50.0)},
        {"model": create_module(transform_input=lambda x: x * 0.9)},
        {"model": create_module(transform_input=lambda x: 2 * x.detach() - x)},
        {"std": 0.99},
        {"images": IMAGES.flip(3)},
        {"labels": (LABELS + 1) % 4},
        {"eps": 2 * EPS},
    ],
    ids=["weight", "attribute", "code", "backward pass", "normalization", "images", "labels", "eps"],
)
def test_another_module_or_other_data_does_not_resume_the_results(changes, tmp_path, monkeypatch):
    monkeypatch.setattr("attack_client.report.page.write_report", lambda *arguments: None)
    arguments = {"images": IMAGES, "labels": LABELS, "eps": EPS, "attack": "fgsm", "out": tmp_path}
    rows = evaluate(create_module(), **arguments).rows
    with pytest.raises(InvalidInput) as error:
        evaluate(**{"model": create_module(), **arguments, **changes})
    assert error.value.code == "run_settings_mismatch"
    assert evaluate(create_module(), **arguments).rows == rows


@pytest.mark.skipif(sys.platform != "linux", reason="threads are read from /proc")
@pytest.mark.parametrize("attack", ["pgd", "square"])
def test_the_caller_keeps_no_openmp_threads_beside_the_modules(attack):
    thread_counts = []

    def count_caller_threads(inputs):
        thread_counts.append(sum(path.exists() for path in caller_threads))
        return inputs

    def evaluate_after_a_parallel_operator():
        torch.set_num_threads(2)
        previous_threads = set(Path("/proc/self/task").iterdir())
        torch.ones(10**6).sum()
        caller_threads.extend(set(Path("/proc/self/task").iterdir()) - previous_threads)
        evaluate(WrappedModule(count_caller_threads), IMAGES, LABELS, eps=EPS, attack=attack, queries=5, verbose=False)

    caller_threads, original_count = [], torch.get_num_threads()
    with ThreadPoolExecutor(1) as executor:  # A new thread has no OpenMP threads yet.
        executor.submit(evaluate_after_a_parallel_operator).result()
    torch.set_num_threads(original_count)
    assert caller_threads
    assert thread_counts[-1] == 0


@pytest.mark.parametrize("shuffle", [False, True])
def test_reading_the_data_advances_no_global_generator(shuffle):
    class DrawingDataset(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            draw_from_global_generators()
            return super().__getitem__(index)

    def draw_from_global_generators():
        return torch.rand(1).item(), np.random.random(), random.random()

    module, dataset = WrappedModule(), DrawingDataset(torch.as_tensor(IMAGES), torch.as_tensor(LABELS))
    with seed_global_generators(0, torch.device("cpu")):
        expected_draws = draw_from_global_generators()
    with seed_global_generators(0, torch.device("cpu")):
        evaluate(module, torch.utils.data.DataLoader(dataset, 4, shuffle), eps=EPS, verbose=False)
        assert draw_from_global_generators() == expected_draws

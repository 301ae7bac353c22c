"""A large request has bounded memory, yields the CPU to other keys, and stops when it is cancelled."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

from model_server.request_context import RequestCancelled, RequestContext
from model_server.runtime import composition, gradients, model_runner
from model_server.runtime.cpu_scheduler import CpuScheduler, yield_cpu
from model_server.runtime.device_worker import CpuWorker
from model_server.runtime.devices import Device
from model_server.runtime.requests import Cotangents
from tests.support import toys
from tests.support.deployment import wait_until
from tests.support.runtime import compute_gradients, get_seeds

LINEAR_MODEL = toys.build_linear_model()


def create_cotangents(image_count, width):
    return Cotangents(np.random.default_rng(0).random((image_count, width, 4), np.float32))


@pytest.mark.parametrize("draws", [1, 3])
def test_many_cotangents_are_split_by_columns_with_the_same_draw(store, draws):
    runner = store.create_runner(toys.build_convolutional_model(), "noise:sigma=0.3", gradient_batch_size=2)
    images, cotangents = toys.make_images(5), create_cotangents(5, 29)
    logits, actual = compute_gradients(runner, images, cotangents, draws=draws)
    basis = Cotangents(np.tile(np.eye(4, dtype=np.float32), (5, 1, 1)))
    expected_logits, jacobians = compute_gradients(runner, images, basis, draws=draws)
    np.testing.assert_allclose(logits, expected_logits, atol=1e-5)
    np.testing.assert_allclose(actual.reshape(5, 29, -1), cotangents.weights @ jacobians.reshape(5, 4, -1), atol=1e-4)


def test_memory_does_not_grow_with_draws(store, monkeypatch):
    class AllocatingWorker(CpuWorker):  # tracemalloc sees NumPy's allocations, and not torch's.
        def compute_gradients(self, model, items, limits):
            logits, batch_gradients = super().compute_gradients(model, items, limits)
            return logits, batch_gradients.copy()

    images, cotangents = toys.make_images(64), create_cotangents(64, 4)
    output_bytes = 4 * images.nbytes
    monkeypatch.setattr(model_runner, "_MAX_WINDOW_BYTES", 2 * output_bytes)
    runner = store.create_runner(LINEAR_MODEL, "noise", workers=[AllocatingWorker(Device(), store.get_path)])
    compute_gradients(runner, images, cotangents, draws=2)
    tracemalloc.start()
    try:
        compute_gradients(runner, images, cotangents, draws=40)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert output_bytes < peak_bytes < 10 * output_bytes


def test_labels_are_the_same_when_computed_in_windows(store, monkeypatch):
    monkeypatch.setattr(model_runner, "_MAX_WINDOW_BYTES", 100)
    images = toys.make_images(20)
    labels = store.create_runner(LINEAR_MODEL, batch_size=3).compute_labels(images, get_seeds)
    np.testing.assert_array_equal(labels, toys.compute_logits(images).argmax(axis=1))


@pytest.mark.parametrize("module", [composition, gradients], ids=["forward", "backward"])
def test_a_cancelled_request_stops_between_the_passes_of_a_defense(store, monkeypatch, module):
    context, completed_yields = RequestContext("key"), []

    def cancel_and_yield():
        context.cancel_request()
        yield_cpu()
        completed_yields.append(True)

    monkeypatch.setattr(module, "yield_cpu", cancel_and_yield)
    runner = store.create_runner(LINEAR_MODEL, "smooth:passes=1000")
    with pytest.raises(RequestCancelled):
        compute_gradients(runner, toys.make_images(2), create_cotangents(2, 1024), draws=9, context=context)
    assert not completed_yields


def test_another_key_is_served_while_one_holds_every_slot_of_a_model(store):
    class BlockingWorker(CpuWorker):
        def compute_gradients(self, model, items, limits):
            if items[0].context.key_name == "large":
                blocked_batches.append(items)
                assert release.wait(60)
            return super().compute_gradients(model, items, limits)

    blocked_batches, release, context = [], Event(), RequestContext("large")
    worker = BlockingWorker(Device(), store.get_path)
    runner = store.create_runner(LINEAR_MODEL, "smooth:passes=1000", workers=[worker])
    with ThreadPoolExecutor(1) as executor:
        call = executor.submit(
            compute_gradients, runner, toys.make_images(8), create_cotangents(8, 1024), context=context
        )
        wait_until(lambda: len(blocked_batches) == worker.max_concurrent_batches)
        _, actual = compute_gradients(
            runner, toys.make_images(1), create_cotangents(1, 1), context=RequestContext("small")
        )
        context.cancel_request()
        release.set()
    assert np.isfinite(actual).all() and actual.any()
    assert isinstance(call.exception(), RequestCancelled)
    assert len(blocked_batches) == worker.max_concurrent_batches


def test_a_batch_pauses_for_a_key_with_less_usage_and_then_resumes():
    scheduler, context, step_counts = CpuScheduler(1), RequestContext("large"), [0]

    def compute_until_cancelled():
        while True:
            yield_cpu()
            step_counts[0] += 1
            Event().wait(0.001)

    def wait_for_pause():
        return wait_until(lambda: scheduler._batches[0].running_since is None)

    with ThreadPoolExecutor(1) as executor:
        call = executor.submit(scheduler.run_batch, compute_until_cancelled, [context], True)
        try:
            wait_until(lambda: step_counts[0] > 100)
            assert scheduler.run_batch(wait_for_pause, [RequestContext("small")], True)
            paused_count = step_counts[0]
            wait_until(lambda: step_counts[0] > paused_count)
        finally:
            context.cancel_request()
    assert isinstance(call.exception(), RequestCancelled)


def test_started_batches_are_limited_for_each_key_and_in_total():
    scheduler, release, started_keys = CpuScheduler(1), Event(), []

    def run_batch(key_name):
        scheduler.run_batch(lambda: (started_keys.append(key_name), release.wait(60)), [RequestContext(key_name)], True)

    with ThreadPoolExecutor(10) as executor:
        try:
            for key_names, expected_count in (("aaaaa", 2), ("bcdef", 4)):
                batch_count = len(scheduler._batches) + len(key_names)
                executor.map(run_batch, key_names)
                wait_until(lambda: len(scheduler._batches) == batch_count and len(started_keys) >= expected_count)  # noqa: B023
                assert not release.wait(0.15) and len(started_keys) == expected_count
        finally:
            release.set()
    assert sorted(started_keys) == list("aaaaabcdef")

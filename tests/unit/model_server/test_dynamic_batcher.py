"""Merging, fairness and error isolation of the dynamic batcher."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from model_server.dynamic_batcher import DynamicBatcher
from tests.support.deployment import wait_until


def test_waiting_items_merge_and_each_caller_gets_its_own_results():
    batch_sizes = []

    def double_items(items):
        batch_sizes.append(len(items))
        time.sleep(0.005)
        return [2 * item for item in items]

    batcher = DynamicBatcher(double_items, lambda batch, _: len(batch) < 8, max_concurrent_batches=2)
    with ThreadPoolExecutor(32) as executor:
        results = list(executor.map(lambda item: batcher.run_items([item, -item]), range(200)))
    assert results == [[2 * item, -2 * item] for item in range(200)]
    assert max(batch_sizes) == 8


def test_callers_are_served_round_robin():
    completed_items, release = [], Event()

    def record_items(items):
        release.wait()
        completed_items.extend(items)
        return items

    batcher = DynamicBatcher(record_items, lambda *_: False, max_concurrent_batches=1)
    with ThreadPoolExecutor(2) as executor:
        executor.submit(batcher.run_items, ["long"] * 50, "bulk")
        wait_until(lambda: "bulk" in batcher._queues)
        executor.submit(batcher.run_items, ["short"], "interactive")
        wait_until(lambda: "interactive" in batcher._queues)
        release.set()
    assert completed_items.index("short") <= 2


def test_a_failing_item_does_not_fail_the_rest_of_its_batch():
    def invert_items(items):
        time.sleep(0.005)
        return [1 / item for item in items]

    batcher = DynamicBatcher(invert_items, lambda *_: True, max_concurrent_batches=1)
    with ThreadPoolExecutor(16) as executor:
        calls = {item: executor.submit(batcher.run_items, [item]) for item in range(-8, 8)}
    with pytest.raises(ZeroDivisionError):
        calls.pop(0).result()
    assert all(call.result() == [1 / item] for item, call in calls.items())

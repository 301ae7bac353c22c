"""The reservations of queries and of memory for the samples in flight."""

from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest

from attack_client.data import Dataset
from attack_client.engine.caches import StudyCaches
from attack_client.engine.result import SampleResult, Status, StopReason
from attack_client.engine.sample_queue import SampleQueue
from tests.support import toys

IMAGES = toys.make_images(5)
MAX_COST = 109


@pytest.fixture
def key():
    return SimpleNamespace(remaining=10**6, recorded_samples=[])


@pytest.fixture
def create_queue(create_config, key):
    def record_result(result, image, example):
        assert (image == IMAGES[result.sample]).all()
        key.recorded_samples.append(result.sample)
        key.remaining -= result.queries + result.check_queries

    def build_queue(remaining=10**6, sample_indices=range(5)):
        key.remaining = remaining
        data, listener = Dataset(len(IMAGES), IMAGES.__getitem__), SimpleNamespace(record_result=record_result)
        return SampleQueue(create_config(), data, sample_indices, lambda: key.remaining, listener, StudyCaches())

    return build_queue


def take_reservations(queue, max_count=5, **options):
    return {sample.sample_index: sample.reserved_queries for sample in queue.take_samples(max_count, **options)}


def finish_sample(queue, index, queries, stop=StopReason.CAP):
    queue.record_result(SampleResult(index, Status.SURVIVED, stop, queries=queries, check_queries=1), None)


def test_samples_start_in_the_given_order_and_results_reach_the_listener(create_queue, key):
    queue = create_queue(sample_indices=[4, 0, 2])
    assert list(take_reservations(queue, 2)) == [4, 0]
    assert len(queue) == 1
    finish_sample(queue, 0, 10)
    finish_sample(queue, 4, 10)
    assert key.recorded_samples == [0, 4]


def test_a_sample_starts_only_when_its_max_cost_is_free(create_queue):
    queue = create_queue(remaining=3 * MAX_COST - 1)
    assert take_reservations(queue) == {0: MAX_COST, 1: MAX_COST}
    assert take_reservations(queue) == {}
    finish_sample(queue, 0, 100)  # It returns 8 unspent queries.
    assert take_reservations(queue) == {2: MAX_COST}


def test_the_last_sample_runs_alone_on_the_remaining_budget(create_queue):
    queue = create_queue(remaining=MAX_COST + 20)
    assert take_reservations(queue) == {0: MAX_COST}
    finish_sample(queue, 0, 100)
    assert take_reservations(queue) == {1: 28}
    finish_sample(queue, 1, 26, StopReason.BUDGET)
    assert (len(queue), take_reservations(queue, wait=True)) == (0, {})


def test_a_budget_too_small_for_two_checks_and_a_query_starts_nothing(create_queue):
    queue = create_queue(remaining=2)
    assert (take_reservations(queue), len(queue)) == ({}, 0)


def test_a_topped_up_key_is_noticed_when_the_budget_runs_low(create_queue, key):
    queue = create_queue(remaining=MAX_COST)
    assert list(take_reservations(queue)) == [0]
    finish_sample(queue, 0, 100)
    key.remaining = 2 * MAX_COST
    assert take_reservations(queue) == {1: MAX_COST, 2: MAX_COST}


@pytest.mark.parametrize(("is_abandoned", "expected"), [(False, [2, 3]), (True, [])])
def test_a_waiting_caller_resumes_when_its_batch_fits_or_the_run_is_abandoned(create_queue, is_abandoned, expected):
    queue = create_queue()
    queue.max_in_flight = 2
    assert list(take_reservations(queue)) == [0, 1]
    with ThreadPoolExecutor(1) as threads:
        future = threads.submit(take_reservations, queue, 2, wait=True)
        finish_sample(queue, 0, 10)
        was_waiting = not wait([future], timeout=0.05).done
        if is_abandoned:
            queue.cancel_pending_samples()
        finish_sample(queue, 1, 10)
        assert (was_waiting, list(future.result(timeout=30))) == (True, expected)

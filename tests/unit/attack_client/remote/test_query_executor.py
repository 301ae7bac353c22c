"""Splitting, merging, the window of requests in flight, and a spent budget, against a backend that records them."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attack_client import BudgetSpent, Unavailable
from attack_client.remote.backends.protocol import LABELS, ModelOutput, QuerySpec, RowInputs
from attack_client.remote.model_metadata import ModelMetadata
from attack_client.remote.query import Query
from attack_client.remote.query_executor import QueryExecutor
from zoogate.access import Access
from zoogate.losses import Loss
from zoogate.model_card import ModelCard

GRADIENTS = QuerySpec(Access.GRADIENT, Loss.MARGIN)


class EchoBackend:
    """An image's prediction is its first pixel, and its gradient is the image plus its label."""

    metadata = ModelMetadata("echo", "", Access.GRADIENT, ModelCard((1, 2, 2), 4))

    def __init__(self, budget=10**9, latency=0.0):
        self.budget, self.latency, self.lock = budget, latency, Lock()
        self.batch_sizes, self.charged_samples, self.in_flight_count, self.max_in_flight_count = [], [], 0, 0

    def start_batch(self, batch, blocking):
        images = np.concatenate(batch.image_parts)
        with self.lock:
            self.batch_sizes.append(len(images))
            self.in_flight_count += 1
            self.max_in_flight_count = max(self.max_in_flight_count, self.in_flight_count)

        def receive_output():
            time.sleep(self.latency)
            with self.lock:
                self.in_flight_count -= 1
                if len(self.charged_samples) + len(images) > self.budget:
                    raise BudgetSpent("spent")
                self.charged_samples += batch.sample_indices
            if batch.spec == LABELS:
                return ModelOutput(images[:, 0, 0, 0])
            return ModelOutput(images[:, 0, 0, 0], (images + batch.inputs.labels[:, None, None, None])[:, None])

        return receive_output


def create_query(backend, first_sample, row_count, spec=LABELS, divisible=True):
    samples = np.arange(first_sample, first_sample + row_count)
    images = np.ones((row_count, 1, 2, 2), np.float32) * samples[:, None, None, None]
    inputs = [RowInputs(labels=samples)] if spec == GRADIENTS else []
    return Query(backend, spec, images, samples.tolist(), *inputs, divisible=divisible)


query_shapes = st.lists(st.tuples(st.integers(1, 30), st.sampled_from([LABELS, GRADIENTS])), min_size=1, max_size=12)


@given(query_shapes, st.integers(1, 20), st.integers(1, 4), st.integers(0, 300))
def test_each_query_gets_its_own_rows_and_knows_exactly_which_were_charged(shapes, batch_size, window, budget):
    backend, executor = EchoBackend(budget), QueryExecutor(window, batch_size=batch_size)
    queries = [create_query(backend, 100 * index, *shape) for index, shape in enumerate(shapes)]
    executor.submit_queries(queries)
    executor.wait_until(lambda: all(query.is_complete for query in queries))
    counted = [sample for query in queries for sample in np.array(query.sample_indices)[query.get_charged_mask()]]
    assert sorted(counted) == sorted(backend.charged_samples)
    assert max(backend.batch_sizes) <= batch_size
    assert backend.max_in_flight_count <= window
    assert backend.in_flight_count == 0
    for query in queries:
        if not query.get_charged_mask().all():
            with pytest.raises(BudgetSpent):
                query.get_output()
            continue
        predictions, gradients = query.get_output()
        assert predictions.tolist() == query.sample_indices
        assert query.spec == LABELS or np.array_equal(gradients[:, 0], 2 * query.images)


def test_small_queries_fill_requests_and_an_indivisible_one_is_never_split():
    backend, executor = EchoBackend(), QueryExecutor(3, batch_size=8)
    queries = [create_query(backend, 3 * index, 3) for index in range(8)]
    queries.append(create_query(backend, 100, 11, divisible=False))
    executor.submit_queries(queries)
    executor.wait_until(lambda: all(query.is_complete for query in queries))
    assert backend.batch_sizes == [8, 8, 8, 11]


def test_the_rows_of_several_threads_share_requests():
    backend, executor = EchoBackend(latency=0.005), QueryExecutor(2, batch_size=16)

    def run_steps(thread_index):
        queries = (create_query(backend, 1000 * thread_index + 2 * step, 2, GRADIENTS) for step in range(20))
        return np.concatenate([executor.run_query(query).predictions for query in queries]).tolist()

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(run_steps, range(8))) == [list(range(1000 * i, 1000 * i + 40)) for i in range(8)]
    assert len(backend.batch_sizes) < 8 * 20 * 0.75
    assert backend.max_in_flight_count == 2


def test_a_stream_yields_its_queries_in_order_and_reads_ahead_only_one_window():
    backend, executor = EchoBackend(), QueryExecutor(3, batch_size=4)
    stream = executor.stream_queries(create_query(backend, 4 * index, 4) for index in range(10))
    first_query = next(stream)
    assert sum(backend.batch_sizes) == 3 * 4
    predictions = [query.get_output().predictions for query in (first_query, *stream)]
    assert np.concatenate(predictions).tolist() == list(range(40))


def test_a_budget_error_sends_no_more_rows_of_its_query_and_fails_no_later_one():
    backend, executor = EchoBackend(budget=6), QueryExecutor(1, batch_size=4)
    with pytest.raises(BudgetSpent):
        executor.run_query(create_query(backend, 0, 20))
    assert executor.run_query(create_query(backend, 100, 2)).predictions.tolist() == [100, 101]
    assert backend.batch_sizes == [4, 4, 2]


def test_a_lost_server_fails_every_waiting_thread():
    class LostBackend(EchoBackend):
        def start_batch(self, batch, blocking):
            time.sleep(0.05)
            raise Unavailable("lost")

    backend, executor = LostBackend(), QueryExecutor(1, batch_size=2)
    with ThreadPoolExecutor(4) as threads:
        futures = [threads.submit(executor.run_query, create_query(backend, 0, 2)) for _ in range(4)]
        assert [type(future.exception(timeout=30)) for future in futures] == [Unavailable] * 4

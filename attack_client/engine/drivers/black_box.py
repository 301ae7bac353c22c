"""The driver of score and decision attacks: one NumPy generator per image. It never imports torch."""

import os
import time
from contextlib import closing
from functools import partial
from math import ceil
from statistics import median

from attack_client.engine.drivers.sample_loop import SampleLoop
from attack_client.engine.drivers.search import search_every_radius
from attack_client.engine.endpoints import Endpoints
from attack_client.engine.environment import read_max_workers
from attack_client.engine.sample_queue import SampleQueue

_MAX_WORKERS, _RESERVED_CORES = 12, 2  # This process relays the workers' queries, and a server may share the host.
_MIN_PROBE_SAMPLES = 4
_MIN_PROBE_ITERATIONS, _MAX_PROBE_ITERATIONS, _PROBE_SECONDS = 4, 16, 2
# With few samples in flight, requests are small, so the probe underestimates the client's fraction of the time.
_CLIENT_BOUND_FRACTION = 0.3


def run_black_box_attack(endpoints: Endpoints, queue: SampleQueue) -> None:
    """Attack every sample of `queue`, in worker processes too if this one turns out to be the bottleneck."""
    loop = SampleLoop(queue.config, endpoints, queue, partial(search_every_radius, data=queue.data))
    worker_count = min(_get_max_worker_count(), len(queue) - _MIN_PROBE_SAMPLES)
    if worker_count < 1:
        loop.run_until_done()
        return
    # A running generator cannot move to another process, so this one first takes only as many samples as a worker.
    max_samples = min(loop.max_samples, queue.max_in_flight, len(queue))
    samples_per_worker = ceil(max_samples / worker_count)
    loop.max_samples = max(samples_per_worker, _MIN_PROBE_SAMPLES)
    while True:
        compute_fraction = _measure_compute_fraction(loop)
        if compute_fraction is None:
            return
        if compute_fraction >= _CLIENT_BOUND_FRACTION and len(queue):
            _run_with_workers(loop, endpoints, queue, worker_count, samples_per_worker)
            return
        loop.max_samples = max_samples


def _get_max_worker_count() -> int:
    """Return ZOOGATE_MAX_WORKERS, or else the cores beyond `_RESERVED_CORES`, at most `_MAX_WORKERS`.

    That default is 0 with fewer than two such cores, and on a system that is not POSIX.
    """
    configured_count = read_max_workers()
    if configured_count is not None:
        return configured_count
    available_cores = (os.process_cpu_count() or 1) - _RESERVED_CORES
    return min(available_cores, _MAX_WORKERS) if available_cores > 1 and os.name == "posix" else 0


def _measure_compute_fraction(loop: SampleLoop) -> float | None:
    """Run some iterations, and return the fraction of their time spent in the attack; None if the run ended.

    It is a median, since the first requests may wait for the model to load.
    """
    fractions, deadline = list[float](), time.perf_counter() + _PROBE_SECONDS
    while len(fractions) < (_MAX_PROBE_ITERATIONS if time.perf_counter() < deadline else _MIN_PROBE_ITERATIONS):
        start_time, compute_seconds = time.perf_counter(), loop.runner.compute_seconds
        if not loop.run_iteration():
            return None
        fractions.append((loop.runner.compute_seconds - compute_seconds) / (time.perf_counter() - start_time))
    return median(fractions)


def _run_with_workers(
    loop: SampleLoop, endpoints: Endpoints, queue: SampleQueue, worker_count: int, samples_per_worker: int
) -> None:
    """Start worker processes for the rest of `queue`, finish the samples of `loop`, and wait for the workers."""
    from attack_client.engine.drivers.worker_pool import WorkerPool

    rows_per_worker = ceil(loop.max_pending_rows / worker_count)
    with closing(WorkerPool(endpoints, queue, samples_per_worker, rows_per_worker)) as pool:
        pool.start_workers(min(worker_count, len(queue)))
        while loop.run_iteration():
            pool.raise_worker_error()
            if pool.has_ready_worker:
                loop.max_samples = 0  # The relay threads need this interpreter.
            elif pool.has_failed_to_start:
                loop.max_samples = loop.max_pending_rows
        pool.wait_for_workers()

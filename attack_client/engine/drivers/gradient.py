"""The driver of gradient and transfer attacks: batched torch code, on several batches concurrently."""

from collections.abc import Iterator
from concurrent.futures import Future, as_completed
from contextlib import suppress
from functools import partial
from math import ceil, prod
from threading import Thread

import numpy as np
import torch

from attack_client.engine.drivers.attack_control import NoActiveSamples, RowControl
from attack_client.engine.drivers.constant_model import share_clean_labels
from attack_client.engine.drivers.coroutines import CoroutineRunner, SampleCoroutine
from attack_client.engine.drivers.gradient_batch import GradientBatch
from attack_client.engine.drivers.oracles import RowOracle, VictimModel
from attack_client.engine.drivers.sample_lifecycle import run_clean_check
from attack_client.engine.drivers.transfer import run_transfer_attack
from attack_client.engine.endpoints import Endpoint, Endpoints
from attack_client.engine.radius_search import iterate_radii
from attack_client.engine.result import StopReason
from attack_client.engine.sample_queue import SampleQueue
from attack_client.engine.sample_state import SampleAssignment, SampleState
from attack_client.remote.query_executor import compute_max_request_rows
from zoogate.errors import BudgetSpent, ZoogateError

_GPU_MEMORY_FRACTION = 0.4  # Of what is free. A server on the same GPU needs the rest.
_CPU_BATCH_VALUES = 256 * 3 * 32 * 32


def run_gradient_attack(endpoints: Endpoints, queue: SampleQueue, device: torch.device, batch_size: int | None) -> None:
    """Attack every sample of `queue` on `device`, in batches of at most `batch_size` images.

    Each batch runs in a thread. As samples finish, new batches start, and the executor merges their rows. A thread's
    error is raised here, and running out of device memory raises ZoogateError. Meanwhile torch is limited to one
    thread, and at the end the queue's pending samples are cancelled.
    """
    config, source = queue.config, (endpoints.surrogates or [endpoints.victim])[0]
    batch_size = batch_size or _select_batch_size(source)
    if device.type == "cuda":
        free_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        queue.max_in_flight = max(int(_GPU_MEMORY_FRACTION * free_bytes) // config.bytes_per_sample, 1)
    # One batch takes its step while the others' requests are in flight. On a CPU, more than two only evict each other
    # from the cache. The further threads refill the requests as batches shrink.
    full_batch_count = 2 if source.metadata.gradient_device == "cpu" else endpoints.executor.max_in_flight + 1
    thread_count = min(full_batch_count + 2, queue.max_in_flight)
    min_batch_count = 2 if source.metadata.batching.overlaps_client else 1
    batch_size = min(batch_size, queue.max_in_flight // thread_count, max(ceil(len(queue) / min_batch_count), 1))
    queue.max_in_flight = min(queue.max_in_flight, full_batch_count * batch_size)

    def run_batches(future: Future[None]) -> None:
        """Attack batches from the queue until it is empty, and report the end or the error through `future`."""
        try:
            while True:
                assignments = queue.take_samples(batch_size, wait=True)
                if not assignments:
                    break
                samples = _check_clean_images(endpoints, queue, assignments)
                if samples:
                    _attack_batch(GradientBatch(endpoints, queue, samples, device))
            future.set_result(None)
        except BaseException as error:  # An in-process module can raise KeyboardInterrupt or SystemExit.
            future.set_exception(error)

    torch_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # The steps are light, and spinning threads would take cores from a server on this host.
    futures: list[Future[None]] = [Future() for _ in range(thread_count)]
    try:
        for future in futures:
            Thread(target=run_batches, args=[future], daemon=True).start()  # Ctrl-C must not wait for a call in flight.
        for future in as_completed(futures):
            future.result()
    except torch.OutOfMemoryError:
        raise ZoogateError(
            f"{device} ran out of memory with batches of {batch_size} images.",
            code="device_out_of_memory",
            parameter="--batch",
            value=batch_size,
            hint="Completed samples are saved. Resume with a smaller --batch, or with --device cpu.",
        ) from None
    finally:
        queue.cancel_pending_samples()
        torch.set_num_threads(torch_thread_count)


def _select_batch_size(source: Endpoint) -> int:
    """Return the default number of images that take their steps together, with gradients from `source`.

    On a CPU, a batch of small images spans several requests. Most of its images finish early, and the rest then share
    the fixed cost of each remaining step.
    """
    request_rows = compute_max_request_rows(source.metadata, source.get_gradient_spec(), bulk=False)
    if source.metadata.gradient_device != "cpu":
        return request_rows
    return max(request_rows, min(_CPU_BATCH_VALUES // prod(source.metadata.card.shape), 4 * request_rows))


def _check_clean_images(
    endpoints: Endpoints, queue: SampleQueue, assignments: list[SampleAssignment]
) -> list[SampleState]:
    """Run the clean checks, and return the samples to attack. The results of the others are recorded."""
    runner = CoroutineRunner(endpoints, queue.config.needs_scores)
    samples = [SampleState(queue.config, assignment) for assignment in assignments]
    samples_to_attack: list[SampleState] = []

    def check_sample(sample: SampleState) -> SampleCoroutine:
        """Run the clean check of `sample`, and add it to `samples_to_attack` unless it has a result already."""
        if (yield from run_clean_check(sample, queue)):
            samples_to_attack.append(sample)

    for sample in samples:
        runner.start_coroutine(sample, check_sample(sample))
    runner.run_until_idle()
    if queue.config.is_transfer:
        share_clean_labels(samples)
    return sorted(samples_to_attack, key=lambda sample: sample.index)


def _attack_batch(batch: GradientBatch) -> None:
    """Run the attack once for each radius that the samples need, until each sample's result is recorded."""
    config, schedules = batch.config, [iterate_radii(sample) for sample in batch.samples]
    try:
        while True:
            radii = _get_next_radii(batch, schedules)
            if not radii:
                break
            positions, radius_array = np.array(list(radii)), np.array(list(radii.values()))
            if config.is_transfer:
                run_transfer_attack(batch, positions, radius_array)
            else:
                control = RowControl(batch, positions, radius_array, partial(RowOracle, VictimModel()))
                with suppress(NoActiveSamples):
                    config.attack.search(control.create_task(), **config.settings)
        batch.runner.run_until_idle()
    except BudgetSpent:  # Another client is spending the same key.
        batch.close_after_budget_error()


def _get_next_radii(batch: GradientBatch, schedules: list[Iterator[float]]) -> dict[int, float]:
    """Return each sample's next radius by position, and stop the samples that have none."""
    batch.synchronize_with_host()
    batch.wait_for_suspended()
    batch.candidates.flush_to_trackers()
    radii = {}
    for position in np.flatnonzero(~batch.is_stopped).tolist():
        radius = next(schedules[position], None)
        if radius is None:
            batch.stop_sample(position, StopReason.END)
        else:
            radii[position] = radius
    return radii

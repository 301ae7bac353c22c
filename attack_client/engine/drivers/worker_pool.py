"""Worker processes for black-box attacks, seen from the parent.

A worker only computes. Its queries come back through shared memory to the parent's executor, so they merge with the
others, and the key, the journal and the results never leave the parent.
"""

import logging
import mmap
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from math import ceil, prod
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from os import environ
from tempfile import TemporaryFile
from threading import Condition, Thread
from typing import Any

import numpy as np

from attack_client.engine.drivers import worker
from attack_client.engine.endpoints import Endpoints
from attack_client.engine.sample_queue import SampleQueue
from attack_client.remote.query import Query
from zoogate.errors import BudgetSpent, ZoogateError

log = logging.getLogger(__name__)


class WorkerPool:
    def __init__(self, endpoints: Endpoints, queue: SampleQueue, samples_per_worker: int, rows_per_worker: int) -> None:
        """Prepare the setup that each worker process receives, without starting one.

        A worker attacks up to `samples_per_worker` samples at once, and its slots share `rows_per_worker` rows.
        """
        self._executor, self._queue = endpoints.executor, queue
        self._backends = [endpoint.backend for endpoint in (endpoints.victim, *endpoints.surrogates)]
        config, batch_size = queue.config, ceil(rows_per_worker / worker.SLOT_COUNT)
        image_bytes = 4 * max(prod(backend.metadata.card.shape) for backend in self._backends)
        self._setup = worker.WorkerSetup(
            config=replace(config, attack=replace(config.attack, queries=len, starts=len)),  # Lambdas do not pickle.
            labels=queue.data.labels,
            data_size=len(queue.data),
            max_samples=samples_per_worker,
            batch_size=batch_size,
            slot_bytes=max(batch_size, config.max_rows_per_query) * image_bytes,
        )
        self._processes: list[subprocess.Popen[bytes]] = []
        self._starting_count = self._running_count = 0
        self._changed, self._is_closed = Condition(), False
        self._error: BaseException | None = None
        self.has_ready_worker = False

    @property
    def has_failed_to_start(self) -> bool:
        """Whether every worker has failed to start."""
        return not (self._starting_count or self.has_ready_worker)

    def start_workers(self, count: int) -> None:
        """Start `count` workers in the background. If none can start, a warning is logged."""
        self._starting_count = count
        for _ in range(count):
            self._start_thread(self._run_worker)

    def raise_worker_error(self) -> None:
        """Raise the first error of a worker or of a relay thread, if there has been one."""
        if self._error:
            raise self._error

    def wait_for_workers(self) -> None:
        """Wait for the running workers to exit. A worker that is still starting would get no samples."""
        with self._changed:
            self._changed.wait_for(lambda: self._error or not self._running_count)
        self.raise_worker_error()

    def close(self) -> None:
        """Start no more samples, kill the workers, and wait for them to exit."""
        self._queue.cancel_pending_samples()
        with self._changed:
            self._is_closed = True
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()

    def _start_thread(self, function: Callable[..., None], *arguments: Any) -> None:
        """Run `function` in a daemon thread. Its error empties the queue, and is kept for `raise_worker_error`."""

        def run_and_record_error() -> None:
            """Call `function`. On an error, cancel the pending samples and keep the error, if it is the first."""
            try:
                function(*arguments)
            except Exception as error:
                self._queue.cancel_pending_samples()
                with self._changed:
                    self._error = self._error or error
                    self._changed.notify_all()

        Thread(target=run_and_record_error, daemon=True).start()

    def _run_worker(self) -> None:
        """Spawn one worker, and serve its calls until it exits. A failure to start is not an error."""
        try:
            control = self._spawn_worker()
        except (OSError, EOFError, pickle.PicklingError, AttributeError, ZoogateError) as error:
            with self._changed:
                self._starting_count -= 1
                if self.has_failed_to_start and not self._is_closed:
                    log.warning("note: worker processes cannot start (%s), so the attack runs in one process.", error)
            return
        with self._changed:
            self._running_count += 1
            self.has_ready_worker = True
        with control:
            self._serve_calls(control)
        with self._changed:
            self._running_count -= 1
            self._changed.notify_all()

    def _spawn_worker(self) -> Connection:
        """Start a worker process and the threads that relay its queries, and return its control connection.

        Raise ZoogateError if it cannot load the attack, and EOFError if the pool is closed.
        """
        setup, slot_bytes = pickle.dumps(self._setup), self._setup.slot_bytes
        connections, worker_ends = zip(*(Pipe() for _ in range(1 + worker.SLOT_COUNT)), strict=True)
        with TemporaryFile() as file, self._changed:
            if self._is_closed:
                raise EOFError
            file.truncate(worker.SLOT_COUNT * slot_bytes)
            memory = memoryview(mmap.mmap(file.fileno(), 0))
            descriptors = [file.fileno(), *(end.fileno() for end in worker_ends)]
            # Not multiprocessing's spawn, which would run a user's script again if it has no `__main__` guard.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", worker.__name__, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is the parent's to handle.
                env=environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            )
            self._processes.append(process)
        for end in worker_ends:
            end.close()
        control: Connection = connections[0]
        control.send((sys.path, setup))
        load_error = control.recv()
        if load_error:
            raise ZoogateError(load_error, code="worker_start_failed")
        for index, connection in enumerate(connections[1:]):
            self._start_thread(self._relay_queries, connection, memory[index * slot_bytes :])
        return control

    def _serve_calls(self, control: Connection) -> None:
        """Execute a worker's calls to the sample queue until it exits. Raise the error that it exits with."""
        functions: dict[str, Callable[..., Any]] = {
            "take_samples": self._queue.take_samples,
            "record_clean_check": self._queue.record_clean_check,
            "record_result": self._queue.record_result,
            "read_image": self._queue.data.read_image,
        }
        while True:
            try:
                name, arguments = control.recv()
            except EOFError, ConnectionError:
                raise ZoogateError(
                    "a worker process exited unexpectedly, possibly for lack of memory.",
                    code="worker_exited",
                    hint="The same command resumes the run. Set ZOOGATE_MAX_WORKERS=0 to use one process.",
                ) from None
            if name == "exit":
                if arguments:
                    raise arguments[0]
                return
            control.send(functions[name](*arguments))

    def _relay_queries(self, connection: Connection, slot: memoryview) -> None:
        """Run each batch that a worker writes into `slot` through the executor, and send back the output."""
        with connection:
            while True:
                try:
                    batch: worker.SlotBatch = connection.recv()
                except EOFError, ConnectionError:
                    return
                images = np.ndarray(batch.shape, batch.dtype, slot)
                backend = self._backends[batch.model_index]
                query = Query(backend, batch.spec, images, batch.sample_indices, batch.inputs, divisible=False)
                try:
                    connection.send(self._executor.run_query(query))
                except BudgetSpent as error:
                    connection.send(error)

"""Runs groups of cells in worker processes on this machine."""

import os
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import active_children, get_context, parent_process
from threading import Thread

from attack_client.jobs.progress import Progress
from attack_client.suite.expansion import JobSpec
from attack_client.suite.job_factory import JobFactory, WorkerConfig
from attack_client.suite.runner import run_group_in_worker
from zoogate.errors import ZoogateError

_job_factory: JobFactory  # Set in each worker process.


@dataclass(frozen=True)
class ProcessExecutor:
    worker_count: int

    def run_groups(self, config: WorkerConfig, groups: Sequence[list[JobSpec]]) -> Iterator[tuple[int, list[Progress]]]:
        """Run each group in a worker process, and yield its index and its jobs' progress, in completion order.

        Raise ZoogateError if a worker dies. On exit, all child processes are killed.
        """
        pool = ProcessPoolExecutor(
            min(self.worker_count, len(groups)), get_context("spawn"), _initialize_worker, (config,)
        )
        try:
            group_indices = {pool.submit(_run_group, group): index for index, group in enumerate(groups)}
            for future in as_completed(group_indices):
                yield group_indices[future], future.result()
        except BrokenExecutor:
            raise ZoogateError(
                "a worker process exited unexpectedly, possibly out of memory.",
                code="worker_failed",
                hint="Run the same command to resume, with fewer --workers.",
            ) from None
        finally:
            for child in active_children():  # Finished images are already saved.
                child.kill()
            pool.shutdown(cancel_futures=True)


def _initialize_worker(config: WorkerConfig) -> None:
    """Prepare a worker process: create its job factory, ignore Ctrl-C, and make it exit with its parent."""
    global _job_factory
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    os.environ.setdefault("ZOOGATE_MAX_WORKERS", "0")  # The cells already occupy the cores.
    _job_factory = JobFactory(config, ExitStack())
    Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Wait for the parent process to end, and then exit this one at once."""
    parent = parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)


def _run_group(specs: list[JobSpec]) -> list[Progress]:
    """Run the jobs `specs` with this worker's job factory, and return the progress of each."""
    return run_group_in_worker(_job_factory, specs)

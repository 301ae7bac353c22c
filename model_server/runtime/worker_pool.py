"""The workers of one server, one for each device."""

from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Lock

from model_server.runtime.cpu_scheduler import CpuScheduler
from model_server.runtime.device_worker import CpuWorker, DeviceWorker
from model_server.runtime.devices import Device


class WorkerPool:
    def __init__(self, workers: Sequence[DeviceWorker]) -> None:
        """Keep `workers`, with no batch in flight, and create a CPU scheduler with a slot per concurrent batch."""
        self.workers = workers
        self.device = workers[0].device  # The devices of a pool have one type.
        self.cpu_scheduler = CpuScheduler(sum(worker.max_concurrent_batches for worker in workers))
        self._batch_counts = [0] * len(workers)
        self._lock = Lock()

    def acquire_worker(self) -> int:
        """Return the index of the worker with the fewest batches in flight, of any model. The first wins a tie.

        With several workers, it counts one more batch on that worker, which the caller must release.
        """
        if len(self.workers) == 1:
            return 0
        with self._lock:
            index = self._batch_counts.index(min(self._batch_counts))
            self._batch_counts[index] += 1
        return index

    def release_worker(self, index: int) -> None:
        """End the batch that `acquire_worker` counted for the worker `index`."""
        if len(self.workers) > 1:
            with self._lock:
                self._batch_counts[index] -= 1


def create_worker_pool(
    devices: Sequence[Device],
    get_path: Callable[[str], Path],
    memory_limit: int | None = None,
    cache_directory: Path | None = None,
) -> WorkerPool:
    """Return a pool with a worker for each of `devices`. `get_path` maps a graph's digest to its file.

    `memory_limit` is in bytes for each device, by default half of its memory. GPU workers keep compiled networks in
    `cache_directory`; without it, they compile nothing.
    """
    if devices[0].name == "cpu":
        return WorkerPool([CpuWorker(device, get_path, memory_limit) for device in devices])
    from model_server.runtime.backends.compilation import BackgroundCompiler
    from model_server.runtime.cuda_worker import CudaWorker

    compiler = BackgroundCompiler(cache_directory) if cache_directory else None
    return WorkerPool([CudaWorker(device, get_path, memory_limit, compiler) for device in devices])

"""Merges the items of concurrent callers into batches: images for a model, or charges for one commit."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

# Threads start on demand. The limit is high, so that batches that wait for the CPU never delay a commit.
_executor = ThreadPoolExecutor(max_workers=4096, thread_name_prefix="batcher")


class _Task[Item, Result]:
    """A queued item and its result. It replaces `Future`, whose condition variable costs as much as a small batch."""

    __slots__ = ("_error", "_pending", "_result", "is_dequeued", "item")

    def __init__(self, item: Item) -> None:
        """Create a pending task for `item`, which has no result yet."""
        self.item = item
        self.is_dequeued = False
        self._error: Exception | None = None
        self._pending = Lock()  # Held until there is a result or an error.
        self._pending.acquire()

    def set_result(self, result: Result) -> None:
        self._result = result
        self._pending.release()

    def set_error(self, error: Exception) -> None:
        self._error = error
        self._pending.release()

    def wait_for_result(self) -> Result:
        """Block until the task is computed, and return its result or raise its error."""
        self._pending.acquire()
        try:
            if self._error:
                raise self._error
            return self._result
        finally:
            self._error = None  # Its traceback refers to this task, which would form a reference cycle.


class DynamicBatcher[Item, Result]:
    """Runs at most `max_concurrent_batches` at once, and serves callers round-robin, one item each.

    Nothing waits for a batch to fill: items merge only while every slot is busy. A caller that finds a free slot
    runs the batch in its own thread, so a lone request is not passed between threads.
    """

    def __init__(
        self,
        compute_batch: Callable[[list[Item]], Sequence[Result]],
        can_add_to_batch: Callable[[list[Item], Item], bool],
        max_concurrent_batches: int,
    ) -> None:
        """Start with empty queues, and `max_concurrent_batches` free slots.

        `compute_batch` returns one result for each item of a batch, and `can_add_to_batch` decides whether an item may
        join one.
        """
        self._compute_batch = compute_batch
        self._can_add_to_batch = can_add_to_batch
        self._free_slots = max_concurrent_batches
        self._queues: dict[str, deque[_Task[Item, Result]]] = {}  # By caller, in round-robin order.
        self._lock = Lock()

    def run_items(self, items: Sequence[Item], caller: str = "") -> list[Result]:
        """Queue `items` for `caller`, wait for them, and return their results in order.

        With a free slot, this thread computes batches itself, which can include other callers' items. An error of an
        item's computation is raised here.
        """
        if len(items) == 1 and self._acquire_idle_slot():
            try:
                return list(self._compute_batch(list(items)))
            finally:
                self._release_slot()
        tasks: list[_Task[Item, Result]] = [_Task(item) for item in items]
        with self._lock:
            self._queues.setdefault(caller, deque()).extend(tasks)
            slot_count = min(self._free_slots, len(items))
            self._free_slots -= slot_count
        for _ in range(slot_count - 1):
            _executor.submit(self._drain_queues)
        if slot_count:
            self._drain_queues(until=tasks[-1])
        return [task.wait_for_result() for task in tasks]

    def _acquire_idle_slot(self) -> bool:
        """Take a slot and return True, if one is free and no item is queued."""
        with self._lock:
            is_idle = bool(self._free_slots) and not self._queues
            if is_idle:
                self._free_slots -= 1
        return is_idle

    def _release_slot(self) -> None:
        """Free a slot or, if items are queued, hand it to a background thread that runs them."""
        with self._lock:
            if not self._queues:
                self._free_slots += 1
                return
        _executor.submit(self._drain_queues)

    def _drain_queues(self, until: _Task[Item, Result] | None = None) -> None:
        """Run batches until the queues are empty, and then free the slot, which the caller must have taken.

        Once the task `until` has been dequeued, return early, and leave the slot and the rest to a background thread.
        """
        while True:
            with self._lock:
                if not self._queues:
                    self._free_slots += 1
                    return
                if until and until.is_dequeued:
                    break
                tasks = self._dequeue_batch()
            self._execute_batch(tasks)
        _executor.submit(self._drain_queues)

    def _dequeue_batch(self) -> list[_Task[Item, Result]]:
        """Remove and return the next batch's tasks, one from each caller's queue in turn. The caller holds the lock."""
        items: list[Item] = []
        tasks = []
        while self._queues:
            caller, queue = next(iter(self._queues.items()))
            if items and not self._can_add_to_batch(items, queue[0].item):
                break
            task = self._queues.pop(caller).popleft()
            if queue:
                self._queues[caller] = queue
            task.is_dequeued = True
            items.append(task.item)
            tasks.append(task)
        return tasks

    def _execute_batch(self, tasks: list[_Task[Item, Result]]) -> None:
        """Compute the items of `tasks`, and set each one's result or error. After an error, each is retried alone."""
        try:
            results = list(zip(tasks, self._compute_batch([task.item for task in tasks]), strict=True))
        except Exception as error:
            if len(tasks) == 1:
                tasks[0].set_error(error)
                return
            for task in tasks:  # Only the item that caused the error may fail.
                self._execute_batch([task])
        else:
            for task, result in results:
                task.set_result(result)

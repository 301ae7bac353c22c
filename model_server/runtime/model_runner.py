"""Computes a served model's answers: splits requests into batches, merges small ones, and spreads them over workers."""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import batched, product

import numpy as np

from model_server.dynamic_batcher import DynamicBatcher
from model_server.observability import metrics
from model_server.request_context import RequestCancelled, RequestContext
from model_server.runtime.allocator import is_out_of_memory
from model_server.runtime.batching_config import BatchingConfig
from model_server.runtime.device_worker import DeviceArray
from model_server.runtime.model_cache import MemoryLimitError
from model_server.runtime.model_config import ModelConfig
from model_server.runtime.requests import Objective, WorkItem, count_rows
from model_server.runtime.results import Result, add_gradients
from model_server.runtime.worker_pool import WorkerPool
from zoogate.arrays import Floats, Ints, Pixels
from zoogate.gradient_modes import GradientMode
from zoogate.tensors import compute_labels

log = logging.getLogger(__name__)

SeedFunction = Callable[[int, range], list[int]]  # From a draw and some rows of the request, a seed for each row.

# Less work gains nothing from a second CPU slot. The split ignores the clock: it decides an answer's last bits.
_MIN_PARALLEL_VALUES = {False: 4 * 3 * 32 * 32, True: 16 * 3 * 32 * 32}  # By whether gradients are computed.
_MAX_ITEM_COTANGENTS = 12  # A request with more is split by columns, each part with a forward pass of its own.
# A request with many draws, cotangents or classes queues its items in windows, and reduces each window's results.
_MAX_WINDOW_ITEMS, _MAX_WINDOW_BYTES = 64, 64 * 2**20
# On a CPU, only items with at most this many values through the network share a queue, and a batch, between keys.
_MAX_SHARED_VALUES = 32 * 3 * 32 * 32
_CANCELLED_RESULT = Result(np.empty(0, np.float32))


class ModelRunner:
    """Computes one model's outputs for N×C×H×W images, uint8 or float32 in [0,1]. Each call waits for its result.

    A draw is one evaluation of a stochastic model. `get_seeds(draw, rows)` returns a seed for each of those image
    indices, and is not called for a deterministic model. A cancelled `context` raises RequestCancelled.
    """

    def __init__(self, model: ModelConfig, pool: WorkerPool, overrides: Mapping[str, int] | None = None) -> None:
        """Estimate the batching of `model` on each worker of `pool`.

        `overrides` are the operator's `--batching` settings for this model.
        """
        self.model, self._pool, self._overrides = model, pool, overrides or {}
        self._configs = [worker.estimate_batching(model).apply_overrides(self._overrides) for worker in pool.workers]
        self._measured_indices: set[int] = set()
        self._update_shared_config()
        self._slot_count = sum(worker.max_concurrent_batches for worker in pool.workers)
        self._is_on_cpu = {False: pool.device.scores_type == "cpu", True: pool.device.gradient_type == "cpu"}
        # By whether gradients are computed, and by key; under None, the batcher that the keys share.
        self._batchers: dict[tuple[bool, str | None], DynamicBatcher[WorkItem, Result]] = {}
        self._masking_operators: tuple[str, ...] | None = None

    @property
    def masking_operators(self) -> tuple[str, ...]:
        """The descriptions of the operators that mask gradients; empty until `find_masking_operators` has run."""
        return self._masking_operators or ()

    def find_masking_operators(self) -> tuple[str, ...]:
        """Return descriptions of what the SMOOTHED mode replaces: masking operators, and `backward=exact` defenses.

        The result is empty if nothing masks gradients. The first call may load the model; later ones are cached.
        """
        if self._masking_operators is None:
            specs = self.model.pipeline.all_defenses
            descriptions = [f"{spec.name}: backward=exact" for spec in specs if spec.has_exact_backward]
            descriptions += self._pool.workers[0].find_masking_operators(self.model)
            self._masking_operators = tuple(dict.fromkeys(descriptions))
        return self._masking_operators

    def measure_batching(self) -> None:
        """Replace the estimate in `batching` by a measurement. On a GPU, the first call loads the model."""
        if not self._measured_indices:
            self._measure_worker(0)

    def compute_logits(self, images: Pixels, get_seeds: SeedFunction, context: RequestContext | None = None) -> Floats:
        """Return the N×classes logits of the served model. A row whose maximum is not finite is all NaN."""
        items = self._build_logit_items(images, get_seeds, context or RequestContext())
        return _mask_non_finite_rows(Result.concatenate_results(self._run_items(items)).logits)

    def compute_labels(self, images: Pixels, get_seeds: SeedFunction, context: RequestContext | None = None) -> Ints:
        """Return each image's top class, or NO_LABEL if its largest logit is not finite."""
        items = self._build_logit_items(images, get_seeds, context or RequestContext())
        row_bytes = 4 * self.model.card.classes
        if len(images) * row_bytes <= _MAX_WINDOW_BYTES:
            return compute_labels(_mask_non_finite_rows(Result.concatenate_results(self._run_items(items)).logits))
        results = self._run_in_windows(iter(items), len(items[-1].images) * row_bytes)
        return np.concatenate([compute_labels(_mask_non_finite_rows(result.logits)) for result in results])

    def compute_gradients(
        self,
        images: Pixels,
        get_seeds: SeedFunction,
        objective: Objective,
        draws: int = 1,
        fast: bool = False,
        context: RequestContext | None = None,
        mode: GradientMode = GradientMode.DEFAULT,
    ) -> Result:
        """Return the logits, and the image gradients of `objective`, each the mean over `draws`.

        `fast` allows reduced precision, and `mode` changes only the gradients. Logits without a finite maximum become a
        row of NaN. Read the gradients with `Result.write_gradients`.
        """
        draws = draws if self.model.is_stochastic else 1
        request_context = context or RequestContext()
        batches = self._split_rows(images, with_gradients=True)
        mergeable = len(batches) == 1 or draws > 1

        def build_item(draw: int, rows: range, columns: range | None = None) -> WorkItem:
            """Return the work item for those `rows` in `draw`, with only the cotangent `columns` if they are given."""
            part, seeds = slice(rows.start, rows.stop), self._get_seeds(get_seeds, draw, rows)
            item_objective = objective[part].select_columns(columns) if columns else objective[part]
            return WorkItem(request_context, images[part], seeds, mergeable, item_objective, fast, mode)

        if draws == 1 and objective.width <= _MAX_ITEM_COTANGENTS:
            result = Result.concatenate_results(self._run_items([build_item(0, rows) for rows in batches]))
            _mask_non_finite_rows(result.logits)
            return result
        column_ranges = _split_range(objective.width, -(-objective.width // _MAX_ITEM_COTANGENTS))
        item_values = len(column_ranges[-1]) * (self.model.value_count + self.model.card.classes)
        items = (build_item(*block) for block in product(range(draws), batches, column_ranges))
        results = self._run_in_windows(items, 4 * len(batches[-1]) * item_values)
        logits = np.zeros((len(images), self.model.card.classes), np.float32)
        mean_gradients: dict[tuple[range, range], DeviceArray] = {}
        for (_, rows, columns), result in zip(product(range(draws), batches, column_ranges), results, strict=True):
            if columns.start == 0:  # The other columns repeat the same forward pass.
                logits[rows.start : rows.stop] += result.logits
            mean_gradients[rows, columns] = add_gradients(
                mean_gradients.get((rows, columns)), result.gradient_parts, 1 / draws
            )
        return Result(_mask_non_finite_rows(logits / draws), list(mean_gradients.values()))

    def _build_logit_items(self, images: Pixels, get_seeds: SeedFunction, context: RequestContext) -> list[WorkItem]:
        """Split `images` into work items without gradients. Only an unsplit request can be merged with others."""
        batches = self._split_rows(images, with_gradients=False)
        return [
            WorkItem(context, images[rows.start : rows.stop], self._get_seeds(get_seeds, 0, rows), len(batches) == 1)
            for rows in batches
        ]

    def _run_in_windows(self, items: Iterator[WorkItem], item_bytes: int) -> Iterator[Result]:
        """Yield the result of each of `items`, whose results take at most `item_bytes` each.

        They run in consecutive groups, limited by `_MAX_WINDOW_ITEMS` and `_MAX_WINDOW_BYTES`, to bound the memory.
        """
        window_size = min(_MAX_WINDOW_ITEMS, max(1, _MAX_WINDOW_BYTES // item_bytes))
        for window in batched(items, window_size):  # noqa: B911
            yield from self._run_items(list(window))

    def _run_items(self, items: list[WorkItem]) -> list[Result]:
        """Queue `items`, which belong to one request, in a dynamic batcher, and wait for the result of each.

        On a CPU, large or unmergeable items use their key's own preemptible batcher; all others share one between keys.
        Raise RequestCancelled if the request is cancelled.
        """
        item = items[-1]
        context, with_gradients = item.context, item.objective is not None
        is_shared = not self._is_on_cpu[with_gradients] or (
            item.mergeable and item.images.size * self.model.passes * max(1, item.width) <= _MAX_SHARED_VALUES
        )
        batcher_key = with_gradients, None if is_shared else context.key_name
        if batcher_key not in self._batchers:
            compute_batch = partial(self._schedule_batch, is_preemptible=not is_shared)
            self._batchers.setdefault(
                batcher_key, DynamicBatcher(compute_batch, self._can_add_to_batch, self._slot_count)
            )
        results = self._batchers[batcher_key].run_items(items, context.key_name)
        context.raise_if_cancelled()
        return results

    def _get_seeds(self, get_seeds: SeedFunction, draw: int, rows: range) -> list[int]:
        """Return the seed of each of `rows` in `draw`; none for a deterministic model."""
        return get_seeds(draw, rows) if self.model.is_stochastic else []

    def _split_rows(self, images: Pixels, with_gradients: bool) -> list[range]:
        """Split the row indices of `images` into nearly equal ranges, each of which fits in a batch.

        On a CPU, a request that is large enough to gain from it gets a range for every slot.
        """
        self.measure_batching()
        row_count = len(images)
        part_count = -(-row_count // self.batching.get_limits(with_gradients).batch_rows)
        if self._is_on_cpu[with_gradients] and images.size * self.model.passes >= _MIN_PARALLEL_VALUES[with_gradients]:
            slot_count = self._pool.workers[0].max_concurrent_batches
            part_count = min(row_count, -(-part_count // slot_count) * slot_count)
        return _split_range(row_count, part_count)

    def _can_add_to_batch(self, batch: list[WorkItem], item: WorkItem) -> bool:
        """Return whether `item` is mergeable, asks for the same kind of output as `batch`, and fits in it."""
        first = batch[0]
        is_same_kind = (first.fast, first.width, first.mode) == (item.fast, item.width, item.mode)
        if not (first.mergeable and item.mergeable and is_same_kind):
            return False
        return count_rows(batch) + len(item.images) <= self.batching.get_limits(item.width > 0).batch_rows

    def _schedule_batch(self, items: list[WorkItem], is_preemptible: bool) -> list[Result]:
        """Compute one batch, under the CPU scheduler if it runs on the CPU, and return a result for each item.

        An item of a cancelled request gets `_CANCELLED_RESULT`: an exception's traceback would keep the batch's
        tensors.
        """
        active_items = [item for item in items if not item.context.is_cancelled()]
        try:
            if not active_items:
                results = []
            elif self._is_on_cpu[items[0].objective is not None]:
                compute, contexts = partial(self._compute_batch, active_items), [item.context for item in active_items]
                results = self._pool.cpu_scheduler.run_batch(compute, contexts, is_preemptible)
            else:
                results = self._compute_batch(active_items)
        except RequestCancelled:
            return [_CANCELLED_RESULT] * len(items)
        if len(results) == len(items):
            return results
        results_by_id = dict(zip(map(id, active_items), results, strict=True))
        return [results_by_id.get(id(item), _CANCELLED_RESULT) for item in items]

    def _compute_batch(self, items: list[WorkItem]) -> list[Result]:
        """Compute `items` on the least busy worker, whose batch sizes are measured at its first use."""
        index = self._pool.acquire_worker()
        try:
            if index not in self._measured_indices:
                self._measure_worker(index)
            return self._compute_on_worker(index, items)
        finally:
            self._pool.release_worker(index)

    def _compute_on_worker(self, index: int, items: list[WorkItem]) -> list[Result]:
        """Return a result for each of `items`, from the worker `index`.

        A batch that is over the worker's limit, or runs out of memory, is computed in halves.
        """
        worker, row_count, with_gradients = self._pool.workers[index], count_rows(items), items[0].width > 0
        limits = self._configs[index].get_limits(with_gradients)
        if row_count <= limits.batch_rows:
            metrics.BATCH_IMAGES["torch" if with_gradients else "onnx"].observe(row_count)
            try:
                if with_gradients:
                    return _split_batch_outputs(items, *worker.compute_gradients(self.model, items, limits))
                return _split_batch_outputs(items, worker.compute_logits(self.model, items, limits))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the failed batch's tensors.
            self._halve_batch_size(index, with_gradients, row_count)
        if row_count == 1:
            return self._compute_on_worker(index, items)
        if len(items) > 1:
            halves = items[: len(items) // 2], items[len(items) // 2 :]
            return [result for half in halves for result in self._compute_on_worker(index, half)]
        parts = items[0][: row_count // 2], items[0][row_count // 2 :]
        return [Result.concatenate_results([self._compute_on_worker(index, [part])[0] for part in parts])]

    def _halve_batch_size(self, index: int, with_gradients: bool, row_count: int) -> None:
        """Free the worker's memory and lower its limits, after `row_count` images ran out of memory.

        Raise MemoryLimitError if the limits cannot be lowered further.
        """
        worker = self._pool.workers[index]
        worker.release_memory(self.model)
        limits = self._configs[index].get_limits(with_gradients)
        if row_count == 1 and limits.network_rows == 1:
            raise MemoryLimitError(f"{worker.device.name} ran out of memory for a single image")
        limits = limits.halve_batch_size(row_count)
        self._configs[index] = self._configs[index].replace_limits(with_gradients, limits)
        self._update_shared_config()
        log.warning("out of memory", extra={"fields": {"device": worker.device.name, "batch_size": limits.batch_rows}})

    def _measure_worker(self, index: int) -> None:
        """Replace the estimated batch sizes of the worker `index` by measured ones."""
        config = self._pool.workers[index].measure_batching(self.model).apply_overrides(self._overrides)
        if index not in self._measured_indices:
            self._configs[index] = config
            self._update_shared_config(index)
            self._measured_indices.add(index)

    def _update_shared_config(self, *new_indices: int) -> None:
        """Set `batching` to the smallest limits of the measured workers and `new_indices`, or of all if none.

        Its `concurrent_requests` is the operator's override, or else the sum over all workers.
        """
        configs = [self._configs[index] for index in {*self._measured_indices, *new_indices}] or self._configs
        concurrent_requests = sum(config.concurrent_requests for config in self._configs)
        self.batching = BatchingConfig(
            min((config.logits for config in configs), key=lambda limits: limits.batch_rows),
            min((config.gradients for config in configs), key=lambda limits: limits.batch_rows),
            self._overrides.get("concurrent_requests", concurrent_requests),
        )


def _split_range(length: int, part_count: int) -> list[range]:
    """Split `range(length)` into `part_count` ranges whose lengths differ by at most 1. The last is a longest one."""
    return [range(length * i // part_count, length * (i + 1) // part_count) for i in range(part_count)]


def _split_batch_outputs(items: list[WorkItem], logits: Floats, gradients: DeviceArray | None = None) -> list[Result]:
    """Return each item's rows of `logits` and `gradients`, as views."""
    results, start = [], 0
    for item in items:
        rows = slice(start, start + len(item.images))
        results.append(Result(logits[rows], () if gradients is None else [gradients[rows]]))
        start = rows.stop
    return results


def _mask_non_finite_rows(logits: Floats) -> Floats:
    """Fill each row of `logits` whose maximum is not finite with NaN, in place, and return `logits`."""
    if np.count_nonzero(np.isfinite(logits)) < logits.size:
        logits[compute_labels(logits) < 0] = np.nan
    return logits

"""Splits and merges queries into requests, keeps them in flight, and handles a spent budget."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from math import prod
from threading import Condition, get_ident
from typing import NamedTuple

from attack_client.remote.arrays import concatenate_arrays
from attack_client.remote.backends.protocol import NO_INPUTS, Batch, ModelOutput, QuerySpec, RowInputs
from attack_client.remote.model_metadata import ModelMetadata
from attack_client.remote.query import Query
from zoogate import limits
from zoogate.access import Access
from zoogate.challenge import SAMPLE_BUDGET_SPENT
from zoogate.errors import BudgetSpent, ZoogateError
from zoogate.request_ids import new_request_id

# Where more rows are ready than the model's batch size, a request of this size amortizes the cost of the call.
BULK_REQUEST_BYTES = 2 * 2**20
# Below this many pixel values, a second request costs more than its overlap saves. Tuned on ResNet-20 on a CPU.
_MIN_REQUEST_VALUES = 8 * 3 * 32 * 32
_BUSY_REQUEST_COUNT = 2  # One being computed and one waiting keep the server busy.


def compute_max_request_rows(
    metadata: ModelMetadata, spec: QuerySpec, bulk: bool, batch_size: int | None = None
) -> int:
    """Return the most images in one request: `batch_size`, or else the model's own, within the protocol's limits.

    With `bulk`, the model's batch size is raised to the number of images that fill `BULK_REQUEST_BYTES`.
    """
    row_bytes = 4 * spec.gradient_count * max(prod(metadata.card.shape), metadata.card.classes)
    if batch_size is None:
        batching = metadata.batching
        batch_size = batching.gradient_batch_size if spec.access == Access.GRADIENT else batching.batch_size
        batch_size = max(batch_size, BULK_REQUEST_BYTES // row_bytes if bulk else 1)
    return max(1, min(batch_size, limits.MAX_TENSOR_BYTES // row_bytes, limits.MAX_IMAGES))


class _Segment(NamedTuple):
    query: Query
    start: int
    stop: int


@dataclass(eq=False, slots=True)
class _Request:
    segments: list[_Segment]
    thread_ids: set[int]
    receive: Callable[[], ModelOutput] | None = None  # None while a thread is sending or receiving it.


@dataclass(slots=True)
class _Queue:
    """The queries that can share a request."""

    queries: deque[Query]
    max_rows: int
    min_rows: int


class QueryExecutor:
    """Continuous batching for any number of threads. It has no thread of its own: the waiting callers send and receive.

    `BudgetSpent` fails only the queries of the rejected request. Any other error is raised in every caller.
    """

    def __init__(self, max_in_flight: int, bulk: bool = True, batch_size: int | None = None) -> None:
        """Start with empty queues. At most `max_in_flight` requests are in flight at once.

        `batch_size` replaces the model's as the most images in a request. Without it, `bulk` lets a request exceed the
        model's batch size, up to `BULK_REQUEST_BYTES`.
        """
        self.max_in_flight, self._bulk, self._batch_size = max_in_flight, bulk, batch_size
        self._queues: dict[tuple[int, QuerySpec], _Queue] = {}
        self._in_flight: list[_Request] = []
        self._queued_rows = self._in_flight_rows = 0
        self._submission_numbers, self._changed = count(), Condition()
        self._error: BaseException | None = None

    def get_max_request_rows(self, metadata: ModelMetadata, spec: QuerySpec) -> int:
        """Return the most images that this executor puts in one request of the kind `spec`."""
        return compute_max_request_rows(metadata, spec, self._bulk, self._batch_size)

    def submit_queries(self, queries: Iterable[Query], completed_queries: list[Query] | None = None) -> None:
        """Queue `queries`, without sending. Each is appended to `completed_queries` when it completes."""
        thread_id = get_ident()
        with self._changed:
            for query in queries:
                query.submission_number = next(self._submission_numbers)
                query.thread_id, query.completed_queries = thread_id, completed_queries
                key = id(query.backend), query.spec
                if key not in self._queues:
                    metadata = query.backend.metadata
                    min_rows = max(_MIN_REQUEST_VALUES // prod(metadata.card.shape), 1)
                    max_rows = self.get_max_request_rows(metadata, query.spec)
                    min_rows = min_rows if metadata.batching.overlaps_client else max_rows
                    self._queues[key] = _Queue(deque(), max_rows, min_rows)
                self._queues[key].queries.append(query)
                self._queued_rows += query.row_count

    def send_queued(self) -> None:
        """Send as many requests as may be in flight, without waiting for any."""
        with self._changed:
            queue = self._select_queue()
            while queue:
                self._send_request(self._build_request(queue), blocking=False)
                queue = self._select_queue()

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Send and receive until `condition` holds. It must depend only on queries that this thread submitted.

        An error that any thread's request met is raised here.
        """
        thread_id = get_ident()
        with self._changed:
            while not condition():
                if self._error:
                    raise self._error
                queue = self._select_queue()
                if queue:
                    request = self._build_request(queue)
                    is_awaited_next = thread_id in request.thread_ids and not self._select_request(thread_id)
                    self._send_request(request, blocking=is_awaited_next and not self._select_queue())
                    continue
                idle_request = self._select_request(thread_id)
                if idle_request:
                    self._receive_response(idle_request)
                else:
                    self._changed.wait()

    def wait_for(self, query: Query) -> ModelOutput:
        """Wait until the submitted `query` is complete, and return its output. Raise BudgetSpent if it was rejected."""
        self.wait_until(lambda: query.is_complete)
        return query.get_output()

    def run_query(self, query: Query) -> ModelOutput:
        """Submit `query`, and wait for its output. Raise BudgetSpent if it was rejected."""
        self.submit_queries([query])
        return self.wait_for(query)

    def stream_queries(self, queries: Iterable[Query]) -> Iterator[Query]:
        """Submit `queries` up to `max_in_flight` at a time, and yield each when it is complete, in order.

        A query that exceeded the budget is yielded too, and its `get_output` raises BudgetSpent.
        """
        window = deque[Query]()
        for query in queries:
            self.submit_queries([query])
            self.send_queued()
            window.append(query)
            if len(window) >= self.max_in_flight:
                self.wait_until(lambda: window[0].is_complete)
                yield window.popleft()
        while window:
            self.wait_until(lambda: window[0].is_complete)
            yield window.popleft()

    def _select_queue(self) -> _Queue | None:
        """Return the queue with the oldest query, or None if no rows are queued or `max_in_flight` is reached.

        It is also None while `_BUSY_REQUEST_COUNT` requests are in flight and too few rows are queued to fill another.
        """
        if not self._queued_rows or len(self._in_flight) >= self.max_in_flight:
            return None
        queues = (queue for queue in self._queues.values() if queue.queries)
        queue = min(queues, key=lambda queue: queue.queries[0].submission_number)
        if len(self._in_flight) >= _BUSY_REQUEST_COUNT and self._queued_rows < self._get_target_rows(queue):
            return None  # These rows can wait for more to merge with.
        return queue

    def _get_target_rows(self, queue: _Queue) -> int:
        """Return the next request's row count: half of the queued and in-flight rows, within the bounds of `queue`.

        Halving lets the client prepare one request while the server computes another.
        """
        half = (self._queued_rows + self._in_flight_rows + 1) // 2
        return min(queue.max_rows, max(half, queue.min_rows))

    def _select_request(self, thread_id: int) -> _Request | None:
        """Return a request in flight that no thread is sending or receiving, or None.

        It is one with a query of `thread_id` or, failing that and only if rows are queued, the oldest.
        """
        idle_requests = [request for request in self._in_flight if request.receive]
        for request in idle_requests:
            if thread_id in request.thread_ids:
                return request
        return idle_requests[0] if idle_requests and self._queued_rows else None

    def _build_request(self, queue: _Queue) -> _Request:
        """Remove the next rows from `queue`, and return them as a request that counts as in flight but is unsent."""
        target_rows, row_count = self._get_target_rows(queue), 0
        request = _Request([], set())
        while queue.queries and row_count < target_rows:
            query = queue.queries[0]
            start, stop = query.sent_row_count, query.row_count
            if row_count + stop - start > queue.max_rows:
                if query.divisible:
                    stop = start + queue.max_rows - row_count
                elif row_count:
                    break
            if stop == query.row_count:
                queue.queries.popleft()
            query.sent_row_count = stop
            row_count += stop - start
            request.segments.append(_Segment(query, start, stop))
            request.thread_ids.add(query.thread_id)
        self._queued_rows -= row_count
        self._in_flight_rows += row_count
        self._in_flight.append(request)
        return request

    def _send_request(self, request: _Request, blocking: bool) -> None:
        """Start `request` on its backend. With `blocking`, also receive its output."""
        backend = request.segments[0].query.backend
        receive = self._call_unlocked(request, lambda: backend.start_batch(_build_batch(request.segments), blocking))
        if receive:
            request.receive = receive
            if blocking:
                self._receive_response(request)
            else:
                self._changed.notify_all()

    def _receive_response(self, request: _Request) -> None:
        """Wait for the output of `request`, without holding the lock, and distribute it to the queries."""
        receive, request.receive = request.receive, None
        assert receive
        output = self._call_unlocked(request, receive)
        if output:
            self._complete_request(request, output)

    def _call_unlocked[Result](self, request: _Request, function: Callable[[], Result]) -> Result | None:
        """Return `function()`, called without the lock. If it raises BudgetSpent, reject `request` and return None.

        Any other error is raised here, and stored for every waiting thread to raise.
        """
        try:
            self._changed.release()
            try:
                return function()
            finally:
                self._changed.acquire()
        except BudgetSpent as error:
            self._reject_request(request, error)
            return None
        except BaseException as error:
            self._error = (
                error if isinstance(error, Exception) else ZoogateError("the run was interrupted.", code="interrupted")
            )
            self._changed.notify_all()
            raise

    def _reject_request(self, request: _Request, error: BudgetSpent) -> None:
        """Fail the queries of `request`. If `error` is for one image's budget, resend those of the other images."""
        rejected, remaining = list[_Segment](), list[_Segment]()
        for segment in request.segments:
            is_rejected = error.value in segment.query.sample_indices[segment.start : segment.stop]
            (rejected if is_rejected else remaining).append(segment)
        if error.code != SAMPLE_BUDGET_SPENT or not (rejected and remaining):
            self._complete_request(request, error)
            return
        request.segments = rejected
        self._complete_request(request, error)
        retry = _Request(remaining, {segment.query.thread_id for segment in remaining})
        self._in_flight.append(retry)
        self._send_request(retry, blocking=False)

    def _complete_request(self, request: _Request, output: ModelOutput | BudgetSpent) -> None:
        """Give each query of `request` its rows of `output`, or the budget error.

        It frees the request's slot, reports the completed queries, and wakes the waiting threads. A budget error also
        drops their unsent rows.
        """
        self._in_flight.remove(request)
        end = 0
        for query, start, stop in request.segments:
            offset, end = end, end + stop - start
            if isinstance(output, BudgetSpent):
                query.budget_error = output
                self._drop_unsent_rows(query)
            else:
                gradients = None if output.gradients is None else output.gradients[offset:end]
                query.outputs[start] = ModelOutput(output.predictions[offset:end], gradients)
            query.pending_row_count -= stop - start
            if query.completed_queries is not None and not query.pending_row_count:
                query.completed_queries.append(query)
        self._in_flight_rows -= end
        self._changed.notify_all()

    def _drop_unsent_rows(self, query: Query) -> None:
        """Remove what remains of `query` from its queue, after a budget error."""
        unsent_rows = query.row_count - query.sent_row_count
        if unsent_rows:
            self._queues[id(query.backend), query.spec].queries.remove(query)
            self._queued_rows -= unsent_rows
            query.pending_row_count -= unsent_rows
            query.sent_row_count = query.row_count


def _build_batch(segments: list[_Segment]) -> Batch:
    """Return the batch of the rows of `segments`, under a new request id."""
    image_parts, sample_indices = [], []
    for query, start, stop in segments:
        covers_query = stop - start == query.row_count
        image_parts.append(query.images if covers_query else query.images[start:stop])
        sample_indices += query.sample_indices[start:stop]
    first, inputs = segments[0].query, NO_INPUTS
    if first.inputs is not NO_INPUTS:
        columns = zip(*(query.inputs.select_rows(slice(start, stop)) for query, start, stop in segments), strict=True)
        inputs = RowInputs._make(None if parts[0] is None else concatenate_arrays(parts) for parts in columns)
    return Batch(first.spec, image_parts, sample_indices, inputs, new_request_id())

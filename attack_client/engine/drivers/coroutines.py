"""Runs one coroutine for each sample: what it yields becomes a query, and it resumes with the result."""

import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from attack_client.engine.contract import SurrogateGradientRequest
from attack_client.engine.endpoints import Endpoints
from attack_client.engine.sample_state import SampleState
from attack_client.engine.threat_model import evaluate_predictions, stack_criteria
from attack_client.remote.arrays import concatenate_arrays
from attack_client.remote.backends.protocol import LABELS, NO_INPUTS, SCORES, RowInputs
from attack_client.remote.query import Query
from zoogate.arrays import Pixels

# Yields candidates or a `SurrogateGradientRequest`. `BudgetSpent` is thrown into it if the server rejects them.
type SampleCoroutine = Generator[Any, Any, Any]


class CoroutineRunner:
    """Each runner belongs to one thread. Its queries are sent whenever any thread waits on the executor."""

    def __init__(self, endpoints: Endpoints, needs_scores: bool) -> None:
        """Start without coroutines. The victim is queried for scores if `needs_scores`, and otherwise for labels."""
        self._endpoints, self.victim_spec = endpoints, SCORES if needs_scores else LABELS
        self._waiting: dict[Query, tuple[SampleState, SampleCoroutine, int | None]] = {}  # With a surrogate's index.
        self._new_queries: list[Query] = []
        self._completed_queries: list[Query] = []
        self.pending_row_count = 0
        self.compute_seconds = 0.0  # Spent in the coroutines, and not waiting for results.

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def start_coroutine(self, sample: SampleState, coroutine: SampleCoroutine) -> None:
        """Run `coroutine` up to its first yield. Its query is sent with the next `submit_queries`."""
        self._resume_coroutine(sample, coroutine, None)

    def submit_queries(self) -> None:
        """Pass the queries that were yielded since the last call to the executor, without waiting."""
        if self._new_queries:
            self._endpoints.executor.submit_queries(self._new_queries, self._completed_queries)
            self._new_queries = []

    def run_once(self) -> None:
        """Wait for at least one result, and resume each coroutine whose query is complete."""
        self.submit_queries()
        self._endpoints.executor.wait_until(lambda: self._completed_queries)
        self.resume_completed()

    def run_until_idle(self) -> None:
        """Handle results until every coroutine has ended."""
        while self._waiting:
            self.run_once()

    def resume_completed(self) -> None:
        """Resume each coroutine whose query is complete, without waiting for the others.

        A query's budget error is thrown into its coroutine. The time is added to `compute_seconds`.
        """
        start_time = time.perf_counter()
        queries = self._completed_queries[:]
        del self._completed_queries[: len(queries)]  # Another thread may have appended since.
        victim_queries = []
        for query in queries:
            self.pending_row_count -= query.row_count
            sample, coroutine, surrogate_index = self._waiting.pop(query)
            if query.budget_error:  # Another client is spending the same key.
                with suppress(StopIteration):
                    coroutine.throw(query.budget_error)
            elif surrogate_index is None:
                victim_queries.append((sample, coroutine, query.outputs[0].predictions))
            else:
                surrogate = self._endpoints.surrogates[surrogate_index]
                self._resume_coroutine(sample, coroutine, surrogate.convert_gradients(query.outputs[0].gradients[0, 0]))
        if victim_queries:
            self._resume_with_predictions(victim_queries)
        self.compute_seconds += time.perf_counter() - start_time

    def _resume_with_predictions(self, victim_queries: list[tuple[SampleState, SampleCoroutine, Pixels]]) -> None:
        """Evaluate the predictions of all samples in one call, and send each coroutine its own rows."""
        criteria = [sample.criterion for sample, _, predictions in victim_queries for _ in range(len(predictions))]
        # A sample has its kappa only after its clean check, whose result does not depend on kappa.
        kappa = max(criterion.kappa for criterion in criteria)
        all_predictions = concatenate_arrays([predictions for _, _, predictions in victim_queries])
        result = evaluate_predictions(all_predictions, *stack_criteria(criteria), kappa)
        end = 0
        for sample, coroutine, predictions in victim_queries:
            start, end = end, end + len(predictions)
            self._resume_coroutine(sample, coroutine, result[start:end])

    def _resume_coroutine(self, sample: SampleState, coroutine: SampleCoroutine, result: Any) -> None:
        """Send `result` to `coroutine`, and queue the query that it yields next, unless it ends."""
        try:
            yielded = coroutine.send(result)
        except StopIteration:
            return
        if isinstance(yielded, SurrogateGradientRequest):
            surrogate_index, points = yielded.surrogate_index, yielded.points
            endpoint = self._endpoints.surrogates[surrogate_index]
            spec, inputs = endpoint.get_gradient_spec(), RowInputs(cotangents=yielded.weights[None, None])
        else:
            surrogate_index, points = None, yielded
            endpoint, spec, inputs = self._endpoints.victim, self.victim_spec, NO_INPUTS
        query = endpoint.create_query(spec, points, [sample.index] * len(points), inputs, divisible=False)
        self._waiting[query] = sample, coroutine, surrogate_index
        self._new_queries.append(query)
        self.pending_row_count += query.row_count

"""The samples that a gradient attack treats as one batch, with their state in arrays.

A step changes only those arrays, and tensors on the device. A `SampleState` is brought up to date when something
happens to its sample: a candidate is to be verified, a black-box stage runs, or the attack ends.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import partial

import numpy as np
import torch
from torch import Tensor

from attack_client.engine.devices import select_rows, to_device
from attack_client.engine.drivers.candidate_log import CandidateLog, CandidateRows
from attack_client.engine.drivers.constant_model import probe_for_other_label
from attack_client.engine.drivers.coroutines import CoroutineRunner, SampleCoroutine
from attack_client.engine.drivers.deferred_reads import DeferredReads
from attack_client.engine.drivers.sample_lifecycle import finish_sample, record_result
from attack_client.engine.endpoints import Endpoints
from attack_client.engine.query_budget import BatchBudget
from attack_client.engine.result import StopReason
from attack_client.engine.sample_queue import SampleQueue
from attack_client.engine.sample_state import SampleState
from attack_client.engine.threat_model import QueryResult, stack_criteria
from zoogate.arrays import Floats, Ints
from zoogate.errors import BudgetSpent
from zoogate.tensors import NO_LABEL, REJECTED_LABEL

_MARGIN_RTOL = 1e-6  # Scores and gradients may come from two engines, which round a constant output differently.


class _GradientHistory(IntEnum):
    NONE = 0
    ALL_ZERO = 1
    NONZERO = 2


class GradientBatch:
    """Its arrays are indexed by a sample's position in `samples`, which have all passed their clean check."""

    def __init__(
        self, endpoints: Endpoints, queue: SampleQueue, samples: Sequence[SampleState], device: torch.device
    ) -> None:
        """Copy the images, clean logits and mask of `samples` to `device`, and gather their budgets into arrays."""
        self.endpoints, self.queue, self.config = endpoints, queue, queue.config
        self.samples, self.device = samples, device
        self.runner, self.reads = CoroutineRunner(endpoints, self.config.needs_scores), DeferredReads()
        self.candidates = CandidateLog(samples, is_minimum_norm=self.config.threat.eps is None)
        self.sample_indices = np.array([sample.index for sample in samples])
        self.labels, self.targets = stack_criteria([sample.criterion for sample in samples])
        self.images = to_device(np.stack([sample.image for sample in samples]), device)
        self.mask = to_device(self.config.threat.mask.pixels, device) if self.config.threat.mask else None
        self.clean_logits = to_device(np.stack([sample.clean_logits for sample in samples]), device)
        self._clean_margins = np.array([sample.feedback.clean_margin for sample in samples])
        self.stages = np.full(len(samples), "", object)
        self.is_stopped, self.is_suspended = np.zeros((2, len(samples)), bool)  # Suspended: a coroutine runs on it.
        self.budget = BatchBudget(self.config, [sample.budget for sample in samples])
        self.rng_counts, self._gradient_history = np.zeros((2, len(samples)), np.int64)
        self.is_uint8 = np.array([sample.threat.is_uint8 for sample in samples])
        self._has_output_changed = np.zeros(len(samples), bool)
        self._budget_error: BudgetSpent | None = None

    def get_nearest_distances(self) -> Floats:
        """Return the distance of each sample's nearest candidate. With a fixed radius, they stay infinite."""
        return self.candidates.max_distances if self.config.threat.eps is None else np.full(len(self.samples), np.inf)

    def record_victim_result(self, positions: Ints, points: Tensor, result: QueryResult) -> None:
        """Record the rejections, the feedback and the candidates of a step. `positions` gives each row's sample.

        It does not count the queries. `points` must not change afterwards.
        """
        if REJECTED_LABEL in result.labels:
            self.budget.counts.refused += self.budget.compute_costs(positions[result.labels == REJECTED_LABEL], 1)
        if NO_LABEL in result.labels:
            unusable_positions, counts = np.unique(positions[result.labels == NO_LABEL], return_counts=True)
            for position, count in zip(unusable_positions.tolist(), counts.tolist(), strict=True):
                self.samples[position].record_unusable_answers(count)
                self.is_uint8[position] = self.samples[position].threat.is_uint8
        if not self._has_output_changed[positions].all():
            clean_margins = self._clean_margins[positions]
            has_changed = (abs(result.loss - clean_margins) > _MARGIN_RTOL * abs(clean_margins)) & (result.labels >= 0)
            self._has_output_changed[positions[has_changed]] = True
        rows = np.flatnonzero(result.adversarial)
        if rows.size:
            positions, pixels = positions[rows], select_rows(points, rows)
            distances = self.config.threat.norm.compute_norm(pixels - select_rows(self.images, positions))
            query_counts = self.budget.counts.attack[positions]
            candidates = CandidateRows(positions, result.loss[rows], query_counts, self.stages[positions], pixels)
            self.reads.defer_read(distances, partial(self.candidates.add_rows, candidates))

    def record_gradients(self, positions: Ints, gradients: Tensor) -> None:
        """Track which samples have had only zero gradients."""
        rows = np.flatnonzero(self._gradient_history[positions] != _GradientHistory.NONZERO)
        if rows.size:
            values = select_rows(gradients, rows).flatten(1)
            magnitudes = values.amax(dim=1).maximum(-values.amin(dim=1))
            self.reads.defer_read(magnitudes, partial(self._update_gradient_history, positions[rows]))

    def synchronize_with_host(self) -> None:
        """Read what the last step left on the device, and start the verifications that are due. None is waited for."""
        self.reads.flush_reads()
        if self.config.threat.eps is not None:
            self.verify_due_candidates(self.candidates.flush_to_trackers().tolist())
        self.runner.resume_completed()

    def verify_due_candidates(self, positions: Iterable[int]) -> None:
        """Start, without waiting, the verification of each running sample at `positions` that has a candidate due."""
        for position in positions:
            sample = self.samples[position]
            if not (self.is_stopped[position] or self.is_suspended[position]) and sample.is_verification_due():
                self.start_coroutine(position, _verify_candidates)

    def start_coroutine(self, position: int, create_coroutine: Callable[[SampleState], SampleCoroutine]) -> None:
        """Start `create_coroutine(sample)` for the sample at `position`.

        Suspend the sample until the coroutine ends. If that returns a stop reason, the sample stops.
        """
        sample = self.update_sample(position)
        self.is_suspended[position] = True
        self.runner.start_coroutine(sample, self._run_coroutine(position, create_coroutine(sample)))

    def stop_sample(self, position: int, reason: str) -> None:
        """End the attack on the sample. Its final checks overlap the steps of the other samples."""
        sample = self.update_sample(position)
        self.is_stopped[position] = True
        self.runner.start_coroutine(sample, self._finish_sample(sample, reason))

    def wait_for_suspended(self) -> None:
        """Run the coroutines until no sample is suspended.

        Raise `BudgetSpent` if the server has rejected a query of any coroutine.
        """
        while self.is_suspended.any():
            self.runner.run_once()
        self.runner.submit_queries()
        if self._budget_error:
            raise self._budget_error

    def update_sample(self, position: int) -> SampleState:
        """Return the sample's state, with the candidates and the feedback of the steps so far.

        It flushes the whole batch's candidate log to the trackers.
        """
        self.candidates.flush_to_trackers()
        sample = self.samples[position]
        sample.feedback.is_informative |= bool(self._has_output_changed[position])
        return sample

    def close_after_budget_error(self) -> None:
        """Wait for the queries in flight, and record each sample that has not stopped with the stop reason BUDGET."""
        self.runner.run_until_idle()
        self.reads.flush_reads()
        for position in np.flatnonzero(~self.is_stopped).tolist():
            record_result(self.update_sample(position), self.queue, StopReason.BUDGET)

    def _run_coroutine(self, position: int, coroutine: SampleCoroutine) -> SampleCoroutine:
        """Run `coroutine`, copy its changes into the batch's arrays, and resume the sample or finish it.

        A BudgetSpent from `coroutine` is stored on the batch, not raised.
        """
        sample, stop = self.samples[position], None
        try:
            stop = yield from coroutine
        except BudgetSpent as error:
            self._budget_error = error
        self.is_uint8[position] = sample.threat.is_uint8
        self.candidates.max_distances[position] = sample.candidates.max_distance
        self.candidates.has_candidates[position] = True
        self.is_suspended[position] = False
        if sample.example is not None:
            stop = StopReason.EXAMPLE
        if stop:
            self.is_stopped[position] = True
            yield from self._finish_sample(sample, stop)

    def _finish_sample(self, sample: SampleState, stop: str) -> SampleCoroutine:
        """Run the sample's final checks and record its result. A budget error is kept for `wait_for_suspended`."""
        last_step = probe_for_other_label(sample, self.queue.data, stop) if self.config.is_transfer else stop
        budget_error = yield from finish_sample(sample, self.queue, last_step)
        self._budget_error = budget_error or self._budget_error

    def _update_gradient_history(self, positions: Ints, magnitudes: Floats) -> None:
        """Note which samples have had a non-zero gradient, from `magnitudes`, each row's largest absolute value.

        A sample's `record_zero_gradient` is called when that state changes.
        """
        history = self._gradient_history.copy()
        np.maximum.at(history, positions, np.where(magnitudes > 0, _GradientHistory.NONZERO, _GradientHistory.ALL_ZERO))
        for position in np.flatnonzero(history != self._gradient_history).tolist():
            self.samples[position].record_zero_gradient(bool(history[position] == _GradientHistory.ALL_ZERO))
        self._gradient_history = history


def _verify_candidates(sample: SampleState) -> SampleCoroutine:
    """Return the coroutine that verifies the due candidates of `sample`, while its attack goes on."""
    return sample.verify_candidates(attack_ended=False)

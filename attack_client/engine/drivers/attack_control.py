"""The rows of one run or stage of a gradient attack, and which of them are active."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
from torch import Tensor

from attack_client.engine.contract import Search, Task
from attack_client.engine.devices import select_rows, to_device
from attack_client.engine.drivers.coroutines import SampleCoroutine
from attack_client.engine.drivers.gradient_batch import GradientBatch
from attack_client.engine.drivers.search import run_search
from attack_client.engine.gradient_contract import GradientTask, Oracle
from attack_client.engine.norms import add_tolerance
from attack_client.engine.result import Diagnosis
from attack_client.engine.sample_state import SampleState, create_sample_rng
from zoogate.arrays import Bools, Floats, Ints
from zoogate.gradient_modes import GradientMode

_MIN_RETRY_QUERIES = 100  # A shorter search would not justify replacing the verdict of an earlier one.


class NoActiveSamples(Exception):
    """Ends an attack or a stage early, from inside its query."""


class RowControl:
    """Implements `AttackControl`. A sample may have several rows, and `positions` gives each row's sample."""

    def __init__(
        self,
        batch: GradientBatch,
        positions: Ints,
        radii: Floats,
        create_oracle: Callable[[RowControl], Oracle],
        mode: GradientMode = GradientMode.DEFAULT,
    ) -> None:
        """Control the rows that are at `positions` in `batch`, each with its entry of `radii`. All start active.

        `create_oracle` builds the oracle of a control, and `mode` is the backward pass of its gradients.
        """
        self.mode = mode
        self.batch, self.positions, self.radii, self._create_oracle = batch, positions, radii, create_oracle
        self.labels = batch.labels[positions]
        self.targets = None if batch.targets is None else batch.targets[positions]
        self.images = select_rows(batch.images, positions)
        self.is_deactivated = np.zeros(len(positions), bool)
        self._success_distances = np.where(np.isfinite(radii), add_tolerance(radii), -np.inf)

    def create_task(self) -> GradientTask:
        """Return the `GradientTask` of these rows. Each row takes the next random stream of its sample."""
        batch, config = self.batch, self.batch.config
        sample_indices, rng_numbers = batch.sample_indices[self.positions], self._allocate_rng_numbers()

        def create_rngs() -> list[np.random.Generator]:
            """Return one random generator for each row."""
            pairs = zip(sample_indices.tolist(), rng_numbers.tolist(), strict=True)
            return [create_sample_rng(config.seed, index, number) for index, number in pairs]

        return GradientTask(
            images=self.images,
            labels=to_device(self.labels, batch.device),
            targets=None if self.targets is None else to_device(self.targets, batch.device),
            kappa=config.threat.kappa,
            clean_logits=select_rows(batch.clean_logits, self.positions),
            norm=config.threat.norm,
            eps=to_device(self.radii.astype(np.float32), batch.device).view(-1, 1, 1, 1),
            oracle=self._create_oracle(self),
            control=self,
            create_rngs=create_rngs,
            mask=batch.mask,
            has_approximate_gradients=config.model.random or bool(config.model.stand_ins),
            is_stochastic=config.model.random,
            gradient_modes=() if config.is_transfer else config.model.gradient_modes,
        )

    def compute_active_mask(self) -> Bools:
        """Return the active rows as of the last synchronization, including those under verification."""
        has_succeeded: Bools = self.batch.get_nearest_distances()[self.positions] <= self._success_distances
        return ~(self.is_deactivated | self.batch.is_stopped[self.positions] | has_succeeded)

    def wait_for_active_mask(self) -> Bools:
        """Wait for the pending verifications and black-box stages, and return the mask of the active rows."""
        self.batch.synchronize_with_host()
        self.batch.wait_for_suspended()
        return self.compute_active_mask()

    def deactivate_rows(self, mask: Tensor) -> None:
        """Deactivate the rows in `mask` at the next read from the device, so that this call does not wait for it."""

        def update_mask(values: Floats) -> None:
            """Deactivate the rows whose value is positive, now that the mask is on the host."""
            self.is_deactivated |= values > 0

        self.batch.reads.defer_read(mask, update_mask)

    def get_active_mask(self) -> Tensor:
        """Wait for the pending verifications, and return the mask of active rows on the batch's device."""
        return to_device(self.wait_for_active_mask(), self.batch.device)

    def mark_inconclusive(self, mask: Tensor, reason: str) -> None:
        """Make `reason` the stop reason of each masked row's sample, if that ends without an example."""
        self.batch.synchronize_with_host()
        for sample in self._select_samples(mask):
            sample.inconclusive_reason = reason

    def record_diagnosis(self, mask: Tensor, diagnosis: Diagnosis) -> None:
        for sample in self._select_samples(mask):
            sample.record_diagnosis(diagnosis)

    @contextmanager
    def enter_stage(
        self, name: str, rows: Tensor, eps: Tensor | None = None, mode: GradientMode | None = None
    ) -> Iterator[GradientTask]:
        """Yield a task of `rows` for the stage `name`. At its end, start verifying the candidates that it found."""
        batch, selected = self.batch, rows.flatten().numpy(force=True)
        radii = self.radii if eps is None else eps.flatten().numpy(force=True).astype(np.float64)
        positions = self.positions[selected]
        batch.stages[positions] = name
        with suppress(NoActiveSamples):
            stage_mode = self.mode if mode is None else mode
            yield RowControl(batch, positions, radii[selected], self._create_oracle, stage_mode).create_task()
        batch.synchronize_with_host()
        if batch.config.threat.eps is not None:
            pending_positions = np.unique(
                positions[batch.candidates.has_candidates[positions] & ~batch.is_stopped[positions]]
            )
            for position in pending_positions.tolist():
                batch.samples[position].candidates.request_verification()
            batch.verify_due_candidates(pending_positions.tolist())

    def run_black_box_attack(self, name: str, mask: Tensor, attack: Callable[[Task], Search], queries: int) -> Tensor:
        """Run `attack` on the sample of each active row in `mask`, with at most `queries` each, and wait.

        Return the highest margin that each row's sample reached; -inf where it did not run.
        """
        batch = self.batch
        rows = np.flatnonzero(self.wait_for_active_mask() & mask.flatten().numpy(force=True))
        radii = dict(zip(self.positions[rows].tolist(), self.radii[rows].tolist(), strict=True))

        def run_sample_search(sample: SampleState, radius: float) -> SampleCoroutine:
            """Run `attack` on `sample` as the stage `name`.

            Return a stop reason if its queries ran out, or else None.
            """
            sample.stage, sample.max_margin = name, -np.inf
            yield from run_search(sample, batch.queue.data, attack, radius, queries)
            return sample.budget.get_stop_reason(1) if sample.budget.remaining_queries < 1 else None

        for position, radius in radii.items():
            batch.samples[position].rng_count = int(batch.rng_counts[position])
            batch.start_coroutine(position, partial(run_sample_search, radius=radius))
        batch.wait_for_suspended()
        batch.rng_counts[list(radii)] = [batch.samples[position].rng_count for position in radii]
        margins = np.full(len(batch.samples), -np.inf, np.float32)
        margins[list(radii)] = [batch.samples[position].max_margin for position in radii]
        return to_device(margins[self.positions], batch.device)

    def retry_rejected_samples(self, name: str, mask: Tensor, attack: Callable[[Task], Search], queries: int) -> None:
        """Run `attack` on each active row in `mask` whose result a detector's rejections would leave unfinished.

        Those earlier rejections then count as handled. It needs --eps, and `_MIN_RETRY_QUERIES` remaining queries.
        """
        batch = self.batch
        if batch.config.threat.eps is None:  # Only the nearest example is verified, after the attack.
            return
        is_retried = self.wait_for_active_mask() & (batch.budget.counts.refused[self.positions] > 0)
        if not is_retried.any():
            return
        is_retried &= mask.flatten().numpy(force=True)
        for row in np.flatnonzero(is_retried).tolist():
            sample = batch.samples[self.positions[row]]
            is_retried[row] = sample.has_unhandled_rejections and sample.budget.remaining_queries >= _MIN_RETRY_QUERIES
            if is_retried[row]:
                sample.supersede_rejected_searches()
        self.run_black_box_attack(name, to_device(is_retried, batch.device), attack, queries)

    def _select_samples(self, mask: Tensor) -> list[SampleState]:
        """Return the sample of each row in `mask`. This reads `mask` from the device."""
        return [self.batch.samples[position] for position in self.positions[mask.flatten().numpy(force=True)].tolist()]

    def _allocate_rng_numbers(self) -> Ints:
        """Return the number of each row's random stream: its sample's next unused one, which is then used up."""
        order = np.argsort(self.positions, kind="stable")
        ordered_positions, occurrences = self.positions[order], np.empty_like(order)
        occurrences[order] = np.arange(len(order)) - np.searchsorted(ordered_positions, ordered_positions)
        numbers: Ints = self.batch.rng_counts[self.positions] + occurrences + 1
        self.batch.rng_counts += np.bincount(self.positions, minlength=len(self.batch.samples))
        return numbers

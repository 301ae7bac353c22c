"""A transfer attack: the surrogates answer every step, and the victim sees only the resulting examples."""

from contextlib import suppress
from functools import partial
from math import inf

import numpy as np
import torch
from torch import Tensor

from attack_client.data.dataset import compute_image_digest
from attack_client.engine.caches import TransferExamples
from attack_client.engine.devices import select_rows, to_device
from attack_client.engine.drivers.attack_control import NoActiveSamples, RowControl
from attack_client.engine.drivers.coroutines import SampleCoroutine
from attack_client.engine.drivers.gradient_batch import GradientBatch
from attack_client.engine.drivers.oracles import Objective, RowOracle, StepOutput, prepare_points, submit_query
from attack_client.engine.result import StopReason
from attack_client.engine.sample_state import SampleState
from attack_client.engine.threat_model import evaluate_predictions
from zoogate.arrays import Floats, Ints


class SurrogateModel:
    """Several surrogates answer with the mean of their logits, and the mean of their gradients."""

    def __init__(self, batch: GradientBatch) -> None:
        """Start each sample of `batch` with no submitted example, and an infinite nearest distance."""
        self._batch = batch
        self._submitted: list[list[Floats]] = [[] for _ in batch.samples]
        self._nearest_distances = batch.images.new_full((len(batch.samples),), inf)
        self._nearest_examples = batch.images.clone() if batch.config.attack.finds_smallest else batch.images

    def run_step(self, control: RowControl, points: Tensor, objective: Objective) -> list[StepOutput]:
        """Query every surrogate for the active rows, and return their mean logits and mean gradients."""
        batch, surrogates = self._batch, self._batch.endpoints.surrogates
        rows = self._select_affordable_rows(control, sum(objective.get_spec(model).cost for model in surrogates))
        if not rows.size:
            return []
        positions, sent_points = control.positions[rows], prepare_points(control, points, rows)
        queries = [submit_query(control, surrogate, objective, sent_points, rows) for surrogate in surrogates]
        batch.endpoints.executor.wait_until(lambda: all(query.is_complete for query in queries))
        for query in queries:
            batch.budget.count_surrogate_queries(positions[query.get_charged_mask()], query.spec.cost)
        outputs = [query.get_output() for query in queries]
        logits, gradients = np.sum([output.predictions / len(outputs) for output in outputs], axis=0), None
        if objective.gradient_count:
            gradients = surrogates[0].convert_gradients(outputs[0].gradients)
            for surrogate, output in zip(surrogates[1:], outputs[1:], strict=True):
                gradients += surrogate.convert_gradients(output.gradients)
            batch.record_gradients(positions, gradients.div_(len(outputs)))
        if batch.config.attack.finds_smallest:
            targets = None if control.targets is None else control.targets[rows]
            result = evaluate_predictions(logits, control.labels[rows], targets, batch.config.threat.kappa)
            if result.adversarial.any():
                adversarial_rows = rows[result.adversarial]
                self._update_nearest(control.positions[adversarial_rows], select_rows(points, adversarial_rows))
        return [StepOutput(rows, logits, gradients)]

    def submit_examples(self, control: RowControl, points: Tensor) -> None:
        """Keep the active rows of `points` for the victim, which `run_transfer_attack` queries later."""
        rows = np.flatnonzero(control.wait_for_active_mask())
        examples = select_rows(points, rows).numpy(force=True).copy()
        for position, example in zip(control.positions[rows].tolist(), examples, strict=True):
            self._submitted[position].append(example)

    def get_nearest_distances(self, control: RowControl) -> Tensor:
        """Return N values: the distance of each row's nearest example on the surrogates, or infinity."""
        return select_rows(self._nearest_distances, control.positions).clone()

    def get_nearest_examples(self, control: RowControl) -> Tensor:
        """Return N×C×H×W: each row's nearest example on the surrogates, or its clean image."""
        return select_rows(self._nearest_examples, control.positions).clone()

    def collect_examples(self, position: int) -> TransferExamples:
        """Return the examples for the victim: those submitted or, for a minimum-norm attack, the nearest one.

        If a minimum-norm attack has none for the sample at `position`, the reason defaults to SURROGATE_HELD.
        """
        reason, examples = self._batch.samples[position].inconclusive_reason, self._submitted[position]
        if self._batch.config.attack.finds_smallest:
            if self._nearest_distances[position] == inf:
                return TransferExamples(np.empty(0, np.float32), reason or StopReason.SURROGATE_HELD)
            examples = [self._nearest_examples[position].numpy(force=True)]
        return TransferExamples(np.array(examples, np.float32), reason)

    def _select_affordable_rows(self, control: RowControl, cost: int) -> Ints:
        """Stop each sample that cannot pay `cost` for each active row, and return the indices of the other rows."""
        batch, mask = self._batch, control.wait_for_active_mask()
        costs = batch.budget.compute_costs(control.positions[mask], cost)
        is_unaffordable = (batch.budget.remaining_queries < 1) | (batch.budget.remaining_surrogate_queries < costs)
        for position in np.flatnonzero((costs > 0) & is_unaffordable).tolist():
            budget = batch.samples[position].budget
            is_victim_spent, sample_cost = budget.remaining_queries < 1, int(costs[position])
            reason = budget.get_stop_reason(1) if is_victim_spent else budget.get_surrogate_stop_reason(sample_cost)
            batch.stop_sample(position, reason)
        return np.flatnonzero(mask & ~batch.is_stopped[control.positions])

    def _update_nearest(self, positions: Ints, points: Tensor) -> None:
        """Keep each of `points`, which are adversarial on the surrogates, if it is its sample's nearest so far."""
        indices, points = to_device(positions, points.device), points.clip(0, 1)
        distances = self._batch.config.threat.norm.compute_norm(points - self._batch.images[indices])
        is_closer = distances < self._nearest_distances[indices].view(-1, 1, 1, 1)
        self._nearest_examples[indices] = torch.where(is_closer, points, self._nearest_examples[indices])
        self._nearest_distances[indices] = torch.fmin(distances.flatten(), self._nearest_distances[indices])


def run_transfer_attack(batch: GradientBatch, positions: Ints, radii: Floats) -> None:
    """Attack the samples at `positions` on the surrogates, each at its entry of `radii`, and then query the victim.

    Examples in the study's cache are reused, and new ones are added. Successes are recorded in the samples.
    """
    cache, model = batch.queue.caches.transfer_examples, SurrogateModel(batch)
    radius_by_position = dict(zip(positions.tolist(), radii.tolist(), strict=True))
    keys = {
        position: _get_cache_key(batch.samples[position], radius) for position, radius in radius_by_position.items()
    }
    lookups = {position: cache.get_examples(key) for position, key in keys.items()} if cache else {}
    cached = {position: entry for position, entry in lookups.items() if entry is not None}
    control = RowControl(batch, positions, radii, partial(RowOracle, model))
    control.is_deactivated |= np.isin(positions, list(cached))
    with suppress(NoActiveSamples):
        batch.config.attack.search(control.create_task(), **batch.config.settings)
    batch.synchronize_with_host()
    uncached = (position for position in keys if position not in cached and not batch.is_stopped[position])
    created = {position: model.collect_examples(position) for position in uncached}
    if cache:
        cache.put_examples({keys[position]: entry for position, entry in created.items()})
    for position, entry in (cached | created).items():
        batch.start_coroutine(position, partial(_query_victim, entry=entry, radius=radius_by_position[position]))
    batch.wait_for_suspended()


def _get_cache_key(sample: SampleState, radius: float) -> str:
    """Return the transfer cache's key for the sample's image, label and target at `radius`."""
    criterion = sample.criterion
    return f"{sample.index} {compute_image_digest(sample.image)} {criterion.label} {criterion.target} {radius!r}"


def _query_victim(sample: SampleState, entry: TransferExamples, radius: float) -> SampleCoroutine:
    """Query the victim with each example of `entry`, until the sample has succeeded within `radius`.

    Return the budget's stop reason if its queries run out first, or else None. The sample takes over the entry's
    inconclusive reason.
    """
    if entry.inconclusive_reason == StopReason.ZERO_GRADIENT:  # It may come from another victim's run.
        sample.record_zero_gradient(True)
    sample.inconclusive_reason = entry.inconclusive_reason
    for example in entry.examples:
        if sample.has_succeeded_within(radius):
            break
        if sample.budget.remaining_queries < 1:
            return sample.budget.get_stop_reason(1)
        was_uint8, float_points = sample.threat.is_uint8, example.reshape(1, *sample.image.shape).clip(0, 1)
        yield from _query_example(sample, float_points, radius)
        if sample.threat.is_uint8 and not was_uint8:  # The victim answers only 8-bit images.
            if sample.budget.remaining_queries >= 1:
                yield from _query_example(sample, float_points, radius)
            else:
                sample.add_unqueried_candidate(sample.quantize_points(float_points, radius)[0])
        yield from sample.verify_candidates(attack_ended=False)
    return None


def _query_example(sample: SampleState, float_points: Floats, radius: float) -> SampleCoroutine:
    """Spend one query of the victim on `float_points`, 1×C×H×W, and record the result in `sample`."""
    points = sample.quantize_points(float_points, radius)
    result = yield points
    sample.record_query(points, result)
    sample.feedback.record_labels(result.labels)

"""The oracle of a gradient attack, and how its queries reach the victim."""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from attack_client.engine.devices import select_rows, to_device
from attack_client.engine.drivers.attack_control import NoActiveSamples, RowControl
from attack_client.engine.endpoints import Endpoint
from attack_client.engine.quantization import quantize_within_ball
from attack_client.engine.threat_model import evaluate_predictions
from attack_client.remote.backends.protocol import NO_INPUTS, SCORES, QuerySpec, RowInputs
from attack_client.remote.query import Query
from zoogate.arrays import Bools, Columns, Floats, Ints
from zoogate.gradient_modes import GradientMode
from zoogate.losses import Loss
from zoogate.tensors import REJECTED_LABEL

_NO_ROWS = np.empty(0, np.int64)


class Objective(NamedTuple):
    """What one step computes. `inputs` has every row of the task, active or not."""

    gradient_count: int = 0
    loss: Loss | None = None
    inputs: RowInputs = NO_INPUTS
    mode: GradientMode = GradientMode.DEFAULT

    def get_spec(self, endpoint: Endpoint) -> QuerySpec:
        """Return the kind of query that computes this step on `endpoint`: scores, or `gradient_count` gradients."""
        if not self.gradient_count:
            return SCORES
        return endpoint.get_gradient_spec(self.loss, self.inputs.targets is not None, self.gradient_count, self.mode)


class StepOutput(NamedTuple):
    """The outputs for the `rows` that were sent."""

    rows: Ints
    logits: Floats
    gradients: Tensor | None
    rejected_rows: Ints = _NO_ROWS


class OracleModel(Protocol):
    """The victim, or the surrogates of a transfer attack."""

    def run_step(self, control: RowControl, points: Tensor, objective: Objective) -> list[StepOutput]:
        """Query the active rows, count them, and keep what they found. The list is empty if none is active."""

    def submit_examples(self, control: RowControl, points: Tensor) -> None:
        """Take the active rows of `points` as final examples, for the victim to classify."""

    def get_nearest_distances(self, control: RowControl) -> Tensor:
        """Return N values: the distance of each row's nearest example so far, or infinity."""

    def get_nearest_examples(self, control: RowControl) -> Tensor:
        """Return N×C×H×W: each row's nearest unverified example in a minimum-norm search, or else its clean image."""


class RowOracle:
    """Implements `Oracle` for the rows of `control`."""

    def __init__(self, model: OracleModel, control: RowControl) -> None:
        """Query `model` for the rows of `control`."""
        self._model, self._control = model, control
        self._host_copy: tuple[Tensor, Columns] | None = None
        self._host_version = 0  # torch raises it at each change in place.

    def query_gradient(self, points: Tensor, loss: Loss, targets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the logits of `points`, and the gradient of `loss` for each row's criterion or towards `targets`."""
        host_targets = self._control.targets if targets is None else self._copy_to_host(targets)
        inputs = RowInputs(self._control.labels, host_targets)
        logits, gradients = self._query_model(points, Objective(1, loss, inputs, self._control.mode))
        return logits, gradients[:, 0]

    def query_jacobian(self, points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return N×classes logits, and the N×M×C×H×W gradients of the logit sums weighted by `weights`, N×M×classes.

        Each active row costs M queries, and the others are zero. Raise `NoActiveSamples` if no row is active.
        """
        inputs = RowInputs(cotangents=self._copy_to_host(weights))
        return self._query_model(points, Objective(weights.shape[1], None, inputs, self._control.mode))

    def query_logits(self, points: Tensor) -> Tensor:
        """Return the N×classes logits of `points`. Each active row costs one query."""
        return self._query_model(points, Objective())[0]

    def submit_examples(self, points: Tensor) -> None:
        """Send `points`, the last iterates of a run, to the victim."""
        self._model.submit_examples(self._control, points.detach())

    def get_nearest_distances(self) -> Tensor:
        """Return N×1×1×1: the distance of each row's nearest adversarial example so far, or infinity."""
        return self._model.get_nearest_distances(self._control).view(-1, 1, 1, 1)

    def get_nearest_examples(self) -> Tensor:
        """Return each row's nearest adversarial example so far, or its clean image."""
        return self._model.get_nearest_examples(self._control)

    def _copy_to_host(self, tensor: Tensor) -> Columns:
        """Return `tensor` as an array. It is cached, since an attack passes the same targets at every step."""
        if self._host_copy is None or self._host_copy[0] is not tensor or self._host_version != tensor._version:
            self._host_copy, self._host_version = (tensor, tensor.numpy(force=True)), tensor._version
        return self._host_copy[1]

    def _query_model(self, points: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        """Return logits N×classes and gradients N×M×C×H×W, with zeros in the inactive rows.

        Raise `NoActiveSamples` if no row is active.
        """
        outputs = self._model.run_step(self._control, points.detach(), objective)
        if not outputs:
            raise NoActiveSamples
        first_output = outputs[0]
        if len(outputs) == 1 and len(first_output.rows) == len(points) and first_output.gradients is not None:
            return to_device(first_output.logits, points.device), first_output.gradients
        logits = np.zeros((len(points), first_output.logits.shape[1]), np.float32)
        gradients = points.new_zeros(len(points), objective.gradient_count, *points.shape[1:])
        for output in outputs:
            logits[output.rows] = output.logits
            if output.gradients is not None:
                gradients.index_copy_(0, to_device(output.rows, points.device), output.gradients)
        return to_device(logits, points.device), gradients


def prepare_points(control: RowControl, points: Tensor, rows: Ints) -> Tensor:
    """Return a copy of those `rows` of `points` as they are sent: in [0,1] and the mask, and quantized if 8-bit."""
    threat, selected = control.batch.config.threat, select_rows(points, rows)
    clipped = selected.clip(0, 1) if selected is points else selected.clip_(0, 1)
    if control.batch.mask is not None:
        clipped = clipped.where(control.batch.mask, select_rows(control.images, rows))
    is_uint8 = control.batch.is_uint8[control.positions[rows]]
    if not is_uint8.any():
        return clipped
    radii = to_device(threat.get_grid_radius(control.radii[rows]), points.device).view(-1, 1, 1, 1)
    quantized = quantize_within_ball(clipped, select_rows(control.images, rows), threat.norm, radii)
    return quantized if is_uint8.all() else quantized.where(to_device(is_uint8, points.device).view_as(radii), clipped)


def submit_query(control: RowControl, endpoint: Endpoint, objective: Objective, points: Tensor, rows: Ints) -> Query:
    """Queue the query of `rows` for `endpoint`, and return it. `points` holds only those rows."""
    batch, inputs = control.batch, objective.inputs
    if objective.gradient_count:
        inputs = inputs.select_rows(rows)
    sample_indices = batch.sample_indices[control.positions[rows]].tolist()
    query = endpoint.create_query(objective.get_spec(endpoint), points, sample_indices, inputs)
    batch.runner.submit_queries()  # Verifications go first, so that they return before the step does.
    batch.endpoints.executor.submit_queries([query])
    return query


class VictimModel:
    """The model of a white-box attack."""

    def run_step(self, control: RowControl, points: Tensor, objective: Objective) -> list[StepOutput]:
        """Query the victim for the active rows. Rows under verification, or newly 8-bit, follow in another query."""
        batch = control.batch
        batch.synchronize_with_host()
        # A row under verification is left out. Only if its candidate fails does it follow, in a second query.
        is_deferred = batch.is_suspended[control.positions]
        was_uint8 = batch.is_uint8.copy()
        outputs = self._query_rows(control, points, objective, ~is_deferred)
        batch.wait_for_suspended()
        if is_deferred.any():
            outputs += self._query_rows(control, points, objective, is_deferred)
        has_switched = batch.is_uint8 & ~was_uint8  # After an unusable answer, the step is repeated with 8-bit points.
        if has_switched.any():
            outputs += self._query_rows(control, points, objective, has_switched[control.positions])
        if not objective.gradient_count:
            outputs += self._repeat_rejected_rows(control, points, outputs)
        return outputs

    def submit_examples(self, control: RowControl, points: Tensor) -> None:
        """Query the victim with the active rows of `points`. Raise NoActiveSamples if there are none."""
        if not self.run_step(control, points, Objective()):
            raise NoActiveSamples

    def get_nearest_distances(self, control: RowControl) -> Tensor:
        """Return N values: the distance of each row's nearest candidate; infinite without one, or with a fixed eps."""
        control.batch.synchronize_with_host()
        distances = control.batch.get_nearest_distances()[control.positions]
        return to_device(distances.astype(np.float32), control.batch.device)

    def get_nearest_examples(self, control: RowControl) -> Tensor:
        """Return N×C×H×W: each row's nearest candidate in a minimum-norm search, or else its clean image."""
        batch = control.batch
        batch.synchronize_with_host()
        batch.candidates.flush_to_trackers()
        examples = np.array([sample.nearest.pixels for sample in batch.samples], np.float32)
        return to_device(examples[control.positions], batch.device)

    def _query_rows(self, control: RowControl, points: Tensor, objective: Objective, mask: Bools) -> list[StepOutput]:
        """Query the victim for the active rows in `mask`, and record their cost and candidates.

        The list has one output, or none if no such row is active and within its budget.
        """
        batch, victim = control.batch, control.batch.endpoints.victim
        cost, mask = objective.get_spec(victim).cost, mask & control.compute_active_mask()
        self._stop_unaffordable_samples(control, points, mask, cost)
        rows = np.flatnonzero(mask & ~batch.is_stopped[control.positions])
        if not rows.size:
            return []
        positions, sent_points = control.positions[rows], prepare_points(control, points, rows)
        query = submit_query(control, victim, objective, sent_points, rows)
        batch.endpoints.executor.wait_until(lambda: query.is_complete)
        batch.budget.count_victim_queries(positions[query.get_charged_mask()], cost, objective.gradient_count > 0)
        logits, gradients = query.get_output()
        targets = None if control.targets is None else control.targets[rows]
        result = evaluate_predictions(logits, control.labels[rows], targets, batch.config.threat.kappa)
        batch.record_victim_result(positions, sent_points, result)
        if gradients is not None:
            gradients = victim.convert_gradients(gradients)
            batch.record_gradients(positions, gradients)
        return [StepOutput(rows, result.logits, gradients, rows[result.labels == REJECTED_LABEL])]

    def _repeat_rejected_rows(self, control: RowControl, points: Tensor, outputs: list[StepOutput]) -> list[StepOutput]:
        """Query the rows of `outputs` that a detector rejected again, as gradient queries, which it may not inspect.

        Return the new outputs without their gradients. The first rejections then count as handled.
        """
        rejected_rows = [row for output in outputs for row in output.rejected_rows.tolist()]
        if not rejected_rows:
            return []
        is_rejected = np.isin(np.arange(len(points)), rejected_rows)
        objective = Objective(1, Loss.MARGIN, RowInputs(control.labels, control.targets))
        repeated_outputs = self._query_rows(control, points, objective, is_rejected)
        for output in repeated_outputs:
            for position in control.positions[output.rows].tolist():
                control.batch.samples[position].handled_rejection_count += 1
        return [output._replace(gradients=None) for output in repeated_outputs]

    def _stop_unaffordable_samples(self, control: RowControl, points: Tensor, mask: Bools, row_cost: int) -> None:
        """Stop each sample whose remaining queries do not cover `row_cost` for each of its rows in `mask`.

        If it has switched to 8-bit queries, its first such row of `points` becomes a candidate without a query.
        """
        batch = control.batch
        costs = batch.budget.compute_costs(control.positions[mask], row_cost)
        for position in np.flatnonzero((costs > 0) & (costs > batch.budget.remaining_queries)).tolist():
            sample = batch.update_sample(position)
            if sample.feedback.unusable_count:
                first_row = np.flatnonzero(mask & (control.positions == position))[:1]
                sample.add_unqueried_candidate(prepare_points(control, points, first_row)[0].numpy(force=True))
            batch.stop_sample(position, sample.budget.get_stop_reason(int(costs[position])))

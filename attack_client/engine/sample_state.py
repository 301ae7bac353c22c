"""One image under attack: its clean check, its candidates, their verification, and its result. Both drivers use it."""

from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

import numpy as np

from attack_client.engine import verification
from attack_client.engine.candidates import (
    MAX_VERIFICATIONS,
    Candidate,
    CandidateTracker,
    FixedEpsilonTracker,
    MinimumNormTracker,
)
from attack_client.engine.config import AttackConfig
from attack_client.engine.contract import Step
from attack_client.engine.feedback import AttackFeedback
from attack_client.engine.norms import add_tolerance
from attack_client.engine.quantization import quantize_uint8, quantize_within_ball
from attack_client.engine.query_budget import QueryBudget
from attack_client.engine.result import INCONCLUSIVE_STOPS, Diagnosis, SampleResult, Status, StopReason
from attack_client.engine.threat_model import AttackCriterion, QueryResult, evaluate_predictions
from zoogate.access import Access
from zoogate.arrays import Floats, Ints
from zoogate.losses import Loss
from zoogate.tensors import NO_LABEL, REJECTED_LABEL, compute_labels


class SampleAssignment(NamedTuple):
    """A sample, with the queries that are set aside for it."""

    sample_index: int
    image: Floats
    label: int | None
    reserved_queries: int
    cached_predictions: Ints | Floats | None  # Of the clean image, from a study's clean pass.


class SampleState:
    """One image under attack: its query budget, its criterion, its candidates, their verification and its result."""

    def __init__(self, config: AttackConfig, assignment: SampleAssignment) -> None:
        """Start the state of the sample of `assignment`, before its clean check and with no query spent."""
        self.config, self.index, self.image = config, assignment.sample_index, assignment.image
        self.threat = config.threat  # Becomes 8-bit if the victim answers only those images.
        self.feedback = AttackFeedback(
            uses_scores=config.access != Access.LABEL, has_output_policy=not config.model.output_policy.is_default
        )
        self.budget = QueryBudget(config, assignment.reserved_queries)
        self.clean_logits: Floats = np.empty(0, np.float32)
        self.criterion = AttackCriterion(0, None if config.targets is None else 0)  # Until the clean check sets it.
        self.stage, self.max_margin = "", -inf
        self.example: Floats | None = None  # Verified.
        self.inconclusive_reason = ""  # Replaces the stop reason if the image survives.
        self.handled_rejection_count = 0  # Rejected queries that do not make the result inconclusive.
        self.rejected_example: Floats | None = None  # The last candidate whose verification was rejected.
        self._rejected_check_count = 0
        self._has_answered_candidate = False  # A detector has let it through, since it rejected a verification.
        self.nearest = MinimumNormTracker(self.image)
        eps = config.threat.eps
        self.candidates: CandidateTracker = self.nearest if eps is None else FixedEpsilonTracker(eps)
        self.rng_count = self._verification_count = 0
        self._cached_predictions = assignment.cached_predictions
        self._result_fields: dict[str, Any] = {"label": assignment.label}

    def create_rng(self) -> np.random.Generator:
        """Return a new random stream. Each run has its own, since how much it consumes can depend on its batch."""
        self.rng_count += 1
        return create_sample_rng(self.config.seed, self.index, self.rng_count)

    def quantize_points(self, points: Floats, radius: float) -> Floats:
        """Return `points` as they are sent: float32, within the mask, and if 8-bit rounded within `radius`."""
        points = points.astype(np.float32, copy=False)
        if self.threat.mask:
            points = np.where(self.threat.mask.pixels, points, self.image)
        if not self.threat.is_uint8:
            return points
        return quantize_within_ball(points, self.image, self.threat.norm, self.config.threat.get_grid_radius(radius))

    def has_succeeded_within(self, radius: float) -> bool:
        """Return whether there is a verified example or, without --eps, a candidate within the finite `radius`."""
        return self.example is not None or (radius < inf and self.nearest.distance <= add_tolerance(radius))

    @property
    def clean_prediction(self) -> int | None:
        """The label that the model gave the clean image; None before the clean check."""
        return self._result_fields.get("clean_prediction")

    def check_clean_image(self) -> Step[StopReason | None]:
        """Classify the clean image, and set the label, the target and the criterion. Return None to attack it.

        Otherwise return MISCLASSIFIED, IS_TARGET (the label is the target) or REFUSED (by a detector). A misclassified
        image that already has its target is recorded as a success at distance 0.
        """
        result = self._evaluate_cached_predictions()
        if result is None:
            result = yield from self._query_for_verification(self.image)
        if REJECTED_LABEL in result.labels:
            return StopReason.REFUSED
        label, target, config = self._result_fields["label"], None, self.config
        if label is None:
            label = verification.get_majority_label(result.labels)
        vote = verification.vote_on_label(label, result.labels)
        self.clean_logits = result.logits[0].copy() if len(result.logits) == 1 else result.logits.mean(axis=0)
        if config.targets:
            rng = create_sample_rng(config.seed, self.index, 0)
            target = config.targets.select_target(self.index, label, self.clean_logits, rng)
        self.criterion = AttackCriterion(label, target, config.min_margin)
        self.feedback.clean_label = vote.prediction
        if self.clean_logits.size:
            clean_margins = self.criterion.compute_loss(self.clean_logits[None], Loss.MARGIN)
            self.feedback.record_clean_margin(clean_margins.item())
        self._result_fields.update(label=label, target=target, clean_prediction=vote.prediction)
        self._result_fields.update(clean_correct=vote.passed, clean_share=vote.fraction)
        if self.clean_logits.size and np.isfinite(self.clean_logits).all():
            ordered = np.sort(self.clean_logits)
            self._result_fields["clean_margin"] = float(ordered[-1] - ordered[-2])
        if vote.passed:
            return StopReason.IS_TARGET if target == label else None
        if target not in (None, label):
            target_vote = verification.vote_on_example(self.criterion, result)
            if target_vote.passed:
                self._record_success(Candidate(self.image, 0.0, 0, ""), 0.0, target_vote)
        return StopReason.MISCLASSIFIED

    def record_query(self, points: Floats, result: QueryResult) -> None:
        """Count one query of the attack for each of `points`, and keep the adversarial ones.

        It also records rejected and unusable answers, the feedback, `max_margin` and the target's best rank.
        """
        self.budget.counts.attack += len(points)
        # For the usual single row, a list is quicker than NumPy.
        labels = result.labels.tolist()
        self.budget.counts.refused += labels.count(REJECTED_LABEL)
        if NO_LABEL in labels:
            self.record_unusable_answers(labels.count(NO_LABEL))
        self.feedback.record_result(result)
        self.max_margin = max(self.max_margin, *result.loss.tolist())
        if self.config.ranks_target:
            logits = result.logits[0]
            rank = 1 + len(logits) - int((logits <= logits[self.criterion.target]).sum())  # NaN ranks last.
            self._result_fields["target_rank"] = min(rank, self._result_fields.get("target_rank", rank))
        if True in result.adversarial.tolist():
            self._add_candidates(points, result)

    def record_unusable_answers(self, count: int) -> None:
        """Count `count` answers without a label (NaN or infinite scores), which make a survival inconclusive.

        The first call switches to 8-bit queries if the clean image is 8-bit. A later one restores the configured
        format.
        """
        if self.feedback.unusable_count or self.threat.is_uint8:
            self.threat = self.config.threat
        elif np.allclose(self.image, quantize_uint8(self.image), rtol=0, atol=1e-7):
            self.threat = replace(self.threat, is_uint8=True)
        self.feedback.unusable_count += count

    def add_unqueried_candidate(self, pixels: Floats) -> None:
        """Pass the attack's last point straight to the verification, if the switch to 8-bit queries used up its query.

        The switch repeats one step, which the cap of a gradient attack has no room for.
        """
        has_switched = self.threat.is_uint8 and not self.config.threat.is_uint8
        if has_switched and self.config.threat.eps is not None:
            distance = self.threat.norm.compute_norm(pixels - self.image).item()
            self.candidates.add_candidate(Candidate(pixels, distance, self.budget.counts.attack, self.stage), -inf)

    def record_zero_gradient(self, is_zero: bool) -> None:
        """Record whether every gradient so far was zero, which makes a survival inconclusive."""
        self.inconclusive_reason = StopReason.ZERO_GRADIENT if is_zero else ""
        self._result_fields["zero_gradient"] = is_zero

    def record_diagnosis(self, diagnosis: Diagnosis) -> None:
        """Add `diagnosis` to the `diagnostics` column of the result."""
        self._result_fields["diagnostics"] = tuple(sorted({*self._result_fields.get("diagnostics", ()), diagnosis}))

    @property
    def has_unhandled_rejections(self) -> bool:
        """Whether a detector rejected a query that no later query or search made up for. That rules out a survival."""
        return self.budget.counts.refused > self.handled_rejection_count

    def supersede_rejected_searches(self) -> None:
        """Mark the attack's rejected queries so far as handled, before a new search. Rejected checks stay unhandled."""
        self.handled_rejection_count = self.budget.counts.refused - self._rejected_check_count

    def is_verification_due(self) -> bool:
        """Return whether a candidate should be verified now, before the attack ends.

        Once a detector has rejected an example, half of the verifications are kept for candidates that it has answered.
        """
        is_reserved = self.rejected_example is not None and self._verification_count >= MAX_VERIFICATIONS // 2
        if is_reserved and not self._has_answered_candidate:
            return False
        return self.candidates.get_next_candidate(self._verification_count, attack_ended=False) is not None

    def verify_candidates(self, attack_ended: bool) -> Step[None]:
        """Query the candidates that the tracker has due, while the budget allows. One that passes becomes `example`.

        With `attack_ended`, those that the tracker kept for the end are due too.
        """
        while self.budget.can_afford_check:
            candidate = self.candidates.get_next_candidate(self._verification_count, attack_ended)
            if candidate is None:
                return
            if self.threat.is_uint8:
                candidate = candidate._replace(pixels=quantize_uint8(candidate.pixels))
            passed = yield from self._verify_candidate(candidate)
            self._verification_count += passed is not None
            self.candidates.record_verification(bool(passed))
            self._has_answered_candidate = False

    def verify_external_example(self, pixels: Floats) -> Step[StopReason]:
        """Verify `pixels`, which another tool made, in place of an attack. If they pass, they become `example`.

        Return END whether or not they pass; OUTSIDE, without a query, if they lie outside the threat model. The
        feedback is marked as informative, so a failure counts as a survival.
        """
        self.feedback.is_informative = True  # The other tool's queries are not known.
        passed = yield from self._verify_candidate(Candidate(pixels, 0.0, 0, ""))
        return StopReason.OUTSIDE if passed is None else StopReason.END

    def compute_allowed_distance(self, candidate: Candidate) -> float | None:
        """Return the candidate's verified distance, or None if it lies outside the threat model."""
        return verification.compute_allowed_distance(candidate.pixels, self.image, self.threat)

    def run_final_checks(self) -> Step[None]:
        """Verify the remaining candidates and, with --check-rounding, query the example rounded to 8 bits."""
        yield from self.verify_candidates(attack_ended=True)
        if self.config.check_rounding and self.example is not None and self.budget.can_afford_check:
            result = yield from self._query_for_verification(quantize_uint8(self.example))
            rejected_count = result.labels.tolist().count(REJECTED_LABEL)
            self.handled_rejection_count += rejected_count
            if not rejected_count:  # Otherwise the column stays null, for unknown.
                self._result_fields["survives_rounding"] = verification.vote_on_example(self.criterion, result).passed

    def build_result(self, stop: str) -> SampleResult:
        """Return the sample's row. `stop` is why the attack ended, from which the status and final reason derive."""
        has_example, counts = self.example is not None, self.budget.counts
        if stop == StopReason.MISCLASSIFIED:
            status = Status.MISCLASSIFIED
        elif has_example and self.config.threat.eps is not None:
            status, stop = Status.BROKEN, StopReason.EXAMPLE
        elif stop == StopReason.BUDGET or self.candidates.get_next_candidate(self._verification_count, True):
            status, stop = Status.UNFINISHED, StopReason.BUDGET
        elif self.has_unhandled_rejections or stop == StopReason.REFUSED:
            status, stop = Status.UNFINISHED, StopReason.REFUSED
        elif has_example:
            status = Status.BROKEN
        else:
            stop = self._get_survival_stop_reason(stop)
            status = Status.UNFINISHED if stop in INCONCLUSIVE_STOPS else Status.SURVIVED
        return SampleResult(
            self.index,
            status,
            stop,
            queries=counts.attack,
            check_queries=counts.check,
            gradient_queries=counts.gradient,
            surrogate_queries=counts.surrogate,
            refused_queries=counts.refused,
            **self._result_fields,
        )

    def needs_constant_model_check(self, stop: str) -> bool:
        """Return whether the image is inconclusive because the victim never gave another label than the clean one.

        It is false if the attack's own `stop` is BUDGET, REFUSED or NO_START.
        """
        has_ended_normally = stop not in (StopReason.BUDGET, StopReason.REFUSED, StopReason.NO_START)
        return has_ended_normally and self._get_survival_stop_reason(stop) == StopReason.NO_START

    def _get_survival_stop_reason(self, stop: str) -> str:
        """Return the stop reason of an image without an example: one of `INCONCLUSIVE_STOPS` if it was not tested."""
        if self.feedback.unusable_count:
            return StopReason.UNUSABLE
        threat = self.config.threat
        if stop == StopReason.IS_TARGET or (threat.eps is not None and threat.get_attack_radius(threat.eps) == 0):
            return stop  # There was nothing to search for, or no other point in the ball.
        stop = self.inconclusive_reason or stop
        return stop if stop in INCONCLUSIVE_STOPS else self.feedback.get_inconclusive_reason() or stop

    def _add_candidates(self, points: Floats, result: QueryResult) -> None:
        """Pass the adversarial `points` to the tracker: all of them or, in a minimum-norm search, the nearest.

        After a rejected verification they take priority over those of gradient queries, which no detector has seen.
        """
        takes_priority = self.rejected_example is not None
        rows = result.adversarial.nonzero()[0]
        distances = self.threat.norm.compute_norm(points[rows] - self.image).ravel()
        indices = [distances.argmin()] if self.candidates is self.nearest else range(len(rows))
        for index in indices:
            candidate = Candidate(points[rows[index]], float(distances[index]), self.budget.counts.attack, self.stage)
            self.candidates.add_candidate(candidate, inf if takes_priority else result.loss[rows[index]])
        if takes_priority and distances.min() <= self.candidates.max_distance:
            self._has_answered_candidate = True
            self.candidates.request_verification()

    def _evaluate_cached_predictions(self) -> QueryResult | None:
        """Return the study's cached clean predictions as a result, or None. Only its labels and logits are valid."""
        predictions = self._cached_predictions
        if predictions is None:
            return None
        if predictions.ndim == 2 and not self.config.needs_scores:
            predictions = compute_labels(predictions.astype(np.float32))
        return evaluate_predictions(predictions, np.zeros(len(predictions), np.int64), None, 0)

    def _verify_candidate(self, candidate: Candidate) -> Step[bool | None]:
        """Query `candidate`, and record it as the example if it passes. Return whether it passed.

        Return None, without a query, if it lies outside the threat model.
        """
        distance = self.compute_allowed_distance(candidate)
        if distance is None:
            return None
        result = yield from self._query_for_verification(candidate.pixels)
        self.feedback.unusable_count += result.labels.tolist().count(NO_LABEL)
        if REJECTED_LABEL in result.labels:
            self.rejected_example = candidate.pixels
        vote = verification.vote_on_example(self.criterion, result)
        if vote.passed:
            self._record_success(candidate, distance, vote)
        return vote.passed

    def _query_for_verification(self, pixels: Floats) -> Step[QueryResult]:
        """Query `pixels` once for each verification draw, and count those as check queries."""
        results, cost, max_rows = [], self.budget.check_cost, self.config.max_rows_per_query
        for start in range(0, cost, max_rows):
            copies = min(max_rows, cost - start)
            result = yield pixels[None] if copies == 1 else np.broadcast_to(pixels, (copies, *pixels.shape))
            results.append(result)
            self.budget.counts.check += copies
            rejected_count = result.labels.tolist().count(REJECTED_LABEL)
            self.budget.counts.refused += rejected_count
            self._rejected_check_count += rejected_count
        return QueryResult.concatenate_results(results)

    def _record_success(self, candidate: Candidate, distance: float, vote: verification.Vote) -> None:
        """Keep the verified `candidate` as the example, and fill in the result's distance, stage and trace."""
        # Earlier points of the trace had one query each, which is too few for a stochastic model.
        trace = [] if self.config.model.random else self.nearest.trace
        earlier_points = (point for point in trace if point[0] < candidate.queries and point[1] > distance)
        queries, distances = zip(*earlier_points, (candidate.queries, distance), strict=True)
        self.example = candidate.pixels
        self._result_fields.update(success=True, distance=distance, stage=candidate.stage or None)
        self._result_fields.update(success_share=vote.fraction, example_prediction=vote.prediction)
        self._result_fields.update(trace_queries=queries, trace_distances=distances)


def create_sample_rng(seed: int, sample_index: int, rng_number: int) -> np.random.Generator:
    """Return the sample's random stream `rng_number`.

    Number 0 selects the target, and each run of an attack takes the next.
    """
    return np.random.default_rng([seed, sample_index, rng_number])

"""Decides whether the results establish a minimum worst-case robust accuracy, for `--fail-under`."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from attack_client.analysis.columns import count_true, group_by
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults, ThreatKey
from attack_client.analysis.threat_cases import list_threat_cases
from attack_client.analysis.worst_case import WorstCase

_TOLERANCE = 1e-12


@dataclass(frozen=True)
class AccuracyBounds:
    """Bounds on one model's robust accuracy at one eps, as its unbroken images in disjoint groups.

    `--fail-under` accepts only `confirmed_count`: the robust images that survived an attack that is not weak, or any
    attack with `--allow-weak-attack`.
    """

    model_label: str
    threat: ThreatKey
    eps: float
    image_count: int
    confirmed_count: int
    pending_count: int  # Resuming would complete them.
    rejected_count: int  # A query detector stopped their attack.
    inconclusive_count: int
    weakly_attacked_count: int  # They survived only `weak_runs`.
    weak_runs: list[RunResults]

    @property
    def unconfirmed_count(self) -> int:
        """The unbroken images that are pending, rejected, inconclusive or only weakly attacked."""
        return self.pending_count + self.rejected_count + self.inconclusive_count + self.weakly_attacked_count

    @property
    def confirmed_accuracy(self) -> float:
        """The lower bound: the robust accuracy if no unconfirmed image were robust."""
        return self.confirmed_count / self.image_count

    @property
    def max_accuracy(self) -> float:
        """The robust accuracy if every unconfirmed image were robust."""
        return (self.confirmed_count + self.unconfirmed_count) / self.image_count


class MissingReason(StrEnum):
    NO_FIXED_EPS = "no_fixed_eps"
    ONLY_POSITIVE_KAPPA = "only_positive_kappa"


class MissingModel(NamedTuple):
    model_label: str
    reason: MissingReason


class ThreatMinimum(NamedTuple):
    """The `fail_under` of a suite's threat at one eps."""

    threats: tuple[ThreatKey, ...]  # One for each target and kappa, without a dataset label.
    eps: float
    min_accuracy: float
    model_names: tuple[str, ...] = ()  # The available models that the suite attacks under this threat.


def is_below_minimum(accuracy: float, min_accuracy: float) -> bool:
    """Return whether `accuracy` is below `min_accuracy` by more than a rounding error."""
    return accuracy < min_accuracy - _TOLERANCE


def list_accuracy_bounds(results: ResultSet, allow_weak_attack: bool) -> list[AccuracyBounds]:
    """Return the bounds of each model, threat model and eps, at the access level with the lowest confirmed accuracy.

    With `allow_weak_attack`, an image that survived only weak attacks is confirmed too.
    """
    all_bounds = []
    for threat, eps, threat_cases in list_threat_cases(results):
        if not eps:
            continue
        cases = [case for case in threat_cases if case.image_count]
        for model_cases in group_by(cases, lambda case: case.model_label).values():
            level_bounds = [_compute_bounds(case, threat, eps, allow_weak_attack) for case in model_cases]
            all_bounds.append(min(level_bounds, key=lambda bounds: (bounds.confirmed_accuracy, bounds.max_accuracy)))
    return all_bounds


def select_threat_bounds(minimum: ThreatMinimum, all_bounds: list[AccuracyBounds]) -> list[AccuracyBounds]:
    """Return those of `all_bounds` that have the eps and one of the threat models of `minimum`."""
    return [
        bounds
        for bounds in all_bounds
        if bounds.eps == minimum.eps and bounds.threat._replace(dataset_label="", variant="") in minimum.threats
    ]


def find_untested_models(
    results: ResultSet, all_bounds: list[AccuracyBounds], allow_weak_attack: bool
) -> list[MissingModel]:
    """Return the models of `results` that have no entry in `all_bounds`, each with the reason.

    Unless `allow_weak_attack` is set, an entry with a positive kappa does not count.
    """
    attacked_models = {bounds.model_label for bounds in all_bounds}
    accepted_models = {bounds.model_label for bounds in all_bounds if allow_weak_attack or not bounds.threat.kappa}
    missing_models = []
    for label in sorted(set(results.model_labels) - accepted_models):
        reason = MissingReason.ONLY_POSITIVE_KAPPA if label in attacked_models else MissingReason.NO_FIXED_EPS
        missing_models.append(MissingModel(label, reason))
    return missing_models


def _compute_bounds(case: WorstCase, threat: ThreatKey, eps: float, allow_weak_attack: bool) -> AccuracyBounds:
    """Count the unbroken images of `case`, by whether their robustness is confirmed and, if not, by the reason."""
    weakly_attacked_count = 0 if allow_weak_attack else count_true(case.robust_mask & ~case.strongly_tested_mask)
    rejected_mask = case.unfinished_mask & case.rejected_mask
    if case.rejected_mask.any():
        # A run with rejected images has no conclusive results, so the detector is the cause of these too.
        rejected_mask |= case.inconclusive_mask
    return AccuracyBounds(
        model_label=case.model_label,
        threat=threat,
        eps=eps,
        image_count=case.image_count,
        confirmed_count=case.robust_count - weakly_attacked_count,
        pending_count=count_true(case.unfinished_mask & ~rejected_mask),
        rejected_count=count_true(rejected_mask),
        inconclusive_count=count_true(case.inconclusive_mask & ~rejected_mask),
        weakly_attacked_count=weakly_attacked_count,
        weak_runs=[run for run in case.runs if run.weaknesses.is_weak],
    )

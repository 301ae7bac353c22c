"""The verification of every reported example. It shares no arithmetic with the attacks or criteria."""

from dataclasses import dataclass

import numpy as np

from attack_client.engine.threat_model import AttackCriterion, QueryResult, ThreatModel
from zoogate.arrays import Floats, Ints

STOCHASTIC_DRAW_COUNT = 20


def get_verification_draw_count(is_stochastic: bool) -> int:
    """Return the number of queries in one clean check or verification."""
    return STOCHASTIC_DRAW_COUNT if is_stochastic else 1


@dataclass(frozen=True)
class Vote:
    """The outcome of a clean check or a verification, whose draws are repeated queries of one image."""

    fraction: float  # Of the verification draws that passed.
    prediction: int  # The majority label among those that passed, or among all if at most half passed.

    @property
    def passed(self) -> bool:
        """Whether `fraction` is a strict majority."""
        return self.fraction > 0.5


def compute_allowed_distance(example: Floats, image: Floats, threat: ThreatModel) -> float | None:
    """Return the distance of `example` from `image` in float64, or None if `threat` does not allow it.

    It must have the image's shape, and lie in [0,1], the mask, the ball (with no tolerance) and any 8-bit grid.
    """
    if example.shape != image.shape or not ((example >= 0) & (example <= 1)).all():
        return None
    perturbation = np.abs(example.astype(np.float64) - image)
    if threat.is_uint8:
        if np.abs(example * 255 - np.rint(example * 255)).max() > 1e-4:
            return None
        perturbation = np.rint(perturbation * 255)
    if threat.mask and perturbation[:, ~threat.mask.pixels].any():
        return None
    norm_value = threat.norm.compute_verified_norm(perturbation)
    distance = norm_value / 255 if threat.is_uint8 and not threat.norm.is_discrete else norm_value
    return distance if threat.eps is None or distance <= threat.eps else None


def vote_on_label(label: int, labels: Ints) -> Vote:
    """Return the vote on whether the draws' predicted `labels` equal `label`."""
    return _count_votes(labels, (labels == label) & (labels >= 0))


def vote_on_example(criterion: AttackCriterion, result: QueryResult) -> Vote:
    """Return the vote on whether the draws in `result` meet `criterion`, including its kappa."""
    labels = result.labels
    passed = (labels != criterion.label) & (labels >= 0) if criterion.target is None else labels == criterion.target
    if criterion.kappa:
        ordered = np.sort(result.logits, axis=1)
        competing_logits = result.logits[:, criterion.label] if criterion.target is None else ordered[:, -2]
        passed &= ordered[:, -1] - competing_logits >= criterion.kappa
    return _count_votes(labels, passed)


def get_majority_label(labels: Ints) -> int:
    """Return the most frequent of `labels`; the lowest one in a tie."""
    values, counts = np.unique(labels, return_counts=True)
    return int(values[counts.argmax()])


def _count_votes(labels: Ints, passed: np.ndarray) -> Vote:
    """Return the vote of draws that gave `labels`, where `passed` marks those that count in favour."""
    fraction = float(passed.mean())
    return Vote(fraction, get_majority_label(labels[passed] if fraction > 0.5 else labels))

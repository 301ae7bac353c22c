"""The attacker's criterion of success, and the perturbations that it may use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from attack_client.engine.mask import Mask
from attack_client.engine.norms import Norm
from zoogate.arrays import Bools, Floats, Ints
from zoogate.losses import Loss
from zoogate.tensors import REJECTED_LABEL, compute_labels


@dataclass(frozen=True)
class ThreatModel:
    norm: Norm
    eps: float | None  # None: search for the smallest distance.
    kappa: float = 0  # The margin by which the criterion must be met; in a transfer attack, on the surrogates.
    is_uint8: bool = False
    mask: Mask | None = None  # None: every pixel may change.

    def get_attack_radius(self, radius: float) -> float:
        """Return `radius`, reduced so that an attack's points within it pass the verification at `radius`.

        It is rounded down for a discrete norm and for 8-bit L∞, and shrunk by about 2e-6 of itself for float pixels.
        """
        return self.norm.get_attack_radius(radius, self.is_uint8)

    def compute_max_radius(self, shape: tuple[int, ...]) -> float:
        """Return the distance between an all-0 and an all-1 image of `shape`; for L0 or a patch, within the mask."""
        if self.mask and self.norm.is_discrete:
            return float(self.norm.compute_norm(self.mask.pixels[None].astype(np.float32)).item())
        return self.norm.compute_diameter(shape)

    def get_grid_radius(self, radius: Any) -> Any:
        """Return the radius within which to round an attack's points to 8 bits, given the attack's `radius`.

        With --eps and float pixels, it adds back what `get_attack_radius` subtracted, up to `eps`, so that a change of
        exactly `eps`, such as 8/255, stays allowed. Otherwise it is `radius`.
        """
        return radius if self.eps is None or self.is_uint8 else np.minimum(radius * (1 + 3e-6) + 2e-7, self.eps)


@dataclass(frozen=True)
class AttackCriterion:
    """The prediction must differ from `label`, or equal `target` if there is one, by a margin of at least `kappa`."""

    label: int
    target: int | None = None
    kappa: float = 0

    def compute_loss(self, logits: Floats, loss: Loss) -> Floats:
        """Return `loss` for each row of `logits` under this criterion; -inf for a row without an output."""
        return _compute_loss(loss, logits, *stack_criteria([self] * len(logits)))


@dataclass(slots=True)
class QueryResult:
    """The model's outputs at the attack's access level, with one row per image."""

    labels: Ints
    adversarial: Bools  # The criterion is met.
    logits: Floats  # With label access, it has no columns.
    loss: Floats  # The criterion's margin, which is positive when it is met; with label access, 0.

    def __getitem__(self, rows: slice) -> QueryResult:
        return QueryResult(self.labels[rows], self.adversarial[rows], self.logits[rows], self.loss[rows])

    @staticmethod
    def concatenate_results(parts: Sequence[QueryResult]) -> QueryResult:
        """Return one result with the rows of all `parts`. A single part is returned as it is."""
        if len(parts) == 1:
            return parts[0]
        columns = zip(*((part.labels, part.adversarial, part.logits, part.loss) for part in parts), strict=True)
        return QueryResult(*map(np.concatenate, columns))


def stack_criteria(criteria: Sequence[AttackCriterion]) -> tuple[Ints, Ints | None]:
    """Return the labels and the targets of `criteria`, which are all targeted or all untargeted.

    The targets are None if they are untargeted.
    """
    labels = np.array([criterion.label for criterion in criteria], np.int64)
    if not criteria or criteria[0].target is None:
        return labels, None
    return labels, np.array([criterion.target for criterion in criteria], np.int64)


def evaluate_predictions(predictions: Ints | Floats, labels: Ints, targets: Ints | None, kappa: float) -> QueryResult:
    """Return the `QueryResult` of `predictions`, which are N labels or N×classes logits.

    A row is adversarial if it predicts its entry of `targets` or, without those, a valid class other than its entry of
    `labels`. A non-zero `kappa` also requires that margin, and so needs logits.
    """
    loss: Floats
    if predictions.ndim == 1:
        predicted, logits = predictions, np.empty((len(predictions), 0), np.float32)
        loss = np.zeros(len(predictions), np.float32)
    else:
        logits = predictions.astype(np.float32, copy=False)
        predicted, loss = compute_labels(logits), _compute_loss(Loss.MARGIN, logits, labels, targets)
        if REJECTED_LABEL in predicted:  # To an attack, an image without an output is all NaN.
            logits = np.where(predicted[:, None] == REJECTED_LABEL, np.float32(np.nan), logits)
    adversarial = (predicted != labels) & (predicted >= 0) if targets is None else predicted == targets
    if kappa:
        adversarial &= loss >= kappa
    return QueryResult(predicted.astype(np.int64, copy=False), adversarial, logits, loss)


def _compute_loss(loss: Loss, logits: Floats, labels: Ints, targets: Ints | None) -> Floats:
    """Return `loss`, with -inf for an image without an output, so that no search moves towards it."""
    with np.errstate(all="ignore"):
        values: Floats = loss(logits, labels, targets)
    return np.where(np.isnan(values), np.float32(-np.inf), values)

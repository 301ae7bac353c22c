"""The penalty term of C&W and EAD, c × max(κ − margin, 0), with each image's binary search for the constant c."""

import torch
from torch import Tensor

from attack_client.engine.gradient_contract import GradientTask
from zoogate.losses import Loss

_MAX_CONSTANT = 1e10


class MarginPenalty:
    def __init__(self, task: GradientTask, initial_constant: float) -> None:
        """Start each image's penalty weight at `initial_constant`, with (0, ∞) as the interval of its binary search."""
        self._task = task
        self._constant = torch.full_like(task.eps, initial_constant)
        self._lower_bound = torch.zeros_like(task.eps)
        self._upper_bound = torch.full_like(task.eps, torch.inf)
        self._has_succeeded = torch.zeros_like(task.eps, dtype=torch.bool)  # In the current round.

    def query_gradient(self, points: Tensor) -> Tensor:
        """Query the margin's gradient at `points`, and return the penalty's, which is zero for an adversarial point.

        Those points count as successes of this round.
        """
        logits, margin_gradient = self._task.oracle.query_gradient(points, Loss.MARGIN)
        is_adversarial = self.record_successes(logits)
        return -self._constant * ~is_adversarial * margin_gradient

    def record_successes(self, logits: Tensor) -> Tensor:
        """Return which rows of `logits` are adversarial, and count them as successes of this round."""
        is_adversarial = self._task.compute_margin_minus_kappa(logits) > 0
        self._has_succeeded |= is_adversarial
        return is_adversarial

    def discard_successes(self) -> None:
        """Forget this round's successes so far, so that they do not lower the constant."""
        self._has_succeeded = torch.zeros_like(self._has_succeeded)

    def update_constant(self) -> None:
        """End a round: multiply c by 10 until a round has succeeded, and bisect it from then on.

        The round's successes are discarded.
        """
        self._upper_bound = self._constant.where(self._has_succeeded, self._upper_bound)
        self._lower_bound = self._lower_bound.where(self._has_succeeded, self._constant)
        midpoint = (self._lower_bound + self._upper_bound) / 2
        self._constant = (10 * self._constant).where(self._upper_bound.isinf(), midpoint).clip(max=_MAX_CONSTANT)
        self.discard_successes()

"""The best margin and point of each image, over all stages of a search in one ball."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attack_client.engine.gradient_contract import GradientTask, Oracle
from attack_client.engine.norms import LINF_NORM, add_tolerance
from zoogate.gradient_modes import GradientMode
from zoogate.losses import Loss


class _TrackingOracle:
    """Implements `Oracle`, and keeps each row's highest margin inside the ball, with its point."""

    def __init__(self, task: GradientTask) -> None:
        """Wrap the oracle of `task`. Each row's best point starts as its clean image, with a margin of −∞."""
        self._task = task
        self.best_margins = torch.full_like(task.eps.flatten(), -torch.inf)
        self.best_points = task.images

    def query_gradient(self, points: Tensor, loss: Loss, targets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the wrapped oracle's logits and gradients, and record the margins of `points`."""
        logits, gradients = self._task.oracle.query_gradient(points, loss, targets)
        self._record_margins(points, logits)
        return logits, gradients

    def query_jacobian(self, points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the wrapped oracle's logits and Jacobian, and record the margins of `points`."""
        logits, gradients = self._task.oracle.query_jacobian(points, weights)
        self._record_margins(points, logits)
        return logits, gradients

    def query_logits(self, points: Tensor) -> Tensor:
        """Return the wrapped oracle's logits, and record the margins of `points`."""
        logits = self._task.oracle.query_logits(points)
        self._record_margins(points, logits)
        return logits

    def submit_examples(self, points: Tensor) -> None:
        """Query the logits of `points`, so that their margins are recorded."""
        self.query_logits(points)

    def get_nearest_distances(self) -> Tensor:
        return self._task.oracle.get_nearest_distances()

    def get_nearest_examples(self) -> Tensor:
        return self._task.oracle.get_nearest_examples()

    def _record_margins(self, points: Tensor, logits: Tensor) -> None:
        """Keep each row of `points` that is inside the ball and has that row's highest margin so far."""
        task = self._task
        margins = Loss.MARGIN(logits, task.labels, task.targets)
        is_better = (margins > self.best_margins) & logits.any(dim=1)  # The logits of an inactive row are zeros.
        if task.norm is not LINF_NORM:  # Only there does a stage query outside the ball.
            is_better &= (task.norm.compute_norm(points - task.images) <= add_tolerance(task.eps)).flatten()
        self.best_margins = margins.where(is_better, self.best_margins)
        self.best_points = points.where(is_better.view(-1, 1, 1, 1), self.best_points)


@dataclass
class Stage:
    task: GradientTask
    rows: Tensor  # For each row of `task`, the index of its image.
    fractions: Tensor  # After the stage: the gap fraction that it reached on each image, or -inf.


class Progress:
    """An image's gap is kappa minus its clean margin. Its gap fraction is the part of that gap which is closed."""

    def __init__(self, task: GradientTask) -> None:
        """Start each image of `task` at its clean point, with none of its gap closed."""
        self.task = task
        self.fractions = torch.zeros_like(task.clean_margins)
        self.best_points = task.images.clone()

    def compute_fractions(self, margins: Tensor) -> Tensor:
        """Return each image's gap fraction at `margins`: 0 at its clean margin, 1 at kappa, and -inf for NaN."""
        gaps = (self.task.kappa - self.task.clean_margins).clip(min=1e-12)
        return ((margins - self.task.clean_margins) / gaps).nan_to_num(-torch.inf, neginf=-torch.inf)

    def select_active(self, mask: Tensor) -> Tensor:
        """Return `mask`, with one element for each image, without the images that are no longer under attack."""
        return mask & self.task.control.get_active_mask()

    @contextmanager
    def enter_stage(self, name: str, rows: Tensor, mode: GradientMode | None = None) -> Iterator[Stage]:
        """Yield a stage on the images that `rows`, a mask or indices, selects, as `AttackControl.enter_stage` does.

        When it ends, its best margins and points are merged into `fractions` and `best_points`.
        """
        indices = rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows
        with self.task.control.enter_stage(name, indices, mode=mode) as task:
            tracker = _TrackingOracle(task)
            oracle: Oracle = tracker
            stage = Stage(replace(task, oracle=oracle), indices, self.fractions)
            yield stage
        margins = torch.full_like(self.fractions, -torch.inf)
        margins.scatter_reduce_(0, indices, tracker.best_margins, "amax")
        stage.fractions = self.compute_fractions(margins)
        is_improved = stage.fractions > self.fractions
        self.fractions = stage.fractions.where(is_improved, self.fractions)
        # Of an image's rows with equal margins, the last is taken, on every device.
        row_numbers = torch.arange(len(indices), device=indices.device)
        is_best_row = is_improved[indices] & (tracker.best_margins == margins[indices])
        best_rows = torch.full_like(self.task.labels, -1)
        best_rows.scatter_reduce_(0, indices, row_numbers.where(is_best_row, -1), "amax")
        improved = is_improved.nonzero()[:, 0]
        self.best_points[improved] = tracker.best_points[best_rows[improved]]

"""The input of a gradient attack: a batch of images on one device, an oracle, and control of which rows are active."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from attack_client.engine.contract import Search, Task
from attack_client.engine.norms import LINF_NORM, Norm, project_to_feasible_set
from attack_client.engine.result import Diagnosis
from zoogate.gradient_modes import GradientMode
from zoogate.losses import Loss


class Oracle(Protocol):
    """The model or, in a transfer attack, its surrogates. Only active rows are charged; the others return zeros.

    When no row is active, a query does not return, and the attack or its stage ends there.
    """

    def query_gradient(self, points: Tensor, loss: Loss, targets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return N×classes logits, and the N×C×H×W gradient of each row's `loss`, which the attack should ascend.

        The loss is for the row's own criterion, unless `targets` gives a target class for each row.
        """

    def query_jacobian(self, points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits, and for `weights` N×M×classes the gradients N×M×C×H×W of those sums of logits. Costs M."""

    def query_logits(self, points: Tensor) -> Tensor:
        """Return N×classes logits, at the cost of one query for each active row."""

    def submit_examples(self, points: Tensor) -> None:
        """Have the victim classify `points`, the last iterates of a run, at one query for each active row.

        A transfer attack with a radius sends the victim only these points, after the attack has returned.
        """

    def get_nearest_distances(self) -> Tensor:
        """Return N×1×1×1: the distance of each image's nearest example so far, or infinity.

        Only a minimum-norm search tracks them. Otherwise they stay infinite.
        """

    def get_nearest_examples(self) -> Tensor:
        """Return N×C×H×W: each row's nearest example in a minimum-norm search, or else its clean image."""


class AttackControl(Protocol):
    """A row stays active until it has an example, its queries run out, or the attack deactivates it."""

    def deactivate_rows(self, mask: Tensor) -> None:
        """Stop querying the masked rows in this task. The task of an enclosing stage is not affected."""

    def get_active_mask(self) -> Tensor:
        """Return which rows are active. A stage of only those saves the arithmetic of the others."""

    def mark_inconclusive(self, mask: Tensor, reason: str) -> None:
        """Set the stop reason of the masked rows that end without an example to `reason`.

        They are then `unfinished` if it is one of `INCONCLUSIVE_STOPS`, and otherwise still `survived`.
        """

    def record_diagnosis(self, mask: Tensor, diagnosis: Diagnosis) -> None:
        """Add `diagnosis` to the results of the masked rows."""

    def enter_stage(
        self, name: str, rows: Tensor, eps: Tensor | None = None, mode: GradientMode | None = None
    ) -> AbstractContextManager[GradientTask]:
        """Return a context with a task of `rows`, a mask or indices that may repeat. Its examples get the stage `name`.

        `eps`, with one radius for each row of this task, and `mode` replace the radii and the backward pass. A query
        without an active row exits the `with` block.
        """

    def run_black_box_attack(self, name: str, mask: Tensor, attack: Callable[[Task], Search], queries: int) -> Tensor:
        """Run a score or decision attack as the stage `name` on the active masked rows, with at most `queries` each.

        Return N values: the highest margin that each row's sample reached, or -inf where it did not run.
        """

    def retry_rejected_samples(self, name: str, mask: Tensor, attack: Callable[[Task], Search], queries: int) -> None:
        """Run `attack`, which must adapt to a detector, on the masked rows that rejections would leave unfinished.

        It is the stage `name`, with at most `queries` for each sample. Without --eps, nothing runs.
        """


@dataclass(frozen=True)
class FeasibleSet:
    """For each of `images`, the points of its norm ball that lie in [0,1]."""

    images: Tensor
    norm: Norm
    eps: Tensor  # N×1×1×1. Infinite where the attack itself is to find the smallest distance.
    create_rngs: Callable[[], list[np.random.Generator]]
    mask: Tensor | None = field(default=None, kw_only=True)  # H×W: the pixels that may change. None for all.

    @cached_property
    def rngs(self) -> list[np.random.Generator]:
        """One generator per row. They are on the host, so that a seed gives the same numbers on every device."""
        return self.create_rngs()

    def project(self, points: Tensor) -> Tensor:
        """Project each of `points`, N×C×H×W, into the mask, into the ball around its image, and into [0,1]."""
        if self.mask is not None:
            points = points.where(self.mask, self.images)
        if self.norm is not LINF_NORM:
            return project_to_feasible_set(self.norm, points, self.images, self.eps)
        return points.clip(*self._bounds)

    @cached_property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        """The lower and the upper bound of each pixel in an L∞ ball."""
        return (self.images - self.eps).clip_(0, 1), (self.images + self.eps).clip_(0, 1)

    def sample_random_points(self) -> Tensor:
        """Return N×C×H×W: a uniformly random point of each row's ball, clipped to [0,1]."""
        perturbations = np.empty(self.images.shape, np.float32)
        for row, rng in zip(perturbations, self.rngs, strict=True):
            row[...] = self.norm.sample_unit_ball(rng, row.shape)
        on_device = torch.from_numpy(perturbations).to(self.images.device)
        return self.project(on_device.mul_(self.eps).add_(self.images))


@dataclass(frozen=True)
class GradientTask(FeasibleSet):
    """Every tensor is on the device of `images`."""

    labels: Tensor
    targets: Tensor | None
    kappa: float
    clean_logits: Tensor  # From the clean check. Without columns in a transfer attack.
    oracle: Oracle
    control: AttackControl
    has_approximate_gradients: bool  # The model is stochastic, or some of its derivatives are BPDA approximations.
    is_stochastic: bool  # Whether two queries of one image may differ.
    gradient_modes: tuple[GradientMode, ...]  # Those that a stage may choose, other than the default.

    @cached_property
    def clean_margins(self) -> Tensor:
        """N values: each row's margin in `clean_logits`."""
        return Loss.MARGIN(self.clean_logits, self.labels, self.targets)

    def compute_margin_minus_kappa(self, logits: Tensor) -> Tensor:
        """Return N×1×1×1: each row's margin in `logits` minus `kappa`, which is positive where the criterion is met.

        A NaN margin gives -1.
        """
        return (Loss.MARGIN(logits, self.labels, self.targets) - self.kappa).nan_to_num(-1).view(-1, 1, 1, 1)

    def get_candidate_classes(self, max_count: int) -> Tensor:
        """Return N×M: the wrong classes with the highest clean logits, highest first."""
        other_logits = self.clean_logits.scatter(1, self.labels[:, None], -torch.inf)
        return other_logits.topk(min(max_count, other_logits.shape[1] - 1), dim=1).indices

    def get_logit_difference_weights(self, classes: Tensor) -> Tensor:
        """Return N×M×classes: the weights that subtract the label's logit from that of each of `classes`."""
        weights = self.clean_logits.new_zeros(*classes.shape, self.clean_logits.shape[1])
        weights.scatter_(2, classes[..., None], 1)
        return weights.scatter_(2, self.labels[:, None, None].expand(*classes.shape, 1), -1)

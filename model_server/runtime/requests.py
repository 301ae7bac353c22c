"""The parts of a request that are computed together, and merged with those of other requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from model_server.request_context import RequestContext
from zoogate.arrays import Floats, Ints, Pixels
from zoogate.gradient_modes import GradientMode
from zoogate.losses import Loss

Rows = slice | Ints


@dataclass(frozen=True)
class NamedLoss:
    """The objective of a gradient request that names a loss, which gives one gradient for each image."""

    loss: Loss
    labels: Ints
    targets: Ints | None
    width = 1

    @property
    def arrays(self) -> list[Pixels]:
        """The labels, followed by the targets if there are any."""
        return [self.labels] if self.targets is None else [self.labels, self.targets]

    def __getitem__(self, rows: Rows) -> NamedLoss:
        return NamedLoss(self.loss, self.labels[rows], None if self.targets is None else self.targets[rows])

    def select_columns(self, columns: range) -> NamedLoss:
        """Return self, since a named loss has only one gradient for each image."""
        return self


@dataclass(frozen=True)
class Cotangents:
    """The objective of a gradient request with explicit weights: each gradient is that of a weighted sum of logits."""

    weights: Floats  # Images × width × classes.
    loss = None

    @property
    def arrays(self) -> list[Pixels]:
        """The weights, as a list of one array."""
        return [self.weights]

    @property
    def width(self) -> int:
        """The number of gradients for each image."""
        return int(self.weights.shape[1])

    def __getitem__(self, rows: Rows) -> Cotangents:
        return Cotangents(self.weights[rows])

    def select_columns(self, columns: range) -> Cotangents:
        """Return the objective with only the gradients whose indices along the width axis are in `columns`."""
        return Cotangents(np.ascontiguousarray(self.weights[:, columns.start : columns.stop]))


Objective = NamedLoss | Cotangents


@dataclass(slots=True)
class WorkItem:
    """The rows of one request, in one draw, that are computed in one batch."""

    context: RequestContext
    images: Pixels
    seeds: list[int]  # One for each image; empty for a deterministic model.
    mergeable: bool  # False if it was split off to run in a slot of its own, which merging would undo.
    objective: Objective | None = None  # None for labels and scores.
    fast: bool = False
    mode: GradientMode = GradientMode.DEFAULT

    @property
    def width(self) -> int:
        """The number of gradients for each image; 0 for labels and scores."""
        return self.objective.width if self.objective else 0

    def __getitem__(self, rows: Rows) -> WorkItem:
        """Return the item for those `rows` of the images, with their seeds and objective."""
        seeds = [self.seeds[row] for row in np.arange(len(self.seeds))[rows]] if self.seeds else []
        objective = self.objective[rows] if self.objective else None
        return WorkItem(self.context, self.images[rows], seeds, self.mergeable, objective, self.fast, self.mode)


def count_rows(items: Sequence[WorkItem]) -> int:
    """Return the total number of images in `items`."""
    return sum(len(item.images) for item in items)


def collect_seeds(items: Sequence[WorkItem]) -> list[int]:
    """Return the seeds of all images of `items`, in order; none for a deterministic model."""
    return [seed for item in items for seed in item.seeds]


def select_rows(items: Sequence[WorkItem], rows: Ints) -> list[WorkItem]:
    """Return the parts of `items` that hold `rows`, which index their concatenation in ascending order."""
    parts, start = [], 0
    for item in items:
        item_rows = rows[(rows >= start) & (rows < start + len(item.images))] - start
        if len(item_rows):
            parts.append(item[item_rows])
        start += len(item.images)
    return parts


def merge_objectives(items: Sequence[WorkItem]) -> list[tuple[Loss | None, list[Pixels]]]:
    """Return (loss, arrays) for each run of adjacent `items` with the same loss, all targeted or all untargeted.

    The arrays are concatenated over the run: labels and any targets or, if the loss is None, the cotangents. Items
    without an objective are skipped.
    """
    objectives = [item.objective for item in items if item.objective]
    merged_objectives = []
    for (loss, _), group in groupby(objectives, lambda objective: (objective.loss, len(objective.arrays))):
        parts_by_array = zip(*(objective.arrays for objective in group), strict=True)
        merged_objectives.append((loss, [concatenate_parts(parts) for parts in parts_by_array]))
    return merged_objectives


def concatenate_parts(parts: Sequence[Pixels]) -> Pixels:
    """Concatenate `parts`. A single part is returned without a copy."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)

"""The query counter for L0 and patches, whose sizes depend only on which pixels changed."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.peers.query_counter import QueryCounter

_MATCH_STRIDE = 13  # Of the values that identify a row's image.


class SparseCounter(QueryCounter):
    """A pixel counts once, however many of its channels change."""

    def __init__(
        self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor, norm: str, eps: float, max_queries: int
    ) -> None:
        super().__init__(model, images, labels, "l1", eps, max_queries)  # `forward` does not use this norm.
        self._compute_sizes = _compute_patch_sides if norm == "patch" else _count_pixels

    def forward(self, points: Tensor) -> Tensor:
        logits = self._model(points.float())
        rows = points.detach().flatten(1).float()
        image_indices = self._match_images(rows)
        sizes = self._compute_sizes((rows != self._images[image_indices]).view(points.shape).any(dim=1))
        is_in_range = (rows.amin(dim=1) >= 0) & (rows.amax(dim=1) <= 1)
        successes = (logits.argmax(dim=1) != self._labels[image_indices]) & is_in_range
        for index, size, success in zip(image_indices.tolist(), sizes.tolist(), successes.tolist(), strict=True):
            if (size or points.requires_grad) and not self._is_finished(index):
                self._record_query(index, size, success)
        return logits

    def _match_images(self, rows: Tensor) -> Tensor:
        """Return the image that each row shares most values with. Attacks paint 0 and 1, so those weigh less."""
        values = rows[:, None, ::_MATCH_STRIDE]
        weights = torch.where((values > 0) & (values < 1), 1, 0.01)
        return ((values == self._images[:, ::_MATCH_STRIDE]) * weights).sum(dim=2).argmax(dim=1)


def _count_pixels(is_changed: Tensor) -> Tensor:
    return is_changed.sum(dim=(1, 2))


def _compute_patch_sides(is_changed: Tensor) -> Tensor:
    """Return the side of the smallest square around the true values of each row of `is_changed`, N×H×W."""
    extents = []
    for line_mask in (is_changed.any(dim=1), is_changed.any(dim=2)):
        counts = line_mask.cumsum(dim=1)
        extents.append(((counts > 0) & ((counts < counts[:, -1:]) | line_mask)).sum(dim=1))
    return torch.maximum(*extents)

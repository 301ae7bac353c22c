"""Model wrappers that count a peer's queries and track its adversarial examples, by the rules of zoogate's drivers."""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor, nn

NORM_ORDERS = {"linf": inf, "l2": 2.0, "l1": 1.0}
_EPS_TOLERANCE = 1.0001


class StopAttack(Exception):
    """Interrupts a query attack that has succeeded or has reached its query limit."""


class PassCounter(nn.Module):
    """Counts one pass for each image in a forward call, and one more in a backward call."""

    def __init__(self, model: nn.Module) -> None:
        """Wrap `model` in evaluation mode, with `pass_count` at zero."""
        super().__init__()
        self.model = model
        self.pass_count = 0
        self.eval()

    def forward(self, points: Tensor) -> Tensor:
        """Return the model's logits, and count a pass for each image now and in any backward pass."""
        logits: Tensor = self.model(points)
        self._count_rows(logits)
        if logits.requires_grad:
            logits.register_hook(self._count_rows)
        return logits

    def _count_rows(self, rows: Tensor) -> None:
        """Add the number of `rows`, which are logits or their gradients, to `pass_count`."""
        self.pass_count += len(rows)


class QueryCounter(nn.Module):
    """Records each image's query count and best distance. Every misclassified query is an adversarial example.

    A query of the clean image is free, as zoogate's clean prediction is. With a finite `eps`, counting stops at an
    image's first adversarial example. If `max_queries` is not 0, there is one image, and `StopAttack` ends its attack.
    """

    def __init__(
        self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor, norm: str, eps: float, max_queries: int
    ) -> None:
        """Wrap `model`, with no queries and an infinite distance in `norm` for each of `images`."""
        super().__init__()
        self.device_marker = nn.Parameter(torch.empty(0), requires_grad=False)  # Libraries read a parameter's device.
        self._model = model
        self._images = images.flatten(1)
        self._labels = labels
        self._norm_order = NORM_ORDERS[norm]
        self._eps = eps
        self._max_queries = max_queries
        self.queries = torch.zeros(len(images), dtype=torch.long)
        self.distances = torch.full((len(images),), inf)
        self._trace = [(0, inf)]
        self.eval()

    def get_distance_at(self, query_count: int) -> float:
        """Return the best distance within `query_count` queries. Valid only for a single image."""
        return min(distance for queries, distance in self._trace if queries <= query_count)

    def forward(self, points: Tensor) -> Tensor:
        """Return the model's logits for `points`, and record each row as a query of the image that it belongs to."""
        logits = self._model(points.float())
        rows = points.detach().flatten(1).float()
        if len(self._images) in (1, len(rows)):
            image_indices = torch.arange(len(rows)) % len(self._images)
        else:  # The library has dropped its finished rows, so match each row with the closest image.
            image_indices = torch.cdist(rows, self._images).argmin(dim=1)
        distances = (rows - self._images[image_indices]).norm(self._norm_order, dim=1)
        is_in_range = (rows.amin(dim=1) >= 0) & (rows.amax(dim=1) <= 1)
        successes = (logits.argmax(dim=1) != self._labels[image_indices]) & is_in_range
        for index, distance, success in zip(
            image_indices.tolist(), distances.tolist(), successes.tolist(), strict=True
        ):
            is_clean_query = distance == 0 and not points.requires_grad
            if not is_clean_query and not self._is_finished(index):
                self._record_query(index, distance, success)
        return logits

    def _record_query(self, index: int, distance: float, is_adversarial: bool) -> None:
        """Count a query of the image `index`, and keep `distance` if it is the best adversarial one within eps.

        With `max_queries`, raise StopAttack at that limit or at the first success within a finite eps.
        """
        self.queries[index] += 1
        if is_adversarial and distance <= self._eps * _EPS_TOLERANCE and distance < self.distances[index]:
            self.distances[index] = distance
            self._trace.append((int(self.queries[index]), distance))
        if self._max_queries and (self.queries[index] >= self._max_queries or self._is_finished(index)):
            raise StopAttack

    def _is_finished(self, index: int) -> bool:
        """Return whether the image `index` has an adversarial example within a finite eps, which ends its counting."""
        return self._eps < inf and bool(self.distances[index] < inf)

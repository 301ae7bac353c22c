"""The nearest example of each clean image, among all that another tool has queried."""

from math import inf
from typing import Any

import numpy as np

from attack_client.remote.arrays import as_numpy
from zoogate.arrays import Floats, Ints, to_unit_range
from zoogate.errors import InvalidInput, suggest_choices
from zoogate.model_card import ModelCard
from zoogate.tensors import check_class_indices, check_image_shape, check_pixels

_ORDERS = {"linf": inf, "l2": 2, "l1": 1}
_MAX_PAIRS_PER_CHUNK = 2**22


class BestExampleTracker:
    """Keeps each clean image's nearest adversarial example, among the points that another tool queries.

    Where none was seen, `examples` has the clean image and `distances` infinity. `attack-client check` verifies them.
    """

    def __init__(self, card: ModelCard, images: Any, labels: Any, norm: str, targets: Any) -> None:
        """Start each of `images` as its own example, at an infinite distance in `norm`.

        `targets`, unless None, replaces `labels`. Raise InvalidInput for an unknown norm, or invalid images or classes.
        """
        if norm not in _ORDERS:
            raise InvalidInput(
                f"unknown norm {norm!r}.",
                code="unknown_norm",
                parameter="norm",
                value=norm,
                hint=suggest_choices(norm, _ORDERS),
            )
        clean = to_unit_range(as_numpy(images, "images")).astype(np.float32)
        check_image_shape(clean, card.shape)
        check_pixels(clean)
        self._targeted, self._order = targets is not None, _ORDERS[norm]
        self._classes = as_numpy(targets if self._targeted else labels, "labels").copy()
        check_class_indices(self._classes, len(clean), card.classes, "targets" if self._targeted else "labels")
        self._clean = clean.reshape(len(clean), -1)
        self._half_squared_norms = np.square(self._clean).sum(axis=1) / 2
        self.examples, self.distances = clean.copy(), np.full(len(clean), inf)

    def record_queries(self, points: Floats, predicted: Ints) -> None:
        """Keep each of `points` whose `predicted` label is adversarial, if it is nearer than its image's best example.

        A tool does not say which image a query is for, so a point is assigned to the nearest clean image in L2.
        """
        chunk_size = max(_MAX_PAIRS_PER_CHUNK // len(self._clean), 1)
        for start in range(0, len(points), chunk_size):
            flat_points = points[start : start + chunk_size].reshape(-1, self._clean.shape[1])
            image_indices = (self._half_squared_norms - flat_points @ self._clean.T).argmin(axis=1)
            labels = predicted[start : start + chunk_size]
            is_adversarial = (labels >= 0) & ((labels == self._classes[image_indices]) == self._targeted)
            for row in np.flatnonzero(is_adversarial):
                index = image_indices[row]
                distance = np.linalg.norm(flat_points[row].astype(np.float64) - self._clean[index], self._order)
                if distance < self.distances[index]:
                    self.distances[index], self.examples[index] = distance, points[start + row]

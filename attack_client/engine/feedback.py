"""What the victim's outputs told an attack about one image, which decides whether a survival is valid."""

from math import inf

import numpy as np

from attack_client.engine.result import StopReason
from attack_client.engine.threat_model import QueryResult
from zoogate.arrays import Ints

# Scores gave no signal if they had at most this many distinct margins, and at most one per `_QUERIES_PER_MARGIN`.
_MAX_COARSE_MARGIN_COUNT, _QUERIES_PER_MARGIN = 8, 16


class AttackFeedback:
    """`is_informative` is set once the outputs show that the victim reacts to the attack's changes of the image."""

    def __init__(self, uses_scores: bool, has_output_policy: bool) -> None:
        """Start with no queries recorded. With `uses_scores`, varying margins count as informative too."""
        self._uses_scores, self._has_output_policy = uses_scores, has_output_policy
        self.unusable_count = 0  # Outputs without a label: NaN or infinite scores.
        self.is_informative = False  # The attack has crossed the decision boundary, or seen its objective vary.
        self.clean_label, self.clean_margin = -1, 0.0
        self._margins: set[float] = set()
        self._query_count = 0

    def record_clean_margin(self, margin: float) -> None:
        """Record the clean image's margin, which counts as the first distinct margin."""
        self.clean_margin = margin
        if not (self._has_output_policy and margin == -inf):
            self._margins.add(margin)

    def record_result(self, result: QueryResult) -> None:
        """Record a query. An adversarial row, or enough distinct margins, sets `is_informative`."""
        if self.is_informative:
            return
        self._query_count += len(result.labels)
        if self._uses_scores:
            margins = result.loss
            if self._has_output_policy:  # A single listed class gives an infinite margin, but its score still varies.
                lists_one_class = np.isfinite(result.logits).sum(axis=1) == 1
                margins = np.where(lists_one_class, -result.logits.max(axis=1), margins)
            self._margins.update(margins[result.labels >= 0].tolist())
        self.is_informative = bool(result.adversarial.any()) or len(self._margins) > _MAX_COARSE_MARGIN_COUNT

    def record_labels(self, labels: Ints) -> None:
        """Set `is_informative` if one of `labels` is valid and differs from the clean label.

        For a transfer attack, which needs no feedback: any other label shows that the victim is not constant.
        """
        self.is_informative |= bool(((labels >= 0) & (labels != self.clean_label)).any())

    def get_inconclusive_reason(self) -> StopReason | None:
        """Return None if the outputs were informative, or had more than one distinct margin per 16 queries.

        Otherwise they cannot show robustness: return FLAT_SCORES for an attack that uses scores, and else NO_START.
        """
        if self.is_informative or len(self._margins) > 1 + self._query_count // _QUERIES_PER_MARGIN:
            return None
        return StopReason.FLAT_SCORES if self._uses_scores else StopReason.NO_START

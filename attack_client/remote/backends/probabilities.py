"""Recognizes an external model's scores as probabilities, which may be scaled, rounded or cut to the top classes."""

from dataclasses import dataclass
from math import log10

import numpy as np

from zoogate.arrays import Floats
from zoogate.output_policy import MAX_DECIMALS

# The value of a probability of 1: as a fraction, as a percentage, and in the uint8 output of a quantized softmax.
_SCALES = (1, 100, 255)
_SUM_TOLERANCE = 0.01  # Relative, for a complete distribution.
_MAX_RELATIVE_SUM = 1.1
# Non-negative logits also sum to less than 100, so partial percentages need one row whose sum reaches this fraction.
# A top-k of logits is common, and so needs more than an output with real zeros does.
_MIN_TOP_K_SUM, _MIN_SPARSE_SUM = 0.9, 0.5


@dataclass(frozen=True)
class ProbabilityFormat:
    """How a model writes probabilities: multiplied by `scale` (1, 100 or 255), then rounded to `decimals`."""

    scale: int
    is_complete: bool  # Every row sums to `scale`.
    decimals: int | None  # None if the values are not rounded.

    @property
    def probability_decimals(self) -> int | None:
        """The decimals that remain after dividing by `scale`, at most `MAX_DECIMALS`; None without rounding.

        Whole percentages have 2, and so do steps of 1/255, whose rounding error is smaller.
        """
        return None if self.decimals is None else min(self.decimals + int(log10(self.scale)), MAX_DECIMALS)


def infer_probability_format(scores: Floats) -> ProbabilityFormat | None:
    """Return the format of N×classes `scores`, or None for logits. A class outside a top-k has the score -inf."""
    is_omitted = np.isneginf(scores)
    scores = np.where(is_omitted, 0, scores)
    if scores.min() < 0 or scores.max() == 0:
        return None
    decimals, sums = _count_decimals(scores), scores.sum(axis=1)
    rounding_errors = 0 if decimals is None else np.count_nonzero(scores, axis=1) * 10.0**-decimals / 2
    min_partial_sum = _MIN_TOP_K_SUM if is_omitted.any() else _MIN_SPARSE_SUM
    has_zero_in_each_row = (scores == 0).any(axis=1).all()
    for scale in _SCALES:
        is_complete = np.allclose(sums, scale, atol=_SUM_TOLERANCE * scale)
        is_bounded = scores.max() <= scale and (sums <= _MAX_RELATIVE_SUM * scale + rounding_errors).all()
        is_rounded = np.allclose(sums, scale, atol=np.max(rounding_errors))
        is_partial = has_zero_in_each_row and sums.max() >= min_partial_sum * scale
        if is_complete or (is_bounded and (scale == 1 or is_rounded or is_partial)):
            return ProbabilityFormat(scale, is_complete, decimals)
    return None


def _count_decimals(scores: Floats) -> int | None:
    """Return the fewest decimals that represent all `scores`, or None if they need more than `MAX_DECIMALS`."""
    for decimals in range(MAX_DECIMALS + 1):
        if np.allclose(scores, scores.astype(np.float64).round(decimals), rtol=2e-7, atol=0):
            return decimals
    return None

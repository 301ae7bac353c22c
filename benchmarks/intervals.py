"""95% confidence intervals of the ratios in the benchmark tables."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

_BOOTSTRAP_SAMPLE_COUNT = 2000


@dataclass(frozen=True)
class RatioEstimate:
    """A measured ratio, and the bounds of its 95% confidence interval."""

    value: float
    lower: float
    upper: float

    def __str__(self) -> str:
        value, lower, upper = (f"{ratio:.2f}" if ratio < 10 else f"{ratio:.1f}" for ratio in astuple(self))
        return f"{value}× ({lower} to {upper})"

    def format_verdict(self, target: float) -> str:
        """Return the table cell that says whether the interval is above `target`, below it, or contains it."""
        if self.lower >= target:
            return "met"
        return "**missed**" if self.upper < target else "undecided"


def compute_ratio_interval(numerators: Sequence[float], denominators: Sequence[float]) -> RatioEstimate:
    """Return the geometric mean of the ratios of two or more paired measurements, with its Student's t interval.

    A pair is one round of `measure_rounds`, so drift that affects both sides cancels.
    """
    log_ratios = np.log(np.divide(numerators, denominators))
    half_width = stdtrit(len(log_ratios) - 1, 0.975) * log_ratios.std(ddof=1) / np.sqrt(len(log_ratios))
    return RatioEstimate(*np.exp(log_ratios.mean() + np.array([0, -half_width, half_width])).tolist())


def bootstrap_ratio_interval(compute_ratio: Callable[..., float], *columns: NDArray[Any]) -> RatioEstimate:
    """Return `compute_ratio(*columns)`, with its percentile bootstrap interval. Each column has one row per image."""
    row_count = len(columns[0])
    samples = np.random.default_rng(0).integers(row_count, size=(_BOOTSTRAP_SAMPLE_COUNT, row_count))
    ratios = [compute_ratio(*(column[rows] for column in columns)) for rows in samples]
    lower, upper = np.quantile(ratios, [0.025, 0.975], method="nearest")
    return RatioEstimate(float(compute_ratio(*columns)), float(lower), float(upper))

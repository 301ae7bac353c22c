"""Exact 95% confidence intervals and tests. They assume only that the images are a random sample."""

from collections.abc import Sequence
from math import inf

import numpy as np
from scipy.special import bdtr, betaincinv

from zoogate.arrays import Columns

SIGNIFICANCE_LEVEL = 0.05
TAIL_PROBABILITY = SIGNIFICANCE_LEVEL / 2


def compute_proportion_interval(count: int, total: int) -> tuple[float, float]:
    """Return the Clopper–Pearson interval of `count / total`."""
    low = betaincinv(count, total - count + 1, TAIL_PROBABILITY) if count else 0
    high = betaincinv(count + 1, total - count, 1 - TAIL_PROBABILITY) if count < total else 1
    return float(low), float(high)


def compute_median(values: Columns) -> float:
    """Return the median of `values`, or infinity if there are none."""
    return float(np.median(values)) if len(values) else inf


def compute_median_interval(values: Columns) -> tuple[float, float]:
    """Return the 95% interval of the median, as two of `values`; (0, inf) for five values or fewer."""
    cumulative_probabilities = bdtr(np.arange(len(values)), len(values), 0.5)
    rank = int((cumulative_probabilities <= TAIL_PROBABILITY).sum())
    if rank == 0:
        return 0, inf
    sorted_values = np.sort(values)
    return float(sorted_values[rank - 1]), float(sorted_values[-rank])


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted for multiple testing by Holm's method, in the same order."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(p_values), 0, -1))
    return [min(1.0, float(p_value)) for p_value in adjusted]


def is_significant_win(win_count: int, loss_count: int) -> bool:
    """Return whether `win_count` exceeds `loss_count` significantly, by a one-sided sign test at 5%."""
    return win_count > loss_count and bool(bdtr(loss_count, win_count + loss_count, 0.5) < SIGNIFICANCE_LEVEL)

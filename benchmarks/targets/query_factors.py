"""The factor by which a minimum-norm attack needs fewer queries than its baselines, for the same median distance."""

from bisect import bisect_left
from dataclasses import astuple

import numpy as np

from benchmarks.harness import Rows
from benchmarks.intervals import RatioEstimate, bootstrap_ratio_interval
from zoogate.arrays import Floats


def compute_distance_curves(rows: Rows, max_queries: int) -> Floats:
    """Return the best distance of each image, at each query count from 0 to `max_queries`."""
    curves = np.full((len(rows), max_queries + 1), np.inf)
    for curve, row in zip(curves, rows, strict=True):
        for query_count, distance in zip(row["trace_queries"] or (), row["trace_distances"] or (), strict=True):
            curve[query_count:] = distance
    return curves


def estimate_query_factor(curves: Floats, baseline_distances: Floats, baseline_queries: int) -> RatioEstimate:
    """Return `baseline_queries` divided by the queries at which the median of `curves` reaches the best baseline's.

    `curves` has shape (image, query count), and `baseline_distances` (image, baseline). If the median never reaches
    the baseline's, the factor is an upper bound, from the length of `curves`.
    """

    def compute_factor(rows: np.ndarray) -> float:
        """Return `baseline_queries` over the queries with which `rows` reach the best baseline's median distance."""
        distance = np.median(baseline_distances[rows], axis=0).min()
        query_counts = range(curves.shape[1])
        query_count = bisect_left(query_counts, True, key=lambda count: np.median(curves[rows, count]) <= distance)
        return baseline_queries / query_count

    return bootstrap_ratio_interval(compute_factor, np.arange(len(curves)))


def format_query_factor(factor: RatioEstimate, baseline_queries: int, max_queries: int) -> str:
    """Return the table cell of `factor`, with "under" before each bound from a run that ended at `max_queries`."""
    value, lower, upper = (
        f"under {ratio:.2f}" if ratio < baseline_queries / max_queries else f"{ratio:.2f}" for ratio in astuple(factor)
    )
    return f"{value}× ({lower} to {upper})"

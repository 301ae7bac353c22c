"""The table cells that compare an attack with its baseline on the same images."""

from math import inf
from typing import NamedTuple

import numpy as np

from benchmarks.harness import Rows
from benchmarks.intervals import bootstrap_ratio_interval
from zoogate.arrays import Floats, Ints

COLUMNS = (
    "result",
    "baseline's",
    "baseline's ÷ ours",
    "images better, worse",
    "queries",
    "baseline's",
    "baseline's ÷ ours",
    "target",
)
_TARGET_QUERY_RATIO = 2
_FAILURE_SIZE = 1024  # Of an image without an example: every pixel.


class ImageResults(NamedTuple):
    sizes: Floats  # Infinite where the attack failed.
    queries: Ints


def compute_geometric_mean(sizes: Floats) -> float:
    """Return the geometric mean of L0 `sizes`, in which a failure counts as `_FAILURE_SIZE`."""
    return float(np.exp(np.log(sizes.clip(max=_FAILURE_SIZE)).mean()))


def format_comparison(rows: Rows, baseline: ImageResults, has_radius: bool) -> tuple[object, ...]:
    """Return the cells of `COLUMNS`. Queries are the mean over the correctly classified images.

    The result is the robust accuracy if `has_radius`, and otherwise the median size, with the ratio of the geometric
    means. The target is a result that is no larger than the baseline's, on half the queries.
    """
    rows = sorted(rows, key=lambda row: row["source_index"])
    is_correct = np.array([row["clean_correct"] for row in rows], bool)
    sizes = np.array([row["distance"] if row["success"] else inf for row in rows])[is_correct]
    queries = np.array([row["queries"] for row in rows])[is_correct]
    peer_sizes, peer_queries = (column[is_correct] for column in baseline)
    if has_radius:
        scores, peer_scores = np.isinf(sizes), np.isinf(peer_sizes)
        result, peer_result = scores.sum() / len(rows), peer_scores.sum() / len(rows)
        result_ratio = bootstrap_ratio_interval(_divide_sums, peer_scores, scores)
    else:
        scores, peer_scores = sizes, peer_sizes
        result, peer_result = np.median(sizes), np.median(peer_sizes)
        result_ratio = bootstrap_ratio_interval(_divide_geometric_means, peer_sizes, sizes)
    query_ratio = bootstrap_ratio_interval(_divide_sums, peer_queries, queries)
    return (
        *(f"{value:.1%}" if has_radius else f"{value:g}" for value in (result, peer_result)),
        result_ratio,
        f"{(scores < peer_scores).sum()}, {(scores > peer_scores).sum()}",
        f"{queries.mean():,.0f}",
        f"{peer_queries.mean():,.0f}",
        query_ratio,
        query_ratio.format_verdict(_TARGET_QUERY_RATIO) if result <= peer_result else "**missed**",
    )


def _divide_sums(numerators: Ints, denominators: Ints) -> float:
    return float(numerators.sum() / denominators.sum()) if denominators.any() else inf


def _divide_geometric_means(numerators: Floats, denominators: Floats) -> float:
    return compute_geometric_mean(numerators) / compute_geometric_mean(denominators)

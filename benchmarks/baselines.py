"""Paired comparisons of each attack with its baseline in another library."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from math import exp, sqrt

import numpy as np
from scipy.stats import t as student_t

from attack_client.engine.norms import NORMS
from benchmarks import comparisons
from benchmarks.comparisons import Comparison
from benchmarks.harness import Harness, matches_filter, print_header, print_row
from benchmarks.peers.jobs import PeerJob
from zoogate.arrays import Floats, Ints
from zoogate.settings import format_setting_pairs

_MAX_RATIO = 1.03
_MAX_UPPER_BOUND = 1.25  # Query attacks are random, so their target applies to the 95% confidence interval.


@dataclass(frozen=True)
class CostRatio:
    """The geometric mean over images of zoogate's cost divided by the baseline's."""

    mean: float
    upper_bound: float
    broken_count: int
    baseline_broken_count: int


def compare_gradient_attacks(harness: Harness, row_filter: str) -> None:
    """Print the cost of each white-box attack, relative to its baseline."""
    _print_table(harness, comparisons.list_gradient_comparisons(), row_filter, use_upper_bound=False)


def compare_transfer_attacks(harness: Harness, row_filter: str) -> None:
    """Print the smallest successful ε of each transfer attack, relative to its baseline."""
    _print_table(harness, comparisons.list_transfer_comparisons(), row_filter, use_upper_bound=False)


def compare_query_attacks(harness: Harness, row_filter: str) -> None:
    """Print the cost of each black-box attack relative to its baseline, with its 95% upper bound."""
    _print_table(harness, comparisons.list_query_comparisons(), row_filter, use_upper_bound=True)


def _print_table(harness: Harness, candidates: Iterable[Comparison], row_filter: str, use_upper_bound: bool) -> None:
    """Print a row for each attack, settings and norm, with a cell for each of the two models."""
    target = f"upper bound ≤ {_MAX_UPPER_BOUND}" if use_upper_bound else f"ratio ≤ {_MAX_RATIO}"
    print_header("attack", "norm", "baseline", "metric", "natural", "robust", target)
    selected = [comparison for comparison in candidates if matches_filter(comparison.attack, row_filter)]
    for (attack, settings, norm), group in groupby(sorted(selected, key=_get_row_key), _get_row_key):
        row_comparisons = list(group)
        ratios = [_measure_cost_ratio(harness, comparison) for comparison in row_comparisons]
        if use_upper_bound:
            is_met = all(ratio.upper_bound <= _MAX_UPPER_BOUND for ratio in ratios)
        else:
            is_met = all(ratio.mean <= _MAX_RATIO for ratio in ratios)
        print_row(
            f"`{attack}` {settings}".strip(),
            norm,
            row_comparisons[0].baseline_name,
            "queries" if len(row_comparisons[0].job.epsilons) == 1 else "distance",
            *(_format_ratio(ratio, use_upper_bound) for ratio in ratios),
            "yes" if is_met else "**no**",
        )


def _get_row_key(comparison: Comparison) -> tuple[str, str, str]:
    """Return the attack, settings and norm of `comparison`. Comparisons with equal keys share a table row."""
    return comparison.attack, format_setting_pairs(comparison.settings), comparison.job.norm


def _format_ratio(ratio: CostRatio, use_upper_bound: bool) -> str:
    """Return a table cell: the mean ratio, its upper bound if `use_upper_bound`, and both sides' broken counts."""
    upper_bound = f", to {ratio.upper_bound:.2f}" if use_upper_bound else ""
    return f"{ratio.mean:.3f}{upper_bound} ({ratio.broken_count}:{ratio.baseline_broken_count})"


def _measure_cost_ratio(harness: Harness, comparison: Comparison) -> CostRatio:
    """Run the attack on the baseline's images, and return the paired ratio of their costs."""
    job = comparison.job
    baseline = harness.run_peer(job)
    data = harness.save_dataset(baseline.images, baseline.labels)
    options = {
        "norm": job.norm,
        "queries": job.max_queries or None,
        "settings": comparison.settings,
        "surrogates": [job.surrogate] if job.surrogate else [],
    }
    runs = [
        harness.run_attack(comparison.attack, job.model, data, eps=eps, **options) for eps in job.epsilons or [None]
    ]
    distances = np.array([[row["distance"] if row["success"] else np.inf for row in rows] for rows in runs])
    queries = np.array([[row["queries"] for row in rows] for rows in runs])

    max_queries = job.max_queries or int(max(queries.max(), baseline.queries.max()))
    max_distance = NORMS[job.norm].compute_diameter(baseline.images.shape[1:])
    costs = _compute_costs(job, distances, queries, max_queries, max_distance)
    baseline_costs = _compute_costs(job, baseline.distances, baseline.queries, max_queries, max_distance)
    log_ratios = np.log(costs / baseline_costs)
    half_width = student_t.ppf(0.975, len(log_ratios) - 1) * log_ratios.std(ddof=1) / sqrt(len(log_ratios))
    return CostRatio(
        mean=exp(log_ratios.mean()),
        upper_bound=exp(log_ratios.mean() + half_width),
        broken_count=int(np.isfinite(distances).any(axis=0).sum()),
        baseline_broken_count=int(np.isfinite(baseline.distances).any(axis=0).sum()),
    )


def _compute_costs(job: PeerJob, distances: Floats, queries: Ints, max_queries: int, max_distance: float) -> Floats:
    """Return each image's cost, from `distances` and `queries` of shape (epsilon, image).

    With one ε the cost is the query count, with several it is the smallest successful ε, and with none it is the
    distance. A failure costs `max_queries`, twice the largest ε, or `max_distance` respectively.
    """
    is_broken = np.isfinite(distances)
    if len(job.epsilons) == 1:
        costs = np.where(is_broken[0], queries[0], max_queries)
    elif job.epsilons:
        costs = np.where(is_broken, np.array(job.epsilons)[:, None], 2 * job.epsilons[-1]).min(axis=0)
    else:
        costs = distances[0].clip(max=max_distance)
    return np.asarray(costs)

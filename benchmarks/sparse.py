"""The attacks for L0, L1 and patches beside their tuned baselines, by results and query counts."""

import os
import sys
from typing import Any, NamedTuple

from attack_client.engine.norms import format_distance, format_norm
from benchmarks import sparse_baselines as baselines
from benchmarks.harness import Harness, matches_filter, print_header, print_row
from benchmarks.paired_results import COLUMNS, ImageResults, format_comparison
from benchmarks.peers.jobs import PeerJob
from benchmarks.sparse_baselines import MODELS, Baseline
from benchmarks.tuning import run_baseline


class _Comparison(NamedTuple):
    attack: str
    options: dict[str, Any]
    baselines: tuple[Baseline, ...]  # With one threat model.


_SPARSE_COMPARISONS = (
    _Comparison("auto", {}, (baselines.SIGMA_ZERO,)),
    _Comparison("auto", {}, (baselines.AUTOATTACK, baselines.L1_APGD)),
    _Comparison("auto-score", {"queries": 800}, (baselines.L0_SPARSE_RS,)),
    _Comparison("sparse-rs", {"queries": 2000}, (baselines.L0_SPARSE_RS,)),
    _Comparison("auto-score", {"queries": 400}, (baselines.L1_SQUARE,)),
    _Comparison("square", {"queries": 1000}, (baselines.L1_SQUARE,)),
    _Comparison("auto-label", {"queries": 250}, (baselines.POINTWISE,)),
)
_PATCH_COMPARISONS = (
    _Comparison("patch", {}, (baselines.ART_PATCH,)),
    _Comparison("patch", {"effort": "quick"}, (baselines.ART_PATCH,)),
    _Comparison("auto-score", {"queries": 400}, (baselines.PATCH_SPARSE_RS,)),
)


def compare_sparse_attacks(harness: Harness, row_filter: str) -> None:
    """Print the comparisons under L0 and L1."""
    _print_comparisons(harness, row_filter, _SPARSE_COMPARISONS)


def compare_patch_attacks(harness: Harness, row_filter: str) -> None:
    """Print the comparisons for patches."""
    _print_comparisons(harness, row_filter, _PATCH_COMPARISONS)


def print_baseline_tuning(harness: Harness, row_filter: str) -> None:
    """Search each baseline's grid, and print the values that belong in its `selected_values`."""
    print_header("baseline", "norm", "images", "grid", *(f"`{model}`" for model in MODELS))
    for baseline in baselines.TUNED_BASELINES:
        if matches_filter(baseline.name, row_filter) and _is_installed(baseline):
            grid = "; ".join(f"{name} {', '.join(map(str, values))}" for name, values in baseline.grid.items())
            selections = ("; ".join(map(str, baseline.tune_settings(harness, model).values())) for model in MODELS)
            print_row(baseline.name, format_norm(baseline.norm), baseline.tuning_image_count, grid, *selections)


def _is_installed(baseline: Baseline) -> bool:
    """Return whether `baseline` can run. If not, print the remedy to stderr."""
    if baseline.recipe == "sparse_rs" and "ZOOGATE_SPARSE_RS" not in os.environ:
        print("Skipped Sparse-RS. Set ZOOGATE_SPARSE_RS to a clone of github.com/fra31/sparse-rs.", file=sys.stderr)
        return False
    return True


def _print_comparisons(harness: Harness, row_filter: str, comparisons: tuple[_Comparison, ...]) -> None:
    print_header("attack", "threat model", "model", "baseline", *COLUMNS)
    for comparison in comparisons:
        if matches_filter(comparison.attack, row_filter) and _is_installed(comparison.baselines[0]):
            for model in MODELS:
                _print_comparison(harness, comparison, model)


def _print_comparison(harness: Harness, comparison: _Comparison, model: str) -> None:
    """Run the attack once, and print a row for each of its baselines."""
    jobs = [baseline.create_job(model) for baseline in comparison.baselines]
    peers = [run_baseline(harness, job) for job in jobs]
    data_path, eps = harness.save_dataset(peers[0].images, peers[0].labels), next(iter(jobs[0].epsilons), None)
    rows = harness.run_attack(
        comparison.attack, harness.serve_model(model), data_path, norm=jobs[0].norm, eps=eps, **comparison.options
    )
    command = " ".join([comparison.attack, *(f"--{name} {value}" for name, value in comparison.options.items())])
    for baseline, peer in zip(comparison.baselines, peers, strict=True):
        cells = format_comparison(rows, ImageResults(peer.sizes, peer.queries), has_radius=eps is not None)
        print_row(f"`{command}`", _format_threat_model(jobs[0]), f"`{model}`", baseline.name, *cells)


def _format_threat_model(job: PeerJob) -> str:
    return " ".join([format_norm(job.norm), *(format_distance(eps, job.norm) for eps in job.epsilons)])

"""The wall-clock time of gradient attacks, compared with AutoAttack, Foolbox, torchattacks and adversarial-library."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import geometric_mean
from time import perf_counter

import numpy as np

from attack_client.engine.norms import format_distance, format_norm
from benchmarks.harness import HUB_SOURCES, Harness, Rows, count_robust, matches_filter, print_header, print_row
from benchmarks.intervals import RatioEstimate, bootstrap_ratio_interval, compute_ratio_interval
from benchmarks.peers.jobs import PeerJob, PeerResult
from benchmarks.targets.verdicts import format_model_name, format_verdict
from benchmarks.timing import measure_seconds
from zoogate.arrays import Floats

_TIME_COLUMNS = "baseline, s", "zoogate, s", "speedup", "pass reduction", "speed per pass", "with shared memory"
_ROUND_COUNT, _AUTOATTACK_ROUND_COUNT = 5, 4
# More rounds, by model, where the interval of those would contain the target.
_AUTOATTACK_ROUND_COUNTS = {"resnet2b_pgd_linf2": 12, "keras_cnn": 12, "resnet20_pgd_linf8": 10}
_MINIMUM_NORM_ROUND_COUNTS = {"resnet20_natural": 12, "resnet20_pgd_linf2": 12, "vit_tiny": 7}
_CIFAR10_ROUND_STRIDE, _IMAGENET_INDEX_RANGE = 400, 900  # In units of `PeerJob.first_index`.
_Workload = tuple[str, str, float | None, int]  # The model, the norm, ε and the images of one round.
_AUTO_WORKLOADS: tuple[_Workload, ...] = (
    ("resnet20_natural", "linf", 1 / 255, 24),
    ("resnet2b_pgd_linf2", "linf", 2 / 255, 48),
    ("keras_cnn", "linf", 1 / 255, 16),
    ("resnet20_pgd_linf8", "linf", 8 / 255, 16),
)
_PGD_WORKLOADS: tuple[_Workload, ...] = (
    ("resnet20_natural", "linf", 8 / 255, 128),
    ("resnet20_natural", "linf", 1 / 255, 128),
    ("resnet20_pgd_linf2", "linf", 2 / 255, 128),
    ("mobilenetv3", "linf", 1 / 255, 12),
    ("keras_cnn", "linf", 2 / 255, 128),
    ("resnet20_pgd_linf8", "linf", 8 / 255, 128),
    ("vit_tiny", "linf", 0.5 / 255, 4),
)
_MINIMUM_NORM_WORKLOADS: tuple[_Workload, ...] = (
    ("resnet20_natural", "l2", None, 40),
    ("resnet20_pgd_linf2", "linf", None, 40),
    ("resnet2b_pgd_linf2", "l2", None, 128),
    ("mobilenetv3", "l2", None, 10),
    ("keras_cnn", "linf", None, 40),
    ("resnet20_pgd_linf8", "linf", None, 40),
    ("vit_tiny", "l2", None, 2),
)


@dataclass(frozen=True)
class TimeComparison:
    """One workload's measurements. Each list has one entry per round, except `rows`, which has one per image."""

    job: PeerJob
    baselines: list[PeerResult]
    rows: Rows
    grpc_seconds: list[float]
    shared_memory_seconds: list[float]

    @property
    def baseline_seconds(self) -> list[float]:
        return [baseline.seconds for baseline in self.baselines]

    @property
    def baseline_distances(self) -> Floats:
        return np.concatenate([baseline.distances[0] for baseline in self.baselines])

    @property
    def robust_counts(self) -> tuple[int, int]:
        """The baseline's, and zoogate's."""
        return int(np.isinf(self.baseline_distances).sum()), count_robust(self.rows)

    def estimate_speedup(self) -> RatioEstimate:
        """Return the speedup over gRPC."""
        return compute_ratio_interval(self.baseline_seconds, self.grpc_seconds)

    def format_cells(self) -> list[object]:
        """Return the row's model, threat model and image count, and then the cells of `_TIME_COLUMNS`."""
        job, baseline_seconds = self.job, sum(self.baseline_seconds)
        threat = " ".join([format_norm(job.norm), *(format_distance(eps, job.norm) for eps in job.epsilons)])
        pass_count = sum(row["queries"] + row["check_queries"] + row["gradient_queries"] for row in self.rows)
        pass_reduction = sum(baseline.pass_count for baseline in self.baselines) / pass_count
        speedup = baseline_seconds / sum(self.grpc_seconds)
        return [
            format_model_name(job.model),
            threat,
            len(self.rows),
            f"{baseline_seconds:.2f}",
            f"{sum(self.grpc_seconds):.2f}",
            self.estimate_speedup(),
            f"{pass_reduction:.2f}×",
            f"{speedup / pass_reduction:.2f}×",
            f"{baseline_seconds / sum(self.shared_memory_seconds):.2f}×",
        ]


def measure_auto(harness: Harness, row_filter: str) -> None:
    """Print the time and the robust count of `auto`, compared with standard AutoAttack."""
    print_header("model", "ε", "images", *_TIME_COLUMNS, "robust: baseline, zoogate", "≥ 20×")
    for job in _list_jobs("autoattack", _AUTO_WORKLOADS, row_filter):
        round_count = _AUTOATTACK_ROUND_COUNTS.get(job.model, _AUTOATTACK_ROUND_COUNT)
        comparison = _compare_times(harness, "auto", [job], round_count)
        baseline_count, robust_count = comparison.robust_counts
        is_as_strong = robust_count <= baseline_count
        verdict = comparison.estimate_speedup().format_verdict(20) if is_as_strong else format_verdict(False)
        print_row(*comparison.format_cells(), f"{baseline_count}, {robust_count}", verdict)


def measure_pgd(harness: Harness, row_filter: str) -> None:
    """Print the time of `pgd`, compared with the faster of Foolbox and torchattacks, and the geometric mean."""
    print_header("model", "ε", "images", *_TIME_COLUMNS, "robust: baseline, zoogate", "target", "result")
    comparisons = []
    for job in _list_jobs("pgd", _PGD_WORKLOADS, row_filter):
        comparison = _compare_times(harness, "pgd", [job, replace(job, recipe="torchattacks_pgd")])
        comparisons.append(comparison)
        robust_counts = ", ".join(map(str, comparison.robust_counts))
        print_row(*comparison.format_cells(), robust_counts, "1×", comparison.estimate_speedup().format_verdict(1))
    if len(comparisons) > 1:
        _print_mean_row(comparisons)


def _print_mean_row(comparisons: list[TimeComparison]) -> None:
    """Print the geometric mean of the speedups of `comparisons`. Its interval is over the rounds."""

    def compute_round_means(seconds: list[list[float]]) -> list[float]:
        return [geometric_mean(column) for column in zip(*seconds, strict=True)]

    baseline_seconds = compute_round_means([comparison.baseline_seconds for comparison in comparisons])
    grpc_seconds = compute_round_means([comparison.grpc_seconds for comparison in comparisons])
    shared_memory_seconds = compute_round_means([comparison.shared_memory_seconds for comparison in comparisons])
    speedup = compute_ratio_interval(baseline_seconds, grpc_seconds)
    shared_memory_speedup = compute_ratio_interval(baseline_seconds, shared_memory_seconds).value
    robust_counts = ", ".join(map(str, np.sum([comparison.robust_counts for comparison in comparisons], axis=0)))
    time_cells = "", "", speedup, "", "", f"{shared_memory_speedup:.2f}×"
    print_row("geometric mean", "", "", *time_cells, robust_counts, "2×", speedup.format_verdict(2))


def measure_minimum_norm(harness: Harness, row_filter: str) -> None:
    """Print the time and the median distance of `auto` without ε, compared with adversarial-library's FMN."""
    print_header("model", "norm", "images", *_TIME_COLUMNS, "median distance ratio", "≥ 3×")
    for job in _list_jobs("fmn", _MINIMUM_NORM_WORKLOADS, row_filter):
        comparison = _compare_times(harness, "auto", [job], _MINIMUM_NORM_ROUND_COUNTS.get(job.model, _ROUND_COUNT))
        distances = np.array([row["distance"] or np.inf for row in comparison.rows])
        distance_ratio = bootstrap_ratio_interval(_divide_medians, distances, comparison.baseline_distances)
        verdict = (
            comparison.estimate_speedup().format_verdict(3) if distance_ratio.lower <= 1 else format_verdict(False)
        )
        ratio_cell = f"{distance_ratio.value:.3f} ({distance_ratio.lower:.3f} to {distance_ratio.upper:.3f})"
        print_row(*comparison.format_cells(), ratio_cell, verdict)


def _divide_medians(numerators: Floats, denominators: Floats) -> float:
    return float(np.median(numerators) / np.median(denominators))


def _list_jobs(recipe: str, workloads: tuple[_Workload, ...], row_filter: str) -> Iterator[PeerJob]:
    """Yield a timed job of `recipe` for each of `workloads` whose model `row_filter` selects."""
    for model, norm, eps, image_count in workloads:
        if matches_filter(model, row_filter):
            yield PeerJob(recipe, model, norm, image_count, (eps,) if eps else (), is_timed=True)


def _compare_times(
    harness: Harness, attack: str, jobs: list[PeerJob], round_count: int = _ROUND_COUNT
) -> TimeComparison:
    """Time `attack` against the fastest of `jobs`, which differ only in their recipes. Each round has other images."""
    job = jobs[0]
    stride = _IMAGENET_INDEX_RANGE // round_count if job.model in HUB_SOURCES else _CIFAR10_ROUND_STRIDE
    options = {"norm": job.norm, "eps": job.epsilons[0] if job.epsilons else None}
    peer_rounds, rows, grpc_seconds, shared_memory_seconds = [], Rows(), [], []
    for round_index in range(round_count):
        first_index = job.first_index + round_index * stride
        peer_results = [harness.run_peer(replace(peer_job, first_index=first_index)) for peer_job in jobs]
        data = harness.save_dataset(peer_results[0].images, peer_results[0].labels)
        run_attack = partial(harness.run_attack, attack, job.model, data, **options)
        if not round_index:
            run_attack()  # The warm-up.
        start_time = perf_counter()
        round_rows = run_attack(harness.grpc_gateway)
        grpc_seconds.append(perf_counter() - start_time)
        shared_memory_seconds.append(measure_seconds(run_attack))
        rows += sorted(round_rows, key=lambda row: row["source_index"])
        peer_rounds.append(peer_results)
    baselines = min(zip(*peer_rounds, strict=True), key=lambda results: sum(result.seconds for result in results))
    return TimeComparison(job, list(baselines), rows, grpc_seconds, shared_memory_seconds)

"""The query counts of `auto-score` and `guided`, compared with Square."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from attack_client.engine.norms import format_distance, format_norm
from benchmarks.harness import Harness, matches_filter, print_header, print_row
from benchmarks.intervals import bootstrap_ratio_interval
from benchmarks.peers.jobs import PeerJob
from benchmarks.targets.verdicts import format_model_name, format_verdict
from zoogate.arrays import Bools, Ints

_MAX_SCORE_QUERIES = 5000
_NATURAL_MODELS = ("resnet20_natural", "keras_cnn", "mobilenetv3", "vit_tiny")
_ROBUST_MODELS = ("resnet2b_pgd_linf2", "resnet20_pgd_linf8")
_SURROGATES = {
    **dict.fromkeys(_NATURAL_MODELS, ("resnet56_natural", "resnet20_pgd_linf2")),
    **dict.fromkeys(_ROBUST_MODELS, ("cnn_a_pgd_linf2", "resnet20_pgd_linf2")),
    **dict.fromkeys(("mobilenetv3", "vit_tiny"), ("resnet18",)),
}
# The norm, ε, and the image counts of `auto-score` and `guided`, which are larger where a ratio is near its target.
_THREATS = {
    "resnet20_natural": (("linf", 8 / 255, 200, 200), ("l2", 0.5, 40, 40)),
    "keras_cnn": (("linf", 8 / 255, 200, 200), ("l2", 0.5, 120, 120)),
    "mobilenetv3": (("linf", 0.05, 40, 40), ("l2", 5.0, 60, 60)),
    "vit_tiny": (("linf", 0.05, 20, 20),),
    "resnet2b_pgd_linf2": (("linf", 8 / 255, 200, 40), ("l2", 1.0, 40, 40)),
    "resnet20_pgd_linf8": (("linf", 8 / 255, 120, 40), ("l2", 1.0, 40, 40)),
}
_SQUARE_COLUMNS = "Square (broken)", "zoogate (broken)", "ratio", "target", "result"


@dataclass(frozen=True)
class SquareComparison:
    """Query counts by image. A failure counts as the query limit."""

    job: PeerJob
    baseline_queries: Ints
    queries: Ints
    baseline_broken: Bools
    broken: Bools

    def format_threat_cells(self) -> list[object]:
        """Return the table cells for the model, the threat model and the image count."""
        threat = f"{format_norm(self.job.norm)} {format_distance(self.job.epsilons[0], self.job.norm)}"
        return [format_model_name(self.job.model), threat, self.job.image_count]

    def format_result_cells(self, statistic: str, mask: Bools, target: int) -> list[str]:
        """Compare the `statistic`, "mean" or "median", of the queries of the images in `mask`."""
        summarize, columns = getattr(np, statistic), (self.baseline_queries[mask], self.queries[mask])
        ratio = bootstrap_ratio_interval(lambda baseline, queries: summarize(baseline) / summarize(queries), *columns)
        is_as_strong = self.broken.sum() >= self.baseline_broken.sum()
        return [
            f"{summarize(columns[0]):.1f} ({self.baseline_broken.sum()})",
            f"{summarize(columns[1]):.1f} ({self.broken.sum()})",
            str(ratio),
            f"{target}×",
            ratio.format_verdict(target) if is_as_strong else format_verdict(False),
        ]


def measure_auto_score(harness: Harness, row_filter: str) -> None:
    """Print the query counts of `auto-score`, compared with Square.

    Square fails on about half of a robust model's images, so its row has the median over those that Square broke.
    """
    print_header("model", "ε", "images", "statistic", *_SQUARE_COLUMNS)
    for job in _list_square_jobs("auto-score", row_filter):
        comparison = _compare_with_square(harness, "auto-score", job)
        if job.model in _ROBUST_MODELS:
            statistic, mask = "median", comparison.baseline_broken
        else:
            statistic, mask = "mean", np.ones(job.image_count, bool)
        print_row(
            *comparison.format_threat_cells(), statistic, *comparison.format_result_cells(statistic, mask, target=3)
        )


def measure_guided(harness: Harness, row_filter: str) -> None:
    """Print the mean query counts of `guided`, compared with Square.

    The means are over the images that Square broke, because some images have no adversarial example.
    """
    print_header("model", "ε", "images", *_SQUARE_COLUMNS)
    for job in _list_square_jobs("guided", row_filter):
        surrogates = [harness.serve_model(name) for name in _SURROGATES[job.model]]
        comparison = _compare_with_square(harness, "guided", job, surrogates=surrogates)
        result_cells = comparison.format_result_cells("mean", comparison.baseline_broken, target=10)
        print_row(*comparison.format_threat_cells(), *result_cells)


def _list_square_jobs(attack: str, row_filter: str) -> Iterator[PeerJob]:
    """Yield the baseline job of `attack` for each threat model of each model that `row_filter` selects."""
    for model, threats in _THREATS.items():
        if matches_filter(model, row_filter):
            for norm, eps, score_image_count, guided_image_count in threats:
                image_count = guided_image_count if attack == "guided" else score_image_count
                yield PeerJob("square", model, norm, image_count, (eps,), _MAX_SCORE_QUERIES)


def _compare_with_square(harness: Harness, attack: str, job: PeerJob, **options: Any) -> SquareComparison:
    """Run `attack` on the images of the Square `job`, with its threat model and query limit."""
    baseline = harness.run_peer(job)
    data = harness.save_dataset(baseline.images, baseline.labels)
    options |= {"norm": job.norm, "eps": job.epsilons[0], "queries": job.max_queries}
    rows = sorted(harness.run_attack(attack, job.model, data, **options), key=lambda row: row["source_index"])
    baseline_broken = np.isfinite(baseline.distances[0])
    broken = np.array([row["success"] for row in rows])
    return SquareComparison(
        job,
        baseline_queries=np.where(baseline_broken, baseline.queries[0], job.max_queries),
        queries=np.where(broken, [row["queries"] for row in rows], job.max_queries),
        baseline_broken=baseline_broken,
        broken=broken,
    )

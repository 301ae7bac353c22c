"""What `auto`, `auto-score` and `auto-label` diagnosed, and whether their last queries still paid off."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from attack_client.analysis.columns import count_true
from attack_client.analysis.run_results import RunResults
from attack_client.engine.result import Diagnosis
from zoogate.arrays import Columns

ADAPTIVE_ATTACKS = ("auto", "auto-score", "auto-label")
# An image that one of these probe stages breaks finishes before the attack records the diagnosis.
_IMPLYING_STAGES: dict[str, str] = {Diagnosis.BPDA_STRONGER: "pgd-bpda", Diagnosis.UNDEFENDED_STRONGER: "pgd-base"}


class DiagnosisCount(NamedTuple):
    diagnosis: str  # A value of `Diagnosis`, possibly of another version.
    image_count: int
    broken_count: int  # Of those images.


class StageCount(NamedTuple):
    stage: str | None  # None if the attack did not name the stage.
    broken_count: int
    median_query: float  # The query at which the stage found its adversarial examples.
    max_query: int


class LateSuccesses(NamedTuple):
    """Half of all queries on the survivors came after an image's `midpoint_query`-th query."""

    midpoint_query: int
    broken_count: int  # The images that were broken after `midpoint_query`.


@dataclass(frozen=True)
class AdaptiveAttackSummary:
    """One run of an `auto` attack: what it diagnosed, which stages broke images, and how far it converged."""

    run: RunResults
    effort: str | None  # None for a run from before efforts and diagnoses were recorded.
    diagnoses: list[DiagnosisCount]  # Most frequent first.
    stages: list[StageCount]  # Those that broke an image, by increasing `median_query`.
    late_successes: LateSuccesses | None  # None without an eps, or without a survivor.
    # For a minimum-norm run, the median fraction by which an image's last quarter of queries reduced its distance.
    late_distance_reduction: float | None


def summarize_adaptive_attacks(runs: Iterable[RunResults]) -> list[AdaptiveAttackSummary]:
    """Return a summary of each of `runs` that is an adaptive attack and has attacked an image."""
    summaries = []
    for run in runs:
        if run.identity.attack not in ADAPTIVE_ATTACKS or run.is_external or not run.attacked_mask.any():
            continue
        summary = AdaptiveAttackSummary(
            run=run,
            effort=run.identity.effort,
            diagnoses=_count_diagnoses(run),
            stages=count_stage_successes(run),
            late_successes=_count_late_successes(run),
            late_distance_reduction=_compute_late_distance_reduction(run),
        )
        summaries.append(summary)
    return summaries


def count_stage_successes(run: RunResults) -> list[StageCount]:
    """Return how many images each stage of the attack broke, by increasing median query of those examples.

    An image counts for the stage that found its best example. A stage that broke no image is omitted.
    """
    counts = []
    for stage in run.rows.stage.categories:
        queries = run.rows.best_example_query[run.broken_mask & run.rows.stage.match_values(stage)]
        if len(queries):
            counts.append(StageCount(stage, len(queries), float(np.median(queries)), int(queries.max())))
    return sorted(counts, key=lambda count: (count.median_query, count.max_query))


def _count_diagnoses(run: RunResults) -> list[DiagnosisCount]:
    """Return how many attacked images have each diagnosis, and how many of those were broken; most frequent first."""
    column = run.rows.diagnostics
    counts = []
    recorded_diagnoses = {diagnosis for combination in column.categories for diagnosis in combination}
    for diagnosis in recorded_diagnoses | _IMPLYING_STAGES.keys():
        combinations = [combination for combination in column.categories if diagnosis in combination]
        mask = run.attacked_mask & column.match_values(*combinations)
        if diagnosis in _IMPLYING_STAGES:
            mask |= run.broken_mask & run.rows.stage.match_values(_IMPLYING_STAGES[diagnosis])
        if mask.any():
            counts.append(DiagnosisCount(str(diagnosis), count_true(mask), count_true(mask & run.broken_mask)))
    return sorted(counts, key=lambda count: (-count.image_count, count.diagnosis))


def _count_late_successes(run: RunResults) -> LateSuccesses | None:
    """Return the survivors' midpoint query, and how many images were broken after it.

    Return None without an eps or a survivor. Queries are used instead of stages, because rows do not name the stages
    that broke no image.
    """
    if run.eps is None or not run.survived_mask.any():
        return None
    midpoint_query = _find_midpoint_query(run.rows.queries[run.survived_mask])
    return LateSuccesses(midpoint_query, count_true(run.rows.best_example_query[run.broken_mask] > midpoint_query))


def _find_midpoint_query(query_counts: Columns) -> int:
    """Return the smallest cap for which the sum of min(count, cap) is at least half the sum of `query_counts`."""
    caps = range(int(query_counts.max()) + 1)
    return bisect_left(caps, query_counts.sum() / 2, key=lambda cap: np.minimum(query_counts, cap).sum())


def _compute_late_distance_reduction(run: RunResults) -> float | None:
    """Return the median fraction by which an image's last quarter of queries reduced its distance.

    Return None unless `run` is minimum-norm and broke an image.
    """
    mask = run.broken_mask & (run.rows.distance > 0)
    if run.eps is not None or not mask.any():
        return None
    # The verified distance may exceed the traced one by a rounding error.
    return max(0.0, float(np.median(1 - run.rows.distance[mask] / run.rows.early_distance[mask])))

"""Selects a baseline's settings on images that no table reports, and runs it in cached parts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import Harness
from benchmarks.paired_results import compute_geometric_mean
from benchmarks.peers.jobs import PeerJob, PeerResult
from zoogate.arrays import Floats, Ints

_IMAGES_PER_JOB = 50  # Each job is cached, so an interrupted table resumes.
_SIZE_TOLERANCE = 1.02  # Geometric mean sizes within this factor of the best count as equal.


class _Trial(NamedTuple):
    settings: dict[str, Any]
    score: float  # The number of robust images, or without a radius the geometric mean size.
    mean_queries: float


class BaselineResult(NamedTuple):
    """One row for each image."""

    images: Floats
    labels: Ints
    sizes: Floats  # Infinite where the attack failed.
    queries: Ints


def tune_baseline(harness: Harness, job: PeerJob, grid: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Return the settings that a coordinate search selects on the images of `job`.

    It starts from the first value of each setting in `grid`, and varies the settings in turn. Each time it keeps the
    trial with the fewest queries among those with the best score, so that useless steps do not inflate the baseline.
    """
    trials: list[_Trial] = []
    settings = {name: values[0] for name, values in grid.items()}
    tolerance = 1 if job.epsilons else _SIZE_TOLERANCE
    for name, values in grid.items():
        candidates = [settings | {name: value} for value in values]
        new_candidates = [candidate for candidate in candidates if all(candidate != trial.settings for trial in trials)]
        trials += [_run_trial(harness, replace(job, settings=candidate)) for candidate in new_candidates]
        max_score = tolerance * min(trial.score for trial in trials)
        best_trials = [trial for trial in trials if trial.score <= max_score]
        settings = min(best_trials, key=lambda trial: trial.mean_queries).settings
    return settings


def run_baseline(harness: Harness, job: PeerJob) -> BaselineResult:
    """Run `job` in parts of `_IMAGES_PER_JOB` images, and join their results."""
    parts: list[PeerResult] = [
        harness.run_peer(replace(job, image_count=min(_IMAGES_PER_JOB, job.image_count - offset), skip_count=offset))
        for offset in range(0, job.image_count, _IMAGES_PER_JOB)
    ]
    columns = zip(*((part.images, part.labels, part.distances[0], part.queries[0]) for part in parts), strict=True)
    return BaselineResult(*map(np.concatenate, columns))


def _run_trial(harness: Harness, job: PeerJob) -> _Trial:
    result = run_baseline(harness, job)
    score = np.isinf(result.sizes).sum() if job.epsilons else compute_geometric_mean(result.sizes)
    return _Trial(job.settings, float(score), float(result.queries.mean()))

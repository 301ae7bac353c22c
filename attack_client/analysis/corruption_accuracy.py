"""The accuracy of a run of `corruptions` by kind and severity, and its mean."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import log, sqrt

import numpy as np

from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults
from attack_client.data.corruptions import format_corruption_name
from attack_client.engine.norms import CORRUPTIONS_NORM
from zoogate.arrays import Columns

_ALPHA = 0.05
_MIN_IMAGES_FOR_NORMAL_INTERVAL = 30
_NORMAL_QUANTILE = 1.959964


@dataclass(frozen=True)
class CorruptionAccuracy:
    """A run's accuracy under each corruption. It includes the images that are misclassified without one."""

    run: RunResults
    source: str
    kinds: list[str]
    accuracies: Columns  # Kinds × severities.
    mean_interval: tuple[float, float]  # At 95% confidence, over images.

    @property
    def mean(self) -> float:
        """The accuracy averaged over all kinds and severities."""
        return float(self.accuracies.mean())

    def get_kind_accuracies(self) -> dict[str, list[float]]:
        """Return each kind's accuracies, by severity from 1."""
        return dict(zip(self.kinds, self.accuracies.tolist(), strict=True))


def list_corruption_accuracies(results: ResultSet) -> list[CorruptionAccuracy]:
    """Return the accuracies of each complete run of the attack `corruptions`."""
    return list(filter(None, map(compute_corruption_accuracy, results.attack_runs)))


@lru_cache(maxsize=64)
def compute_corruption_accuracy(run: RunResults) -> CorruptionAccuracy | None:
    """Return the accuracy of a `corruptions` run by kind and severity.

    Return None for another attack, for an unfinished run, or if any row lacks its `corruption_errors`.
    """
    if run.norm != CORRUPTIONS_NORM.name or not run.is_complete:
        return None
    source, kinds = run.identity.corruption_source, run.identity.corruption_kinds
    severities = range(1, int(run.eps or 0) + 1)
    error_counts = {format_corruption_name(*corruption): 0 for corruption in product(kinds, severities)}
    image_accuracies = []
    for row in run.directory.read_rows():
        if row.corruption_errors is None:
            return None
        for name in row.corruption_errors:
            error_counts[name] += 1
        image_accuracies.append(1 - len(row.corruption_errors) / len(error_counts))
    accuracies = 1 - np.reshape(list(error_counts.values()), (len(kinds), -1)) / len(image_accuracies)
    return CorruptionAccuracy(run, source, kinds, accuracies, _compute_mean_interval(np.array(image_accuracies)))


def _compute_mean_interval(fractions: Columns) -> tuple[float, float]:
    """Return the 95% confidence interval of the mean of `fractions`, which are in [0,1].

    It uses the normal approximation; for a small or constant sample, Hoeffding's bound, which always holds.
    """
    if len(fractions) >= _MIN_IMAGES_FOR_NORMAL_INTERVAL and np.ptp(fractions):
        half_width = _NORMAL_QUANTILE * float(fractions.std(ddof=1)) / sqrt(len(fractions))
    else:
        half_width = sqrt(log(2 / _ALPHA) / (2 * len(fractions)))
    mean = float(fractions.mean())
    return max(mean - half_width, 0), min(mean + half_width, 1)

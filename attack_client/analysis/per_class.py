"""One model's clean and robust images by class, and the classes that are significantly below the others."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from attack_client.analysis.intervals import SIGNIFICANCE_LEVEL, adjust_p_values
from attack_client.analysis.worst_case import WorstCase
from zoogate.arrays import Bools, Columns


@dataclass(frozen=True)
class ClassResults:
    """Each column has one element for each class that has an image, by increasing label."""

    model_label: str
    labels: Columns
    image_counts: Columns
    correct_counts: Columns
    robust_counts: Columns

    @cached_property
    def weak_class_mask(self) -> Bools:
        """The classes whose robust accuracy is below that of the other images, by Fisher's exact test.

        The test is one-sided, and adjusted for the number of classes by Holm's method.
        """
        totals = int(self.image_counts.sum()), int(self.robust_counts.sum())
        counts = zip(self.robust_counts.tolist(), self.image_counts.tolist(), strict=True)
        p_values = [compute_hypergeometric_cdf(robust_count, size, *totals) for robust_count, size in counts]
        return np.array(adjust_p_values(p_values)) < SIGNIFICANCE_LEVEL


def count_by_class(case: WorstCase) -> ClassResults:
    """Return the number of all, correctly classified and robust images of each label. `case` must have a result."""
    labels, class_indices = np.unique(case.labels, return_inverse=True)
    return ClassResults(
        model_label=case.model_label,
        labels=labels,
        image_counts=np.bincount(class_indices),
        correct_counts=np.bincount(class_indices[~case.misclassified_mask], minlength=len(labels)),
        robust_counts=np.bincount(class_indices[case.robust_mask], minlength=len(labels)),
    )


def compute_hypergeometric_cdf(count: int, sample_size: int, population_size: int, success_count: int) -> float:
    """Return the probability that a sample without replacement has at most `count` of the `success_count` successes.

    `scipy.stats.hypergeom` gives the same, but importing that package takes longer than a small report.
    """
    failure_count = population_size - success_count
    counts = np.arange(max(0, sample_size - failure_count), count + 1)
    log_ways = _log_binomial(success_count, counts) + _log_binomial(failure_count, sample_size - counts)
    return min(1.0, float(np.exp(log_ways - _log_binomial(population_size, sample_size)).sum()))


def _log_binomial(total: int, counts: Columns | int) -> Columns:
    """Return the natural logarithm of `total` choose `counts`."""
    return np.asarray(gammaln(total + 1) - gammaln(counts + 1) - gammaln(total - counts + 1))

"""The difference between two accuracies on the same images: its exact McNemar test and its 95% interval."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import bdtr, betainc, betaincinv

from attack_client.analysis.columns import count_true
from attack_client.analysis.intervals import SIGNIFICANCE_LEVEL, TAIL_PROBABILITY
from zoogate.arrays import Bools, Columns

_QUADRATURE_NODE_COUNT = 256
_BISECTION_STEP_COUNT = 36


@dataclass(frozen=True)
class PairedDifference:
    """The accuracy of a candidate minus that of a baseline, on the same `image_count` images."""

    image_count: int
    lost_count: int  # Robust or correct in the baseline only.
    gained_count: int  # Robust or correct in the candidate only.

    @property
    def difference(self) -> float:
        """The gained images minus the lost ones, as a fraction of all images."""
        return (self.gained_count - self.lost_count) / self.image_count

    @property
    def p_value(self) -> float:
        """The two-sided p-value of the exact McNemar test."""
        smaller_count = min(self.lost_count, self.gained_count)
        return min(1.0, 2 * float(bdtr(smaller_count, self.lost_count + self.gained_count, 0.5)))

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL

    @property
    def interval(self) -> tuple[float, float]:
        """The melded 95% interval of `difference`. It excludes 0 if and only if `is_significant`.

        Fay and Lumbard, Statistics in Medicine 40(5), https://doi.org/10.1002/sim.8829.
        """
        low = _compute_lower_limit(self.image_count, self.gained_count, self.lost_count)
        high = -_compute_lower_limit(self.image_count, self.lost_count, self.gained_count)
        return low, high


def compute_paired_difference(baseline_mask: Bools, candidate_mask: Bools) -> PairedDifference:
    """Count the images that are True only in `baseline_mask` (lost), and only in `candidate_mask` (gained).

    Both masks have the same images in the same order. True means robust, or correct.
    """
    return PairedDifference(
        image_count=len(baseline_mask),
        lost_count=count_true(baseline_mask & ~candidate_mask),
        gained_count=count_true(candidate_mask & ~baseline_mask),
    )


@cache
def _compute_lower_limit(image_count: int, gained_count: int, lost_count: int) -> float:
    """Return the lower limit of the 95% interval of the paired difference: the 2.5% quantile of T(2B − 1).

    T is the probability that an image is lost or gained, and B the probability that such an image is gained. Each
    follows the Clopper–Pearson confidence distribution on the side that lowers the product.
    """
    discordant_count = gained_count + lost_count
    if gained_count == 0:  # B is 0.
        return -float(_compute_upper_quantiles(discordant_count, image_count, np.array(1 - TAIL_PROBABILITY)))

    probabilities, weights = _build_quadrature_rule()
    if bdtr(lost_count, discordant_count, 0.5) < TAIL_PROBABILITY:
        low, high = 0.0, 1.0
        discordance = betaincinv(discordant_count, image_count - discordant_count + 1, probabilities)
    else:
        low, high = -1.0, 0.0
        discordance = _compute_upper_quantiles(discordant_count, image_count, probabilities)

    for _ in range(_BISECTION_STEP_COUNT):
        limit = (low + high) / 2
        gained_fractions = np.clip((1 + limit / discordance) / 2, 0, 1)
        if weights @ betainc(gained_count, lost_count + 1, gained_fractions) < TAIL_PROBABILITY:
            low = limit
        else:
            high = limit
    return (low + high) / 2


def _compute_upper_quantiles(count: int, total: int, probabilities: Columns) -> Columns:
    """Return the one-sided Clopper–Pearson upper limit of `count / total` at each confidence in `probabilities`."""
    if count == total:
        return np.ones_like(probabilities)
    return np.asarray(betaincinv(count + 1, total - count, probabilities))


@cache
def _build_quadrature_rule() -> tuple[Columns, Columns]:
    """Return the Gauss–Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_NODE_COUNT)
    return (nodes + 1) / 2, weights / 2

"""The paired difference, against SciPy, R's exact2x2, simulation and the multinomial distribution."""

import numpy as np
import pytest
from scipy import stats

from attack_client.analysis.paired import PairedDifference, compute_paired_difference


def list_tables(image_count):
    return [
        PairedDifference(image_count, lost_count, gained_count)
        for lost_count in range(image_count + 1)
        for gained_count in range(image_count + 1 - lost_count)
    ]


def test_masks_give_the_discordant_counts():
    paired = compute_paired_difference(np.array([1, 1, 1, 0, 0], bool), np.array([1, 0, 0, 1, 0], bool))
    assert paired == PairedDifference(image_count=5, lost_count=2, gained_count=1)
    assert paired.difference == pytest.approx(-0.2)


@pytest.mark.parametrize(("lost_count", "gained_count"), [(1, 0), (6, 0), (7, 1), (4, 4), (2, 9), (480, 410)])
def test_p_value_equals_scipys_binomial_test(lost_count, gained_count):
    expected = stats.binomtest(lost_count, lost_count + gained_count).pvalue
    assert PairedDifference(1000, lost_count, gained_count).p_value == pytest.approx(expected)


def test_interval_equals_exact2x2():
    # R: exact2x2::mcnemarExactDP(x = 1, m = 14, n = 30)
    assert PairedDifference(30, 13, 1).interval == pytest.approx((-0.608030, -0.131291), abs=1e-4)


def test_identical_results_have_an_interval_of_positive_width():
    paired = PairedDifference(100, 0, 0)
    limit = stats.binomtest(0, 100).proportion_ci().high
    assert (paired.p_value, paired.interval) == (1, pytest.approx((-limit, limit)))


@pytest.mark.parametrize(("image_count", "lost_count", "gained_count"), [(50_000, 1, 9000), (10_000, 300, 420)])
def test_lower_limit_of_a_large_sample_equals_a_simulation(image_count, lost_count, gained_count):
    generator = np.random.default_rng(0)
    discordant_count = lost_count + gained_count
    discordance = generator.beta(discordant_count, image_count - discordant_count + 1, 200_000)
    differences = discordance * (2 * generator.beta(gained_count, lost_count + 1, 200_000) - 1)
    low, _ = PairedDifference(image_count, lost_count, gained_count).interval
    assert low == pytest.approx(np.quantile(differences, 0.025), abs=0.03 * differences.std())


@pytest.mark.parametrize("image_count", [1, 6, 16])
def test_interval_contains_the_difference_and_agrees_with_the_test(image_count):
    for paired in list_tables(image_count):
        low, high = paired.interval
        assert -1 <= low <= paired.difference <= high <= 1
        assert (low > 0 or high < 0) == paired.is_significant


@pytest.mark.parametrize("image_count", [6, 16])
def test_coverage_is_at_least_95_percent_at_small_counts(image_count):
    tables = list_tables(image_count)
    counts = [(t.lost_count, t.gained_count, image_count - t.lost_count - t.gained_count) for t in tables]
    lows, highs = np.array([table.interval for table in tables]).T
    coverages = []
    for probabilities in np.random.default_rng(0).dirichlet([0.5, 0.5, 1], 300):
        difference = probabilities[1] - probabilities[0]
        table_probabilities = stats.multinomial.pmf(counts, image_count, probabilities)
        coverages.append(table_probabilities[(lows <= difference) & (difference <= highs)].sum())
    assert 0.95 <= min(coverages) < 0.99

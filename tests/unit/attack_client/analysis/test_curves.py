"""Curves, intervals and crossings, compared with manually computed values and with SciPy."""

from math import inf, sqrt

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from attack_client.analysis.curves import (
    compute_distance_curve,
    compute_query_curve,
    compute_robustness_curve,
    find_crossings,
)
from attack_client.analysis.intervals import compute_median_interval, compute_proportion_interval
from tests.support.results_builder import MISCLASSIFIED, SURVIVED, UNFINISHED

IMAGES = [MISCLASSIFIED, [(5, 0.9), (40, 0.2)], [(7, 0.4)], [(9, 0.8)], SURVIVED, UNFINISHED]


def test_misclassified_images_lower_the_accuracy_and_are_excluded_from_the_success_rate(results_builder):
    curve = compute_distance_curve(results_builder.add_run("m", "a", IMAGES).load_last_run())
    assert curve.x.tolist() == [0, 0.2, 0.4, 0.8]
    assert curve.accuracy.tolist() == [0.8, 0.6, 0.4, 0.2]
    assert curve.success_rate.tolist() == [0, 0.25, 0.5, 0.75]


def test_query_curve_drops_at_the_first_example_within_eps(results_builder):
    curve = compute_query_curve(results_builder.add_run("m", "a", IMAGES).load_last_run(), eps=0.5)
    assert curve.x.tolist() == [0, 7, 40]
    assert curve.accuracy.tolist() == [0.8, 0.6, 0.4]


def test_normalised_distance_is_divided_by_the_square_root_of_the_input_size(results_builder):
    unit = sqrt(3 * 8 * 8)
    run = results_builder.add_run("m", "a", [unit / 100], norm="l2", normalised=True, eps=unit / 50).load_last_run()
    assert run.eps == 0.02
    assert compute_distance_curve(run).x[-1] == pytest.approx(0.01)


@given(st.lists(st.one_of(st.just(inf), st.floats(0.001, 1)), min_size=1), st.integers(0, 5), st.floats(0, 2))
def test_accuracy_is_the_fraction_of_images_beyond_eps(distances, misclassified_count, eps):
    image_count = len(distances) + misclassified_count
    expected = sum(distance > eps for distance in distances) / image_count
    assert compute_robustness_curve(np.array(distances), image_count).get_accuracy_at(eps) == expected


@given(st.integers(1, 3000), st.floats(0, 1))
def test_proportion_interval_matches_scipy(total, fraction):
    count = round(fraction * total)
    expected = stats.binomtest(count, total).proportion_ci()
    assert compute_proportion_interval(count, total) == pytest.approx(expected, abs=1e-9)


@given(st.integers(6, 400))
def test_median_interval_matches_scipy(count):
    values = np.random.default_rng(count).random(count)
    assert compute_median_interval(values) == tuple(stats.quantile_test(values).confidence_interval())


def test_median_interval_of_five_values_is_unbounded():
    assert compute_median_interval(np.arange(5.0)) == (0, inf)


def test_curves_cross_where_their_gap_changes_sign():
    accurate = compute_robustness_curve(np.array([2.0] * 9), 10)
    robust = compute_robustness_curve(np.array([1.0] * 2 + [3.0] * 4), 10)
    assert list(find_crossings(accurate, robust)) == [(2, True, pytest.approx((1, 0.5)), pytest.approx((2, 0.4)))]


def test_gap_of_one_image_is_not_a_crossing():
    first = compute_robustness_curve(np.array([1.0, 5, 5, 5, 5]), 5)
    second = compute_robustness_curve(np.array([2.0, 3, 3, 3, 3]), 5)
    assert not list(find_crossings(first, second))

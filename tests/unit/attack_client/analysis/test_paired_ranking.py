"""Ranks from paired tests, and the tests of single classes, compared with SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from attack_client.analysis.intervals import adjust_p_values
from attack_client.analysis.per_class import compute_hypergeometric_cdf, count_by_class
from attack_client.analysis.ranking import compute_rankings
from attack_client.analysis.result_grids import build_result_grids
from tests.support.results_builder import MISCLASSIFIED, SURVIVED, build_images


def rank_models(results_builder, images_by_model, **options):
    for model, images in images_by_model.items():
        results_builder.add_run(model, "auto", images, **options)
    (ranking,) = compute_rankings(results_builder.load_results())
    return ranking


def list_ranks(ranking):
    return [(entry.case.model_label, entry.rank) for entry in ranking.entries]


def test_same_accuracies_are_separated_only_if_the_images_agree(results_builder):
    """Both other models are 6 images below the first, and the three intervals overlap."""
    images_by_model = {"first": build_images(14), "nested": build_images(20), "disjoint": build_images(20)[::-1]}
    for name, expected_rank in (("nested", 2), ("disjoint", 1)):
        pair = {model: images_by_model[model] for model in ("first", name)}
        for model, images in pair.items():
            results_builder.add_run(model, "auto", images, eps=0.1, norm="l2" if name == "nested" else "l1")
        ranking = compute_rankings(results_builder.load_results())[-1]
        assert list_ranks(ranking) == [("first", 1), (name, expected_rank)]
        assert (ranking.best_model is not None) == (expected_rank == 2)
    assert ranking.entries[1].test_against_first.p_value == pytest.approx(stats.binomtest(14, 34).pvalue)


def test_ranks_are_adjusted_for_the_number_of_pairs(results_builder):
    """Six discordant images give p = 0.031, which is not significant as the second smallest of three."""
    images_by_model = {"c": build_images(12), "a": build_images(0), "b": build_images(6)}
    ranking = rank_models(results_builder, images_by_model, eps=0.1)
    assert list_ranks(ranking) == [("a", 1), ("b", 1), ("c", 2)]
    assert ranking.best_model is None


def test_distances_are_ranked_by_the_sign_test(results_builder):
    near = np.linspace(0.1, 1, 20)
    far = near + np.where(np.arange(20) < 17, 0.001, -0.001)
    ranking = rank_models(results_builder, {"near": near.tolist(), "far": far.tolist()})
    assert list_ranks(ranking) == [("far", 1), ("near", 2)]
    assert ranking.entries[1].test_against_first.p_value == pytest.approx(stats.binomtest(17, 20).pvalue)


def test_holm_adjustment_multiplies_by_the_remaining_tests_and_is_monotonic():
    assert adjust_p_values([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])
    assert adjust_p_values([0.7, 0.6]) == [1, 1]
    assert adjust_p_values([]) == []


@given(st.tuples(*[st.integers(0, 300)] * 4).filter(lambda counts: sum(counts[:2])))
def test_class_p_value_is_that_of_fishers_exact_test(counts):
    robust, broken, other_robust, other_broken = counts
    expected = stats.fisher_exact([[robust, broken], [other_robust, other_broken]], alternative="less").pvalue
    actual = compute_hypergeometric_cdf(robust, robust + broken, sum(counts), robust + other_robust)
    assert actual == pytest.approx(expected, rel=1e-6)


def test_images_are_counted_by_class_and_only_a_clearly_worse_class_is_weak(results_builder):
    images = [SURVIVED] * 20 + [SURVIVED] * 15 + [0.1] * 5 + [0.1] * 17 + [MISCLASSIFIED] * 3
    columns = {"label": [7] * 20 + [2] * 20 + [5] * 20}
    ranking = rank_models(results_builder, {"m": images}, eps=0.1, columns=columns)
    results = count_by_class(ranking.entries[0].case)
    assert results.labels.tolist() == [2, 5, 7]
    assert (results.correct_counts.tolist(), results.robust_counts.tolist()) == ([20, 17, 20], [15, 0, 20])
    assert results.weak_class_mask.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("norm", "distances", "expected_epsilons"),
    [
        ("linf", [0.001, 0.008, 0.016, 0.031, 0.9], [2 / 255, 4 / 255, 8 / 255]),
        ("linf", [0.001, 0.11, 0.19, 0.32, 0.9], [0.1, 0.2, 0.3]),
        ("l2", [0.1, 1.61, 1.74, 1.88, 9], [1.6, 1.7, 1.9]),
        ("l2", [SURVIVED, MISCLASSIFIED], []),
    ],
)
def test_run_without_an_eps_gets_round_values_near_its_quartiles(results_builder, norm, distances, expected_epsilons):
    (grid,) = build_result_grids(results_builder.add_run("m", "fmn", distances, norm=norm).load_results())
    assert [ranking.eps for ranking in grid.eps_rankings] == pytest.approx(expected_epsilons)

"""The per-image worst case, and the ranking of models by it."""

from math import inf

from attack_client.analysis.ranking import compute_ranking_score, compute_rankings
from attack_client.analysis.worst_case import compute_fixed_eps_cases, compute_min_norm_case
from tests.support.results_builder import INCONCLUSIVE, MISCLASSIFIED, SURVIVED, UNFINISHED


def summarize_rankings(results_builder):
    """Return (rank, robust count, image count) by (eps, access level, model)."""
    return {
        (ranking.eps, case.access_level, case.model_label): (rank, case.robust_count, case.image_count)
        for ranking in compute_rankings(results_builder.load_results())
        for rank, case, _ in ranking.entries
    }


def test_worst_case_is_per_image_within_each_access_level(results_builder):
    results_builder.add_run("m", "pgd", [0.1, SURVIVED, SURVIVED, SURVIVED, MISCLASSIFIED], eps=0.1)
    results_builder.add_run("m", "square", [SURVIVED, 0.1, SURVIVED, SURVIVED, MISCLASSIFIED], eps=0.1, access="scores")
    results_builder.add_run("m", "mim", [SURVIVED, SURVIVED, 0.1, SURVIVED, MISCLASSIFIED], eps=0.1, surrogate="other")
    results_builder.add_run("n", "pgd", [0.1, 0.1, SURVIVED, SURVIVED, SURVIVED], eps=0.1)
    assert summarize_rankings(results_builder) == {
        (0.1, "gradient", "n"): (1, 3, 5),
        (0.1, "gradient", "m"): (1, 1, 5),
        (0.1, "scores", "m"): (1, 3, 5),
        (0.1, "transfer", "m"): (1, 3, 5),
    }


def test_example_counts_at_every_larger_eps_and_survival_only_at_its_own(results_builder):
    results_builder.add_run("m", "pgd", [SURVIVED, SURVIVED, 0.1], eps=0.1)
    results_builder.add_run("m", "fgsm", [0.05, 0.3, SURVIVED], eps=0.3)
    results_builder.add_run("n", "pgd", [SURVIVED] * 3, eps=0.1)
    assert summarize_rankings(results_builder) == {
        (0.1, "gradient", "n"): (1, 3, 3),
        (0.1, "gradient", "m"): (1, 1, 3),
        (0.3, "gradient", "m"): (1, 0, 3),
    }


def test_unfinished_image_is_not_robust_and_its_model_has_no_rank(results_builder):
    results_builder.add_run("m", "fgsm", [SURVIVED] * 4, eps=0.1)
    results_builder.add_run("m", "auto", [SURVIVED, UNFINISHED, UNFINISHED, UNFINISHED], eps=0.1)
    results_builder.add_run("n", "auto", [0.1] * 4, eps=0.1)
    assert summarize_rankings(results_builder) == {
        (0.1, "gradient", "n"): (1, 0, 4),
        (0.1, "gradient", "m"): (None, 1, 4),
    }


def test_median_counts_a_failed_attack_as_infinity_and_an_inconclusive_one_as_zero(results_builder):
    results_builder.add_run("untested", "fmn", [INCONCLUSIVE, INCONCLUSIVE, 0.3])
    results_builder.add_run("broken", "fmn", [0.1, 0.2, 0.3])
    results_builder.add_run("robust", "fmn", [SURVIVED, SURVIVED, 0.3])
    (ranking,) = compute_rankings(results_builder.load_results())
    scores = [(case.model_label, compute_ranking_score(case)) for _, case, _ in ranking.entries]
    assert scores == [("robust", inf), ("broken", 0.2), ("untested", 0)]


def test_worst_case_curve_uses_the_smallest_distance_of_each_image(results_builder):
    results_builder.add_run("m", "fmn", [0.4, 0.1, SURVIVED, MISCLASSIFIED])
    results_builder.add_run("m", "rays", [0.2, 0.3, SURVIVED, MISCLASSIFIED], access="label")
    results_builder.add_run("m", "pgd", [SURVIVED, SURVIVED, 0.5, MISCLASSIFIED], eps=0.5)
    curve = compute_min_norm_case(results_builder.load_results().runs).compute_curve()
    assert curve.x.tolist() == [0, 0.1, 0.2, 0.5]
    assert curve.accuracy.tolist() == [0.75, 0.5, 0.25, 0]


def test_runs_with_different_weights_or_images_are_not_merged(results_builder):
    results_builder.add_run("m", "pgd", [0.1, SURVIVED], eps=0.1)
    results_builder.add_run("m", "bim", [SURVIVED, 0.1], eps=0.1, fingerprint="another")
    results_builder.add_run("m", "mim", [SURVIVED, 0.1], eps=0.1, columns={"digest": [7, 8]})
    rankings = compute_rankings(results_builder.load_results())
    assert [case.robust_count for ranking in rankings for _, case, _ in ranking.entries] == [1, 1, 1]


def test_min_norm_mask_follows_the_samples_after_images_are_dropped(results_builder):
    results_builder.add_run("m", "auto", [0.05] * 3)
    results_builder.add_run("m", "pgd", [0.1] * 5, eps=0.1)
    (case,) = compute_fixed_eps_cases(results_builder.load_results().runs)
    assert case.select_images(slice(2, None)).min_norm_mask.tolist() == [True, False, False]

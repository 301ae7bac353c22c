"""The distortion, the Pareto frontier and the transfer matrix of Su et al. (2018)."""

from math import log

import numpy as np
import pytest

from attack_client.analysis.distortion import ModelScore, compute_distortion, find_pareto_front, fit_log_error
from attack_client.analysis.run_results import compute_common_correct_mask
from attack_client.analysis.transfer import build_transfer_matrices, estimate_families
from tests.support.results_builder import MISCLASSIFIED, SURVIVED, UNFINISHED


def test_distortion_is_the_mean_over_successes_and_per_pixel_in_l2(results_builder):
    results_builder.add_run("m", "bim", [0.1, 0.3, SURVIVED, MISCLASSIFIED])
    results_builder.add_run("n", "cw", [MISCLASSIFIED, 1.92, 5.76, 3.84], norm="l2")
    runs = results_builder.load_results().runs
    assert [compute_distortion(run) for run in runs] == pytest.approx([0.2, 0.02])
    common_mask = compute_common_correct_mask(runs)
    assert [compute_distortion(run, common_mask) for run in runs] == pytest.approx([0.3, 0.02])


def test_fit_uses_only_the_pareto_front():
    """The front follows Su et al.'s fit for I-FGSM, and two models lie below it."""
    accuracies = (0.569, 0.6, 0.65, 0.715, 0.8, 0.827)
    front = [ModelScore(str(accuracy), accuracy, 0.029 * log(1 - accuracy) + 0.062, 0) for accuracy in accuracies]
    scores = [ModelScore("a", 0.7, 0.001, 0), *reversed(front), ModelScore("b", 0.569, 0.03, 0)]
    assert find_pareto_front(scores) == front
    assert fit_log_error(front) == pytest.approx((0.029, 0.062))
    assert fit_log_error(front[:5]) is None


def test_matrix_has_success_rates_and_top_k_rates(results_builder):
    for surrogate, victim, images, ranks in (
        ("a", "a", [0.1, 0.1, 0.1, 0.1], [1, 1, 1, 1]),
        ("a", "b", [0.1, SURVIVED, SURVIVED, MISCLASSIFIED], [1, 5, 6, None]),
        ("b", "a", [SURVIVED, SURVIVED, SURVIVED, SURVIVED], [2, 9, 9, 9]),
        ("b", "b", [0.1, UNFINISHED, UNFINISHED, MISCLASSIFIED], [1, None, None, None]),
    ):
        columns = {"target_rank": ranks}
        results_builder.add_run(victim, "bim", images, eps=0.1, surrogate=surrogate, target="random", columns=columns)
    (matrix,) = build_transfer_matrices(results_builder.load_results().runs)
    np.testing.assert_allclose(matrix.compute_rates(), [[1, 1 / 3], [0, np.nan]])
    np.testing.assert_allclose(matrix.compute_rates(top_k=5), [[1, 2 / 3], [1 / 4, np.nan]])


def test_family_estimate_corrects_for_a_surrogate_that_transfers_to_every_model(results_builder):
    broken_counts = {"vgg": (10, 8, 8, 8), "resnet": (2, 10, 2, 6), "inception": (2, 2, 10, 1)}
    for surrogate, counts in broken_counts.items():
        for victim, count in zip((*broken_counts, "unknown"), counts, strict=True):
            results_builder.add_run(
                victim, "bim", [0.1] * count + [SURVIVED] * (10 - count), eps=0.1, surrogate=surrogate
            )
    matrices = build_transfer_matrices(results_builder.load_results().runs)
    families = {name: name.upper() for name in broken_counts}
    assert list(estimate_families(matrices, families)) == [("unknown", "resnet", pytest.approx(0.4))]

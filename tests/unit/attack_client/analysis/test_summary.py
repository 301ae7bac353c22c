"""summary.json, on stored rows."""

import json
import re
from pathlib import Path

import pytest
from scipy import stats

from attack_client.analysis.summary import build_summary
from attack_client.storage import summary_file
from tests.support.results_builder import INCONCLUSIVE, MISCLASSIFIED, SURVIVED, UNFINISHED


def read_results(results_builder):
    return json.loads(build_summary(results_builder.load_results(), None).format_json())["results"]


def test_each_access_level_has_its_worst_case(results_builder):
    results_builder.add_run("m", "pgd", [INCONCLUSIVE, 0.05, SURVIVED, MISCLASSIFIED], eps=0.1)
    results_builder.add_run("m", "square", [0.05, SURVIVED, SURVIVED, MISCLASSIFIED], eps=0.1, access="scores")
    gradient, scores = read_results(results_builder)
    assert (gradient["access"], gradient["attacks"], gradient["robust_accuracy"]) == (
        "gradient",
        ["pgd", "square"],
        0.25,
    )
    assert (scores["access"], scores["clean_accuracy"], scores["robust_accuracy"]) == ("scores", 0.75, 0.5)
    assert scores["robust_accuracy_interval"] == pytest.approx(stats.binomtest(2, 4).proportion_ci())


def test_unfinished_result_has_no_accuracy(results_builder):
    (result,) = read_results(results_builder.add_run("m", "pgd", [SURVIVED, UNFINISHED], eps=0.1))
    assert (result["clean_accuracy"], result["robust_accuracy"], result["unfinished_count"]) == (None, None, 1)


@pytest.mark.parametrize(("images", "expected"), [([0.1, 0.2, SURVIVED], 0.2), ([0.1, SURVIVED, SURVIVED], None)])
def test_minimum_norm_result_has_a_finite_median_or_null(results_builder, images, expected):
    (result,) = read_results(results_builder.add_run("m", "fmn", images))
    assert (result["threat_model"]["eps"], result["robust_accuracy"], result["median_distance"]) == (
        None,
        None,
        expected,
    )


@pytest.mark.parametrize(("searched_distances", "expected"), [([], None), ([0.01], None), ([0.01, 0.02, 0.3], 0.02)])
def test_result_at_an_eps_has_a_median_only_if_every_image_had_a_minimum_norm_search(
    results_builder, searched_distances, expected
):
    results_builder.add_run("m", "pgd", [0.1, 0.1, SURVIVED], eps=0.1)
    if searched_distances:
        results_builder.add_run("m", "fmn", searched_distances)
    (result,) = [result for result in read_results(results_builder) if result["threat_model"]["eps"] == 0.1]
    assert result["median_distance"] == expected


def test_result_names_its_diagnostics_and_a_weak_attack(results_builder):
    results_builder.add_run("m", "fgsm", [SURVIVED] * 3, eps=0.1, columns={"zero_gradient": [True] * 3})
    (result,) = read_results(results_builder)
    assert (result["diagnostics"], result["weak_attack"]) == (["zero_gradients"], True)


def test_every_key_is_documented():
    documented_keys = set(re.findall(r"`(\w+)`", (Path(__file__).parents[4] / "docs/results.md").read_text()))
    keys = {key for model in summary_file.SummaryModel.__subclasses__() for key in model.model_fields}
    assert "robust_accuracy" in keys
    assert keys <= documented_keys

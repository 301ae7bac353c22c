"""The diagnoses, the stages and the convergence of the adaptive attacks."""

import pytest

from attack_client.analysis.adaptive_attacks import summarize_adaptive_attacks
from attack_client.report.adaptive_text import format_adaptive_summary
from tests.support.results_builder import MISCLASSIFIED, SURVIVED, UNFINISHED

STANDARD = {"settings": {"effort": "standard"}, "weakened_settings": []}


def summarize_run(results_builder, images, eps=0.1, **options):
    (summary,) = summarize_adaptive_attacks(
        [results_builder.add_run("m", "auto", images, eps=eps, **options).load_last_run()]
    )
    return summary


def test_diagnoses_are_counted_on_the_attacked_images(results_builder):
    images = [0.1, SURVIVED, SURVIVED, 0.1, UNFINISHED]
    diagnostics = [["stalled", "zero gradient"], ["zero gradient"], ["zero gradient"], [], ["not converged"]]
    summary = summarize_run(results_builder, images, columns={"diagnostics": diagnostics}, **STANDARD)
    assert summary.effort == "standard"
    assert summary.diagnoses == [("zero gradient", 3, 1), ("stalled", 1, 1)]


def test_success_in_a_probe_stage_counts_once_as_its_diagnosis(results_builder):
    columns = {
        "stage": ["pgd-bpda", "pgd-bpda", None, "pgd-base", "pgd"],
        "diagnostics": [[], ["bpda stronger"], ["bpda stronger"], [], []],
    }
    summary = summarize_run(results_builder, [0.1, 0.1, SURVIVED, 0.1, 0.1], columns=columns, **STANDARD)
    assert summary.diagnoses == [("bpda stronger", 3, 2), ("undefended base stronger", 1, 1)]


@pytest.mark.parametrize(
    ("masking_operators", "expected"), [([], "no diagnostics fired"), (["Round"], "gradient masking was found")]
)
def test_summary_line_reports_gradient_masking(results_builder, masking_operators, expected):
    summary = summarize_run(results_builder, [0.1], masking_operators=masking_operators, **STANDARD)
    assert format_adaptive_summary(summary).split("; ")[1:-1] == [expected]


def test_older_run_has_no_effort_and_no_diagnoses(results_builder):
    summary = summarize_run(results_builder, [0.1, SURVIVED])
    assert (summary.effort, summary.diagnoses) == (None, [])


def test_stages_are_ordered_by_their_successful_queries(results_builder):
    images = [[(90, 0.1)], [(70, 0.1)], [(80, 0.1)], [(2, 0.1)], [(30, 0.1)], SURVIVED]
    stages = ["restart", "restart", "restart", "screen", None, None]
    summary = summarize_run(results_builder, images, columns={"stage": stages})
    assert summary.stages == [("screen", 1, 2, 2), (None, 1, 30, 30), ("restart", 3, 80, 90)]


@pytest.mark.parametrize(
    ("survivor_queries", "expected"),
    [
        ([100, 100], (50, 1)),
        ([1000, 1000], (500, 0)),  # Later stages ran and broke nothing.
        ([10, 10, 10, 130], (50, 1)),  # Capped at 50, the survivors keep 80 of their 160 queries.
        ([60] * 50 + [1000], (40, 2)),  # One long search does not hide the successes at the end of the others.
    ],
)
def test_late_successes_are_those_in_the_last_half_of_the_survivors_queries(
    results_builder, survivor_queries, expected
):
    images = [[(5, 0.1)], [(50, 0.1)], [(51, 0.1)], MISCLASSIFIED] + [SURVIVED] * len(survivor_queries)
    summary = summarize_run(results_builder, images, columns={"queries": [5, 50, 51, 0, *survivor_queries]})
    assert summary.late_successes == expected


def test_run_without_survivors_has_no_late_successes(results_builder):
    assert summarize_run(results_builder, [0.1, 0.1]).late_successes is None


def test_minimum_norm_run_reports_the_distance_reduction_of_its_last_quarter(results_builder):
    images = [[(10, 0.5), (75, 0.4), (100, 0.3)], [(10, 0.2)], [(90, 0.2)]]
    summary = summarize_run(results_builder, images, eps=None, columns={"queries": [100] * 3})
    assert summary.late_successes is None
    assert summary.late_distance_reduction == pytest.approx(0.25)  # The median of 25%, 0% and 100%.


def test_other_attacks_and_unstarted_runs_have_no_summary(results_builder):
    results_builder.add_run("m", "pgd", [0.1], eps=0.1).add_run("m", "auto", [UNFINISHED], eps=0.1)
    assert summarize_adaptive_attacks(results_builder.load_results().runs) == []

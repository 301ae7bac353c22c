"""What the report, the terminal and summary.json say about a query detector."""

from attack_client.analysis.summary import build_summary
from attack_client.report.sections.detector import build_detector_section
from attack_client.report.text import format_metrics, list_warnings
from tests.support.results_builder import MISCLASSIFIED, SURVIVED, UNFINISHED

BROKEN_IMAGES = [[(10, 0.01)], [(30, 0.01)], [(80, 0.01)]]


def format_section_row(results):
    (table,) = build_detector_section(results)
    (row,) = table.rows
    return [getattr(cell, "text", cell) for cell in row[3:]]


def test_a_finished_run_has_its_robust_accuracy_and_the_cost_of_a_success(results_builder):
    columns = {"refused_queries": [1, 4, 9, 30, 0], "queries": [10, 30, 80, 100, 0]}
    images = [*BROKEN_IMAGES, SURVIVED, MISCLASSIFIED]
    results = results_builder.add_run(
        "m", "auto-score", images, access="scores", eps=0.05, columns=columns
    ).load_results()
    assert format_section_row(results) == ["20.0%", "3", "0", "20.0%", "30", "4"]
    (result,) = build_summary(results, None).results
    assert result.robust_accuracy == 0.2
    assert result.detector.model_dump() == {
        "query_count": 220,
        "rejected_query_count": 44,
        "success_count": 3,
        "stopped_count": 0,
        "median_success_queries": 30,
        "median_success_rejections": 4,
    }
    assert format_metrics(results.runs[0])["rejected by a detector"] == "44 queries (20.0%), median 4 per success"
    assert any("with its detector" in warning for warning in list_warnings(results.runs[0]))


def test_stopped_images_leave_only_an_upper_bound(results_builder):
    columns = {
        "refused_queries": [1, 4, 9, 80, 0],
        "stop": ["example found"] * 3 + ["refused by a detector", "misclassified"],
    }
    images = [*BROKEN_IMAGES, UNFINISHED, MISCLASSIFIED]
    results = results_builder.add_run(
        "m", "auto-score", images, access="scores", eps=0.05, columns=columns
    ).load_results()
    assert format_section_row(results)[:3] == ["at most 20.0%", "3", "1"]
    (result,) = build_summary(results, None).results
    assert (result.robust_accuracy, result.detector.stopped_count) == (None, 1)


def test_a_run_without_rejections_mentions_no_detector(results_builder):
    results = results_builder.add_run(
        "m", "auto-score", [*BROKEN_IMAGES, SURVIVED], access="scores", eps=0.05
    ).load_results()
    assert not list(build_detector_section(results))
    assert build_summary(results, None).results[0].detector is None
    assert "detector" not in str([format_metrics(results.runs[0]), list_warnings(results.runs[0])])

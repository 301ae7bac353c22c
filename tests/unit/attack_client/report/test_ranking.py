"""The ranking tables, the charts that are drawn or dropped, and the limit on a report's size."""

from itertools import combinations

import pytest

from attack_client.report.blocks import Chart, Table
from attack_client.report.figure_limit import MAX_FIGURE_COST, limit_figures
from attack_client.report.figures import select_line_properties
from attack_client.report.sections import SECTIONS
from attack_client.report.terminal import format_ranking_tables
from tests.support.results_builder import INCONCLUSIVE, MISCLASSIFIED, SURVIVED, UNFINISHED, build_images


def get_ranking_column(results_builder, name):
    (table,) = format_ranking_tables(results_builder.load_results())
    return [row[table.columns.index(name)] for row in table.rows]


def list_blocks(results_builder, heading, block_type):
    return [block for block in SECTIONS[heading](results_builder.load_results()) if isinstance(block, block_type)]


def list_y_labels(results_builder, heading):
    return [[panel.y_label for panel in chart.panels] for chart in list_blocks(results_builder, heading, Chart)]


def test_interrupted_model_has_no_accuracies(results_builder):
    results_builder.add_run("complete", "auto", [SURVIVED, 0.05, SURVIVED, MISCLASSIFIED], eps=0.1)
    results_builder.add_run("interrupted", "auto", [SURVIVED, UNFINISHED, 0.05, MISCLASSIFIED], eps=0.1)
    assert get_ranking_column(results_builder, "clean accuracy") == ["75.0%", "unfinished"]
    assert get_ranking_column(results_builder, "robust accuracy") == ["2 of 4", "unfinished (1 image left)"]


def test_weak_attack_marks_its_row_and_replaces_the_all_clear_note(results_builder):
    results_builder.add_run("default", "square", [SURVIVED, 0.05], eps=0.1, access="scores")
    (note,) = SECTIONS["Warnings"](results_builder.load_results())
    assert note.text.startswith("No test")
    results_builder.add_run("capped", "square", [SURVIVED, 0.05], eps=0.1, access="scores", full_cap=5000)
    assert get_ranking_column(results_builder, "caveats") == ["", "weak attack"]
    (warning,) = SECTIONS["Warnings"](results_builder.load_results())
    assert "queries=100 (default 5,000)" in warning.text


def test_row_is_marked_weak_despite_a_default_attack_with_more_access(results_builder):
    results_builder.add_run("m", "pgd", [SURVIVED, 0.05], eps=0.1)
    results_builder.add_run("m", "square", [SURVIVED, SURVIVED], eps=0.1, access="scores", full_cap=5000)
    assert get_ranking_column(results_builder, "access") == ["gradient", "scores"]
    assert get_ranking_column(results_builder, "caveats") == ["", "weak attack"]


def test_row_counts_the_images_that_no_attack_tested(results_builder):
    results_builder.add_run("m", "pgd", [INCONCLUSIVE, INCONCLUSIVE, INCONCLUSIVE], eps=0.1)
    results_builder.add_run("m", "bim", [INCONCLUSIVE, INCONCLUSIVE, SURVIVED], eps=0.1)
    assert get_ranking_column(results_builder, "caveats") == ["2 inconclusive"]


def test_no_ranking_table_mixes_sample_sizes(results_builder):
    results_builder.add_run("long", "pgd", [0.1] * 10 + [SURVIVED] * 30, eps=0.1)
    results_builder.add_run("short", "pgd", [SURVIVED] * 10, eps=0.1)
    results_builder.add_run("short", "square", [SURVIVED] * 5, eps=0.1, access="scores")
    tables = [*list_blocks(results_builder, "Rankings", Table), *format_ranking_tables(results_builder.load_results())]
    contents = []
    for table in tables:
        indices = [table.columns.index(name) for name in ("model", "images", "robust accuracy")]
        contents.append([[row[index].split()[0] for index in indices] for row in table.format_rows()])
    common = [["short", "10", "100.0%"], ["long", "10", "0.0%"]]
    complete, scores = [["long", "40", "75.0%"]], [["short", "5", "100.0%"]]
    assert contents == [common, complete, scores, complete, common, scores]


def test_fixed_epsilons_are_drawn_as_points_and_a_minimum_norm_run_as_a_curve(results_builder):
    results_builder.add_run("fixed", "pgd", [SURVIVED, SURVIVED, 2 / 255, MISCLASSIFIED], eps=2 / 255)
    results_builder.add_run("fixed", "pgd", [SURVIVED, 8 / 255, 8 / 255, MISCLASSIFIED], eps=8 / 255)
    results_builder.add_run("minimum", "fmn", [0.1, 0.02, 0.01, MISCLASSIFIED])
    (chart,) = list_blocks(results_builder, "Curves", Chart)
    (panel,) = chart.panels
    curve, points = panel.series
    assert (curve.name, curve.style, points.name, points.style) == ("minimum", "steps", "fixed", "points")
    assert (points.x, points.y) == (pytest.approx([0, 2, 8]), [0.75, 0.5, 0.25])
    assert points.intervals[1] == pytest.approx((0.0676, 0.9324), abs=1e-4)


def test_one_eps_has_no_chart_and_only_whole_pixel_levels_are_scaled_by_255(results_builder):
    results_builder.add_run("m", "pgd", [SURVIVED, 0.3], eps=0.3)
    assert list_blocks(results_builder, "Curves", Chart) == list_blocks(results_builder, "Attacks", Chart) == []
    results_builder.add_run("m", "pgd", [SURVIVED, SURVIVED], eps=0.1)
    (chart,) = list_blocks(results_builder, "Curves", Chart)
    assert (chart.panels[0].x_label, chart.panels[0].series[0].x) == ("perturbation budget ε, L∞", [0, 0.1, 0.3])


def test_eps_sweep_has_neither_the_distortion_nor_the_complement_of_the_accuracy(results_builder):
    results_builder.add_run("m", "square", build_images(1), eps=0.1, access="scores")
    for index, eps in enumerate((0.1, 0.2, 0.3)):
        assert list_y_labels(results_builder, "Parameter sweeps") == []
        results_builder.add_run("m", "pgd", build_images(5 * index, eps), eps=eps)
    assert list_y_labels(results_builder, "Parameter sweeps") == [["accuracy"]]


def test_trade_off_needs_five_models_and_its_fit_six(results_builder):
    series_counts = []
    for index in range(6):
        results_builder.add_run(f"m{index}", "fmn", [MISCLASSIFIED] * (index + 1) + [index + 1.0] * (9 - index))
        charts = list_blocks(results_builder, "Distortion", Chart)
        series_counts.append([len(panel.series) for chart in charts for panel in chart.panels])
    assert series_counts == [[], [], [], [], [5 + 1], [6 + 2]]  # The models, the frontier and the fit.


def test_forty_series_differ_without_color():
    for first, second in combinations(map(select_line_properties, range(40)), 2):
        assert (first["linestyle"], first["marker"]) != (second["linestyle"], second["marker"])


def test_report_of_many_epsilons_has_a_bounded_number_of_figures_and_tables(results_builder):
    for level in range(1, 101):
        results_builder.add_run("m", "pgd", [SURVIVED, [(1, 0.001)], [(5, 0.001)]], eps=level / 255)
    results = results_builder.load_results()
    (table,) = list_blocks(results_builder, "Rankings", Table)
    assert [row[0] for row in table.format_rows()] == [f"{level}/255" for level in range(1, 101)]
    sections = limit_figures({title: list(SECTIONS[title](results)) for title in ("Attacks", "Curves")})
    chart_counts = {title: sum(isinstance(block, Chart) for block in blocks) for title, blocks in sections.items()}
    assert chart_counts["Curves"] == 1
    assert 10 < chart_counts["Attacks"] < MAX_FIGURE_COST
    assert sections["Attacks"][-1].text.startswith(f"{100 - chart_counts['Attacks']} figures omitted")

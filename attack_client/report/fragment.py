"""The main results as an HTML fragment, for notebooks."""

from attack_client.analysis.result_set import ResultSet
from attack_client.report.blocks import Chart
from attack_client.report.figures import render_figure
from attack_client.report.html import PageItem, load_template
from attack_client.report.sections.attacks import build_query_charts
from attack_client.report.summary.layout import build_finding, build_main_chart, build_result_tables
from attack_client.report.summary.limits import build_limits

_MAX_TABLE_COUNT = 4
_MAX_ROW_COUNT = 20


def render_html_fragment(results: ResultSet) -> str:
    """Return the headline, the accuracy tables, any curve and the limits. It needs no file, script or network."""
    blocks = [*build_finding(results), *build_result_tables(results, _MAX_TABLE_COUNT, _MAX_ROW_COUNT)]
    items = [PageItem(block) for block in blocks]
    chart = build_main_chart(results) or _build_query_chart(results)
    if chart:
        items.append(PageItem(chart, svg=render_figure(chart, results.model_labels, ["svg"])["svg"]))
    return load_template("fragment.html").render(items=[*items, PageItem(build_limits(results))])


def _build_query_chart(results: ResultSet) -> Chart | None:
    """Return the accuracy by query count of a single run at a fixed eps, which has no curve over eps.

    Return None for several runs, a minimum-norm run, or a run with nothing to plot.
    """
    run = results.runs[0]
    if len(results.runs) > 1 or run.eps is None or not run.evaluated_mask.any():
        return None
    return next(build_query_charts(run.threat, [run], [run.eps], min_level_count=1), None)

"""Renders charts and heat maps as SVG and PDF. Sizes are in inches."""

import warnings
from collections.abc import Sequence
from io import BytesIO
from math import ceil
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, PercentFormatter
from matplotlib.transforms import offset_copy

from attack_client.report.blocks import Chart, HeatMap, Panel, Series, SeriesStyle
from attack_client.report.formatting import replace_unprintable

# The Okabe–Ito palette for color-blind readers, without its yellow. Neighbors also differ in luminance.
_COLORS = ("#0072b2", "#e69f00", "#000000", "#cc79a7", "#009e73", "#56b4e9", "#d55e00")
_REFERENCE_COLOR = "#777777"
# These three lengths have no common divisor, so a combination repeats as late as possible.
_LINE_STYLES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (9, 2)))
_MARKERS = "os^DvPX*"
_MARKER_SPACING = 0.16  # As a fraction of the diagonal of the axes.
_MAX_OFFSET_WIDTH = 0.25
_FIGURE_WIDTH = 10.4  # A chart with one panel has half of it.
_PLOT_HEIGHT = 2.6
_MAX_STEP_COUNT = 400
_MAX_LEGEND_LABEL_LENGTH = 44
_MAX_TICK_LABEL_LENGTH = 26
_CHARACTERS_PER_INCH = 12
_LEGEND_HANDLE_CHARACTERS = 9
_LOG_AXIS_ORIGIN = 0.8  # Where x = 0 is drawn on a logarithmic axis.
_DATE_METADATA_KEYS = {"svg": "Date", "pdf": "CreationDate"}
_RC_PARAMS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "zoogate",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e8e8e8",
    "axes.axisbelow": True,
}


def render_figure(
    block: Chart | HeatMap, model_labels: Sequence[str], suffixes: Sequence[str] = ("svg", "pdf")
) -> dict[str, bytes]:
    """Return the figure's file contents for each of `suffixes`, which may be "svg" and "pdf".

    The order of `model_labels` gives each model one style in all figures, if there are enough colors.
    """
    files = {}
    # matplotlib warns about each character of a user's name that the font lacks.
    with rc_context(_RC_PARAMS), warnings.catch_warnings(action="ignore"):
        figure = _draw_chart(block, model_labels) if isinstance(block, Chart) else _draw_heat_map(block)
        for suffix in suffixes:
            buffer = BytesIO()
            figure.savefig(buffer, format=suffix, metadata={_DATE_METADATA_KEYS[suffix]: None, "Creator": None})
            files[suffix] = buffer.getvalue()
    return files


def _shorten_label(label: str, max_length: int) -> str:
    """Return `label` as printable text of at most `max_length` characters, with "…" in place of its middle.

    The end is kept, because it often has the fingerprint that distinguishes the label.
    """
    if len(label) > max_length:
        label = f"{label[: max_length - 12]}…{label[-11:]}"
    return replace_unprintable(label)


def _add_axes(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    """Add axes to `figure` and return them. The position and the size are in inches."""
    figure_width, figure_height = figure.get_size_inches()
    return figure.add_axes((left / figure_width, bottom / figure_height, width / figure_width, height / figure_height))


def _draw_chart(chart: Chart, model_labels: Sequence[str]) -> Figure:
    """Return a figure with the chart's panels side by side, and one legend below them."""
    all_series = [series for panel in chart.panels for series in panel.series]
    style_order = list(dict.fromkeys(series.name for series in all_series if series.style != SeriesStyle.REFERENCE))
    # With more models than colors, the few in one chart could otherwise share a color.
    if set(style_order) <= set(model_labels) and len(model_labels) <= len(_COLORS):
        style_order = list(model_labels)
    figure_width = _FIGURE_WIDTH if len(chart.panels) > 1 else _FIGURE_WIDTH / 2
    legend_labels = {series.name: _shorten_label(series.name, _MAX_LEGEND_LABEL_LENGTH) for series in all_series}
    legend_column_characters = max(map(len, legend_labels.values())) + _LEGEND_HANDLE_CHARACTERS
    legend_column_count = max(1, int(_CHARACTERS_PER_INCH * figure_width / legend_column_characters))
    legend_height = 0.23 * ceil(len(legend_labels) / legend_column_count) + 0.1
    panel_width = figure_width / len(chart.panels)

    figure = Figure(figsize=(figure_width, _PLOT_HEIGHT + legend_height + 0.6))
    lines = {}
    for index, panel in enumerate(chart.panels):
        left_margin = 0.8 if panel.is_y_fraction else 1.05
        left = index * panel_width + left_margin
        axes = _add_axes(figure, left, legend_height + 0.5, panel_width - left_margin - 0.2, _PLOT_HEIGHT)
        for series in panel.series:
            lines[series.name] = _plot_series(axes, series, style_order, panel)
        _configure_axes(axes, panel)
    figure.legend(
        handles=[lines[name] for name in legend_labels],
        labels=list(legend_labels.values()),
        loc="lower center",
        ncols=legend_column_count,
        frameon=False,
        borderaxespad=0,
        handlelength=3,
        columnspacing=1.2,
    )
    return figure


def select_line_properties(series_index: int) -> dict[str, Any]:
    """Return matplotlib's keyword arguments for the color, line and marker of series number `series_index`.

    Line style and marker together tell 40 series apart in grayscale print.
    """
    return {
        "color": _COLORS[series_index % len(_COLORS)],
        "linestyle": _LINE_STYLES[series_index % len(_LINE_STYLES)],
        "marker": _MARKERS[series_index % len(_MARKERS)],
        "linewidth": 1.6,
        "markersize": 5,
    }


def _plot_series(axes: Axes, series: Series, style_order: list[str], panel: Panel) -> Line2D:
    """Draw `series` on `axes`, and return its line for the legend. Its index in `style_order` selects its style."""
    x = np.asarray(series.x, float)
    y = np.asarray(series.y, float)
    if series.style == SeriesStyle.REFERENCE:
        line_style = "--" if series.is_dashed else "-"
        return axes.plot(x, y, color=_REFERENCE_COLOR, linewidth=1.2, linestyle=line_style, zorder=1)[0]

    series_index = style_order.index(series.name)
    properties = select_line_properties(series_index)
    position = series_index / len(style_order)
    if series.style == SeriesStyle.STEPS:
        if panel.is_x_logarithmic:
            x = np.maximum(x, _LOG_AXIS_ORIGIN)
        indices = np.unique(np.linspace(0, len(x) - 1, _MAX_STEP_COUNT).round().astype(int))
        marker_spacing = (position * _MARKER_SPACING, _MARKER_SPACING)  # Staggered, so that no marker hides another.
        if len(panel.series) == 1:
            properties["marker"] = ""
        return axes.step(x[indices], y[indices], where="post", markevery=marker_spacing, **properties)[0]
    if series.style == SeriesStyle.POINTS:
        properties.update(linestyle="none", markersize=7 if len(x) <= 20 else 3, clip_on=False)
    if series.intervals:
        # The series are moved apart by a few points, so that their error bars do not coincide.
        offset = (position - 0.5 + 0.5 / len(style_order)) * min(_MAX_OFFSET_WIDTH, 0.05 * len(style_order))
        properties["transform"] = offset_copy(axes.transData, axes.get_figure(root=True), x=offset)
        lows, highs = zip(*series.intervals, strict=True)
        axes.vlines(x, lows, highs, properties["color"], linewidth=1, transform=properties["transform"], clip_on=False)
    return axes.plot(x, y, **properties)[0]


def _configure_axes(axes: Axes, panel: Panel) -> None:
    """Set the labels, scales, limits, ticks and vertical lines of `axes` from `panel`."""
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
    axes.grid()
    for x in panel.vertical_lines:
        axes.axvline(x, color=_REFERENCE_COLOR, linewidth=0.8, linestyle=":")
    if panel.is_x_logarithmic:
        axes.set_xscale("log")
        x_min, x_max = axes.get_xlim()
        if x_max < 30 * x_min:  # Powers of ten alone would give at most two ticks.
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.minorticks_off()
    else:
        axes.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
    if panel.x_max:
        has_error_bars = any(series.intervals for series in panel.series)
        axes.set_xlim(-0.04 * panel.x_max if has_error_bars else 0, panel.x_max)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.7g}"))
    if panel.is_y_fraction:
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))


def _draw_heat_map(heat_map: HeatMap) -> Figure:
    """Return a figure with one surrogate-by-victim matrix for each panel, annotated with percentages."""
    row_labels = [_shorten_label(label, _MAX_TICK_LABEL_LENGTH) for label in heat_map.rows]
    column_labels = [_shorten_label(label, _MAX_TICK_LABEL_LENGTH) for label in heat_map.columns]
    row_count, column_count = len(row_labels), len(column_labels)
    left_margin = 0.5 + 0.08 * max(map(len, row_labels))
    bottom_margin = 0.55 + 0.05 * max(map(len, column_labels))
    panel_width = min((_FIGURE_WIDTH - left_margin) / len(heat_map.panels), 0.8 * column_count + 0.25)
    plot_height = 0.32 * row_count
    font_size = min(9.5, 34 * panel_width / column_count)

    figure = Figure(figsize=(_FIGURE_WIDTH, plot_height + bottom_margin + 0.35))
    for index, (title, rates) in enumerate(heat_map.panels.items()):
        is_first_panel = index == 0
        axes = _add_axes(figure, left_margin + index * panel_width, bottom_margin, panel_width - 0.25, plot_height)
        axes.pcolormesh(rates, cmap="Blues", vmin=0, vmax=1.15, edgecolors="white", linewidth=1)
        axes.set_xticks(np.arange(column_count) + 0.5, column_labels, rotation=35, ha="right", rotation_mode="anchor")
        axes.set_yticks(np.arange(row_count) + 0.5, row_labels if is_first_panel else [""] * row_count)
        axes.set(xlabel="victim", ylabel="surrogate" if is_first_panel else "", ylim=(row_count, 0), frame_on=False)
        axes.set_title(title, fontsize=10)
        axes.tick_params(length=0)
        for (row, column), rate in np.ndenumerate(rates):
            text = "–" if np.isnan(rate) else f"{100 * rate:.0f}"
            color = "white" if rate > 0.65 else "black"
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=color, fontsize=font_size)
    return figure

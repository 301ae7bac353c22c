"""Limits the number of figures in a large report, because rendering them takes most of its time."""

from itertools import zip_longest

from attack_client.report.blocks import Block, Chart, HeatMap, Paragraph, ParagraphStyle, Table
from zoogate.formatting import format_count

MAX_FIGURE_COST = 36  # In units of one chart with few series.
# These take as long to render as such a chart, measured with matplotlib's SVG and PDF backends.
_SERIES_PER_COST = 40
_HEAT_MAP_ENTRIES_PER_COST = 150

type Sections = dict[str, list[Block]]


def limit_figures(sections: Sections) -> Sections:
    """Return `sections` with the figures that fit in MAX_FIGURE_COST, taken round-robin from the sections."""
    figures = [[block for block in blocks if isinstance(block, Chart | HeatMap)] for blocks in sections.values()]
    selected_ids: set[int] = set()
    total_cost = 0.0
    for round_figures in zip_longest(*map(_order_coarse_to_fine, figures)):
        for figure in filter(None, round_figures):
            cost = _estimate_cost(figure)
            if total_cost + cost <= MAX_FIGURE_COST:
                selected_ids.add(id(figure))
                total_cost += cost
    return {title: _filter_blocks(blocks, selected_ids) for title, blocks in sections.items()}


def _order_coarse_to_fine(figures: list[Chart | HeatMap]) -> list[Chart | HeatMap]:
    """Return `figures` in bit-reversed order, in which every prefix is spread over the whole list."""
    return [figures[index] for index in sorted(range(len(figures)), key=lambda index: f"{index:032b}"[::-1])]


def _estimate_cost(figure: Chart | HeatMap) -> float:
    """Return the time that rendering `figure` takes, in units of one chart with few series."""
    if isinstance(figure, HeatMap):
        return 1 + sum(rates.size for rates in figure.panels.values()) / _HEAT_MAP_ENTRIES_PER_COST
    return 1 + sum(len(panel.series) for panel in figure.panels) / _SERIES_PER_COST


def _filter_blocks(blocks: list[Block], selected_ids: set[int]) -> list[Block]:
    """Remove the figures that are not in `selected_ids`, with their data tables, and append a note on them."""
    remaining_blocks = []
    omitted_count = 0
    is_last_figure_omitted = False
    for block in blocks:
        if isinstance(block, Chart | HeatMap):
            is_last_figure_omitted = id(block) not in selected_ids
            omitted_count += is_last_figure_omitted
        belongs_to_figure = isinstance(block, Chart | HeatMap) or (isinstance(block, Table) and block.is_figure_data)
        if not (belongs_to_figure and is_last_figure_omitted):
            remaining_blocks.append(block)
    if omitted_count:
        text = f"{format_count(omitted_count, 'figure')} omitted."
        hint = "`attack-client report DIR --all-figures` renders all."
        remaining_blocks.append(Paragraph(text, ParagraphStyle.NOTE, hint=hint))
    return remaining_blocks

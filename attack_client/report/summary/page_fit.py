"""Estimates the printed height of blocks, so that the summary can be cut to one page.

The constants describe the print rules of style.css in DejaVu Sans, the widest common system font, on the width of A4
and the height of US Letter. Heights are in lines of body text.
"""

import re
from collections.abc import Iterable, Sequence
from math import ceil

from attack_client.report.blocks import (
    Block,
    BulletList,
    Chart,
    MetricList,
    Paragraph,
    ParagraphStyle,
    SideBySide,
    Table,
)

PAGE_LINE_COUNT = 69
_LINE_CHARACTERS = 118
_HALF_LINE_CHARACTERS = 58
_TITLE_SCALE = 1.8
_HEADLINE_SCALE = 1.45  # Includes the extra width of bold text.
_BLOCK_MARGIN = 0.5
_HEADING_HEIGHT = 2.4
_TABLE_ROW_PADDING = 0.22
_EXTRA_TABLE_MARGIN = 0.3
_COLUMN_PADDING_CHARACTERS = 2
_CHART_HEIGHT = 16
_LEGEND_LINE_HEIGHT = 1.1


def estimate_page_height(title: str, blocks: Iterable[Block]) -> float:
    """Return the height of the page's title, the line below it, and `blocks`."""
    title_height = _TITLE_SCALE * _count_lines(title, _LINE_CHARACTERS / (1.15 * _TITLE_SCALE))
    return title_height + 1 + _estimate_height(blocks, _LINE_CHARACTERS)


def fits_half_width(table: Table) -> bool:
    """Return whether `table` fits in one column of a SideBySide, with only its header wrapped."""
    header_words = [max(re.split("(?<=[- ])", name), key=len) for name in table.columns]
    widths = _measure_columns([header_words, *table.format_rows()])
    return sum(widths) + _COLUMN_PADDING_CHARACTERS * (len(widths) - 1) <= _HALF_LINE_CHARACTERS


def _measure_columns(rows: Sequence[Sequence[str]]) -> list[int]:
    """Return the length of the longest text in each column of `rows`."""
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def _estimate_height(blocks: Iterable[Block], width: float) -> float:
    """Return the printed height of `blocks` with their margins, in lines, at `width` characters a line."""
    return sum(_estimate_block_height(block, width) + _BLOCK_MARGIN for block in blocks)


def _estimate_block_height(block: Block, width: float) -> float:
    """Return the printed height of `block` in lines, at `width` characters a line.

    Raise TypeError for a kind of block that the summary cannot hold.
    """
    match block:
        case Paragraph(style=ParagraphStyle.HEADING):
            return _HEADING_HEIGHT - _BLOCK_MARGIN
        case Paragraph(style=ParagraphStyle.HEADLINE):
            return _HEADLINE_SCALE * _count_lines(block.text, width / _HEADLINE_SCALE)
        case Paragraph():
            return _count_lines(f"{block.label} {block.text} {block.hint}", width)
        case BulletList():
            return sum(_count_lines(f"• {label} {text}", width - 4) for label, text in block.items)
        case MetricList():
            return _HEADING_HEIGHT + 2 * _count_lines(" ".join([*block.metrics, *block.metrics.values()]), width)
        case Table():
            return _count_lines(f"Table 1. {block.caption}", width) + _estimate_table_height(block, width)
        case Chart():
            names = [series.name for panel in block.panels for series in panel.series]
            legend_height = _LEGEND_LINE_HEIGHT * (len(names) if max(map(len, names)) > 18 else ceil(len(names) / 2))
            return _count_lines(f"Figure 1. {block.caption}", width) + _CHART_HEIGHT + legend_height
        case SideBySide():
            return max(_estimate_height(blocks, _HALF_LINE_CHARACTERS) for blocks in (block.left, block.right))
    raise TypeError(f"the summary cannot hold a block of type {type(block).__name__}")


def _estimate_table_height(table: Table, width: float) -> float:
    """Return the printed height of the rows of `table` in lines, at `width` characters a line.

    Numbers are never wrapped. Text columns and headers share the remaining width in proportion to their length.
    """
    rows = [list(table.columns), *table.format_rows()]
    full_widths = _measure_columns(rows)
    min_widths = [
        max(4, *(len(row[index]) for row in rows[1:])) if is_numeric else min(4, full_widths[index])
        for index, is_numeric in enumerate(table.numeric_flags)
    ]
    spare_width = width - sum(min_widths) - _COLUMN_PADDING_CHARACTERS * len(min_widths)
    wrap_fraction = min(1, max(0, spare_width) / max(1, sum(full_widths) - sum(min_widths)))
    widths = [max(1, low + wrap_fraction * (high - low)) for low, high in zip(min_widths, full_widths, strict=True)]
    line_counts = (max(map(_count_lines, row, widths, strict=True)) for row in rows)
    return _EXTRA_TABLE_MARGIN + sum(line_count + _TABLE_ROW_PADDING for line_count in line_counts)


def _count_lines(text: str, width: float) -> int:
    """Return the number of lines that `text` takes at `width` characters a line; at least 1."""
    return max(1, ceil(len(text) / width))

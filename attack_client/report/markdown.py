"""Renders blocks as GitHub Flavored Markdown, in which users' text stays text."""

import re

from attack_client.report.blocks import BulletList, Cell, MetricList, Paragraph, ParagraphStyle, Quantity, Table
from attack_client.report.formatting import replace_unprintable

# Inline markup; the ":" and "." that would make a bare URL a link; and the markers that start a list or a heading.
_MARKUP_PATTERN = re.compile(r"[\\`*_\[\]<>|&#~$]|:(?=//)|(?<=www)\.|^[-+=](?!\d)", re.IGNORECASE)
_ORDERED_LIST_PATTERN = re.compile(r"^(\d+)([.)])(?=\s|$)")


def escape_markdown(text: str) -> str:
    """Return `text` as one line that renders literally. Leading spaces, which would start a code block, are removed."""
    escaped = _MARKUP_PATTERN.sub(r"\\\g<0>", replace_unprintable(text).strip())
    return _ORDERED_LIST_PATTERN.sub(r"\1\\\2", escaped)


def render_markdown_text(block: Paragraph | BulletList | MetricList) -> str:
    """Return a text block as Markdown, with its contents escaped."""
    match block:
        case Paragraph(style=ParagraphStyle.HEADING):
            return f"### {escape_markdown(block.text)}"
        case Paragraph(style=ParagraphStyle.HEADLINE):
            return _render_bold(block.text)
        case Paragraph():
            return _render_labelled_text(block.label, f"{block.text} {block.hint}")
        case BulletList():
            return "\n".join(f"- {_render_labelled_text(label, text)}" for label, text in block.items)
        case MetricList():
            title = _render_labelled_text(block.title, f"· {block.subtitle}")
            metrics = BulletList([(f"{name}:", value) for name, value in block.metrics.items()])
            return f"{title}\n\n{render_markdown_text(metrics)}"


def render_markdown_table(table: Table) -> str:
    """Return the caption as a paragraph, and then the table."""
    header = [escape_markdown(column) for column in table.columns]
    separator = ["---:" if is_numeric else "---" for is_numeric in table.numeric_flags]
    body = [[_render_cell(cell) for cell in row] for row in table.rows]
    lines = [f"| {' | '.join(row)} |" for row in (header, separator, *body)]
    return "\n".join([escape_markdown(table.caption), "", *lines])


def render_markdown_figure(name: str, caption: str, file_name: str) -> str:
    """Return the caption as a paragraph, and then the image `file_name`, with `name` as its alternative text."""
    return f"{escape_markdown(caption)}\n\n![{name}]({file_name})"


def _render_bold(text: str) -> str:
    return f"**{escape_markdown(text)}**"


def _render_labelled_text(label: str, text: str) -> str:
    """Return the escaped `text`, after `label` in bold if there is one."""
    return f"{_render_bold(label)} {escape_markdown(text)}" if label else escape_markdown(text)


def _render_cell(cell: Cell) -> str:
    """Return the escaped text of a table cell, in bold if it is emphasized."""
    is_emphasized = isinstance(cell, Quantity) and cell.is_emphasized
    return _render_bold(str(cell)) if is_emphasized else escape_markdown(str(cell))

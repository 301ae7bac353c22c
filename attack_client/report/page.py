"""Writes the report: one self-contained HTML file, and a directory with its contents in other formats."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from attack_client.analysis.result_set import ResultSet
from attack_client.report.blocks import Block, BulletList, Chart, HeatMap, MetricList, Paragraph, SideBySide, Table
from attack_client.report.figure_limit import limit_figures
from attack_client.report.figures import render_figure
from attack_client.report.formatting import format_list, format_run_title
from attack_client.report.html import PageItem, load_template
from attack_client.report.markdown import (
    escape_markdown,
    render_markdown_figure,
    render_markdown_table,
    render_markdown_text,
)
from attack_client.report.quantities import MIN_IMAGES_FOR_INTERVAL
from attack_client.report.sections import EXAMPLES_HEADING, SECTIONS
from attack_client.report.sections.per_class import build_per_class_export
from attack_client.report.summary.layout import build_summary
from attack_client.report.tables import render_csv, render_table
from zoogate.files import write_atomically

_EXPORT_FILE_PATTERN = re.compile(r"(figure|table)-\d+\.(svg|pdf|csv|md|tex)|summary\.md|classes\.csv")
_MAX_TITLE_MODELS = 3


class _Exporter:
    """Numbers the figures and tables, and writes their files to `directory`."""

    def __init__(self, directory: Path, model_labels: Sequence[str]) -> None:
        """Number figures and tables from 1, and write their files to `directory`."""
        self._directory = directory
        self._model_labels = model_labels
        self._figure_count = 0
        self._table_count = 0

    def export_blocks(self, blocks: Iterable[Block]) -> list[PageItem]:
        """Number the figures and tables of `blocks`, write their files, and return the items for the page template."""
        return [self._export_block(block) for block in blocks]

    def _export_block(self, block: Block) -> PageItem:
        """Return `block` as a page item. A figure or a table gets the next number, and its files are written."""
        match block:
            case SideBySide():
                return PageItem(block, columns=[self.export_blocks(block.left), self.export_blocks(block.right)])
            case Chart() | HeatMap():
                self._figure_count += 1
                name = f"Figure {self._figure_count}"
                files = render_figure(block, self._model_labels)
                self._write_files(name, files)
                return PageItem(block, name, files["svg"])
            case Table(is_figure_data=True):
                self._write_files(f"Figure {self._figure_count}", render_table(block))
            case Table():
                self._table_count += 1
                name = f"Table {self._table_count}"
                self._write_files(name, render_table(block))
                return PageItem(block, name)
        return PageItem(block)

    def _write_files(self, name: str, files: dict[str, bytes]) -> None:
        """Write the contents `files`, by suffix, of the figure or table `name`, such as "Table 2"."""
        for suffix, content in files.items():
            (self._directory / _get_file_name(name, suffix)).write_bytes(content)


def write_report(results: ResultSet, path: Path, all_figures: bool = False) -> None:
    """Write the HTML report to `path`, and its figures, tables and summary.md to the sibling directory STEM_files.

    An earlier report's files there are deleted. Unless `all_figures` is set, a large report omits the figures beyond
    `MAX_FIGURE_COST`.
    """
    export_directory = path.with_name(f"{path.stem}_files")
    export_directory.mkdir(parents=True, exist_ok=True)
    for file in export_directory.iterdir():
        if _EXPORT_FILE_PATTERN.fullmatch(file.name):
            file.unlink()

    title, byline = f"Robustness report: {_format_subject(results)}", _format_byline(results)
    summary = build_summary(results, title)
    sections = _build_sections(results, summary)
    if not all_figures:
        sections = limit_figures(sections)
    exporter = _Exporter(export_directory, results.model_labels)
    summary_items = exporter.export_blocks(summary)
    section_items = {heading: exporter.export_blocks(blocks) for heading, blocks in sections.items()}

    footer = f"The sections that this summary refers to are in the full report, {path.name}."
    markdown_parts = [f"## {escape_markdown(title)}", escape_markdown(byline), *_render_markdown(summary_items)]
    markdown = "\n\n".join([*markdown_parts, escape_markdown(footer)])
    (export_directory / "summary.md").write_text(f"{markdown}\n", encoding="utf-8")
    class_table = build_per_class_export(results)
    if class_table.rows:
        (export_directory / "classes.csv").write_bytes(render_csv(class_table))

    page = load_template("page.html").stream(
        title=title,
        byline=byline,
        summary=summary_items,
        sections=section_items,
        # Too few images for statistics are shown one by one.
        open_heading=EXAMPLES_HEADING if _has_few_images(results) else None,
        export_directory=export_directory.name,
    )
    with write_atomically(path) as temporary_path:
        page.dump(str(temporary_path), encoding="utf-8", errors="replace")


def _has_few_images(results: ResultSet) -> bool:
    """Return whether every attack run has too few images for a confidence interval."""
    return all(run.image_count < MIN_IMAGES_FOR_INTERVAL for run in results.attack_runs)


def _build_sections(results: ResultSet, summary: Sequence[Block]) -> dict[str, list[Block]]:
    """Return the blocks of each section by heading, without the tables and charts that `summary` already has.

    A section that adds nothing to `summary` is omitted.
    """
    summary_keys = {_get_content_key(block) for block in _flatten_blocks(summary)}
    sections = {}
    for heading, build_section in SECTIONS.items():
        blocks = list(build_section(results))
        new_flags = [_get_content_key(block) not in summary_keys for block in blocks]
        if any(new_flags):
            # A paragraph may explain a new table, so it stays.
            sections[heading] = [
                block for block, is_new in zip(blocks, new_flags, strict=True) if is_new or isinstance(block, Paragraph)
            ]
    return sections


def _flatten_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield `blocks`, with each SideBySide replaced by the blocks of its two columns."""
    for block in blocks:
        yield from (*block.left, *block.right) if isinstance(block, SideBySide) else (block,)


def _get_content_key(block: Block) -> str | int:
    """Return a key for finding duplicates: a chart's caption, a table's or a paragraph's repr, or else `id(block)`."""
    match block:
        case Chart():
            return block.caption
        case Table() | Paragraph():
            return repr(block)
    return id(block)


def _render_markdown(items: Iterable[PageItem]) -> Iterator[str]:
    """Yield the Markdown of each text, table and chart in `items`. Other blocks are omitted."""
    for item in items:
        match item.block:
            case Paragraph() | BulletList() | MetricList():
                yield render_markdown_text(item.block)
            case Table():
                yield render_markdown_table(item.block)
            case Chart():
                yield render_markdown_figure(item.name, item.block.caption, _get_file_name(item.name, "svg"))
        for column_items in item.columns:
            yield from _render_markdown(column_items)


def _get_file_name(item_name: str, suffix: str) -> str:
    """Return text such as "table-2.csv" for "Table 2"."""
    return f"{item_name.lower().replace(' ', '-')}.{suffix}"


def _format_subject(results: ResultSet) -> str:
    """Return what the report's title names: the sole run, the studies' titles, or the models."""
    if len(results.runs) == 1:
        return format_run_title(results.runs[0])
    if len(results.studies) == len(results.directories):
        return format_list(list(dict.fromkeys(study.title for study in results.studies)))
    labels = results.model_labels
    return format_list(labels) if len(labels) <= _MAX_TITLE_MODELS else f"{len(labels)} models"


def _format_byline(results: ResultSet) -> str:
    """Return a sentence with the date of the evaluation and the version of zoogate."""
    manifests = [run.manifest for run in results.runs]
    dates = sorted({manifest.started.partition("T")[0] for manifest in manifests})
    versions = format_list(sorted({manifest.version for manifest in manifests}))
    period = f"on {dates[0]}" if len(dates) == 1 else f"from {dates[0]} to {dates[-1]}"
    return f"Evaluated {period}, with zoogate {versions}."

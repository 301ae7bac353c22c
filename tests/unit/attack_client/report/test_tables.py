"""The exports of a table: numbers in CSV, and users' text as text in every format."""

import csv
from io import StringIO
from math import inf

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from scipy import stats

from attack_client.report.blocks import BulletList, Paragraph, ParagraphStyle, Table
from attack_client.report.markdown import escape_markdown, render_markdown_table, render_markdown_text
from attack_client.report.quantities import (
    build_count,
    build_difference,
    build_median,
    build_missing_estimate,
    build_percent,
    build_proportion,
)
from attack_client.report.tables import render_csv, render_table

MARKDOWN_PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP_TEXT = st.text(r"\`*_[]()<>|&#~$!+-=.:/;1a ", min_size=1).map(str.strip).filter(bool)


def parse_csv(table):
    return list(csv.DictReader(StringIO(render_csv(table).decode("utf-8-sig"))))


def parse_markdown(markdown):
    """Return the types of the tokens that are not plain text, and the text of each paragraph or cell."""
    tokens = MARKDOWN_PARSER.parse(markdown)
    inline_tokens = [token for token in tokens if token.type == "inline"]
    all_tokens = [*tokens, *(child for token in inline_tokens for child in token.children)]
    types = {token.type.removesuffix("_open").removesuffix("_close") for token in all_tokens} - {"inline", "text"}
    return types, ["".join(child.content for child in token.children) for token in inline_tokens]


def test_table_is_escaped_for_latex():
    latex = render_table(Table("L∞ ≤ 1", ["model", "rate"], [["a|b_\\{c}\n<i>", build_percent(0.05)]]))["tex"].decode()
    assert r"a\textbar{}b\_\textbackslash{}\{c\}?\textless{}i\textgreater{} & 5.0\% \\" in latex
    assert r"\caption{L$\infty$ $\le$ 1}" in latex
    assert r"\begin{tabular}{lr}" in latex


def test_csv_has_the_value_and_each_interval_limit_as_a_number():
    rows = [
        ["=cmd", build_count(12000), build_proportion(1, 3), build_difference(-0.25, (-0.5, 0.125))],
        ["b", build_count(3), build_missing_estimate("unfinished", "1 image left"), ""],
    ]
    first, second = parse_csv(Table("", ["model", "images", "accuracy", "difference"], rows))
    values = [float(first[name]) for name in ("accuracy", "accuracy lower", "accuracy upper")]
    assert values == pytest.approx([1 / 3, *stats.binomtest(1, 3).proportion_ci()], rel=1e-8)
    assert (first["model"], first["images"]) == ("'=cmd", "12000")
    assert [first[name] for name in ("difference", "difference lower", "difference upper")] == [
        "-0.25",
        "-0.5",
        "0.125",
    ]
    assert (second["accuracy"], second["accuracy lower"]) == ("", "")
    assert second["accuracy note"] == "unfinished (1 image left)"


@pytest.mark.parametrize(
    ("distances", "expected_text", "expected_limits"),
    [
        ([1, 2, 3, 4, 5], "3", ["", ""]),
        ([0, 0, 3, 3, inf, inf], "3", ["", ""]),
        ([1, 2, 3, 3, inf, inf], "3 (at least 1)", ["1", ""]),
        ([1, 2, 3, 3, 5, 6], "3 (1–6)", ["1", "6"]),
    ],
)
def test_median_has_no_interval_that_ends_at_infinity(distances, expected_text, expected_limits):
    median = build_median(np.array(distances, float), "l2")
    (row,) = parse_csv(Table("", ["median"], [[median]]))
    assert (str(median), [row["median lower"], row["median upper"]]) == (expected_text, expected_limits)


@given(MARKUP_TEXT)
@example("1. a")
@example("- a")
@example("---")
@example("<script>a</script> ![a](b) &amp;")
def test_markdown_parser_reads_back_any_text_literally(text):
    assert parse_markdown(render_markdown_text(Paragraph(text))) == ({"paragraph"}, [text])
    headline = render_markdown_text(Paragraph(text, ParagraphStyle.HEADLINE))
    assert parse_markdown(headline) == ({"paragraph", "strong"}, [text])
    bullet_list = render_markdown_text(BulletList([("a:", text)]))
    assert parse_markdown(bullet_list) == ({"bullet_list", "list_item", "paragraph", "strong"}, [f"a: {text}"])
    types, texts = parse_markdown(render_markdown_table(Table(text, [text, "b"], [[text, build_count(1)]])))
    assert types == {"paragraph", "table", "thead", "tbody", "tr", "th", "td"}
    assert texts == [text, text, "b", text, "1"]


def test_markdown_has_no_bare_url_and_no_line_break():
    assert escape_markdown("https://a.example\nwww.a.example") == r"https\://a.example?www\.a.example"

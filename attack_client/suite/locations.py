"""Finds the line of a key in the text of a suite file. tomllib does not report positions."""

import re
from collections.abc import Sequence

type KeyPath = Sequence[str | int]  # Keys and zero-based list indices, such as ("threats", 0, "eps").


def format_key_path(key_path: KeyPath) -> str:
    """Return `key_path` with one-based indices: "threats[1].eps" for ("threats", 0, "eps")."""
    parts = [f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in key_path]
    return "".join(parts).lstrip(".")


def find_line_number(text: str, key_path: KeyPath, search_terms: Sequence[str]) -> int | None:
    """Return the one-based line of the first of `search_terms` that occurs in the table at `key_path`.

    Fall back to the line of the last key of `key_path`, then to the start of the table, then to None.
    """
    text = re.sub(r"(?m)^\s*#.*", lambda comment: re.sub(r"[^\n]", " ", comment[0]), text)
    start, end = _find_table_span(text, key_path)
    keys = [part for part in key_path if isinstance(part, str)]
    for term in (*search_terms, *keys[-1:]):
        term_pattern = re.escape(term).replace("_", "[_-]")
        match = re.compile(rf"(?<![\w-]){term_pattern}(?![\w-])", re.IGNORECASE).search(text, start, end)
        if match:
            return text.count("\n", 0, match.start()) + 1
    return text.count("\n", 0, start) + 1 if start else None


def _find_table_span(text: str, key_path: KeyPath) -> tuple[int, int]:
    """Return the start and end offsets in `text` of the `[[table]]` at `key_path`.

    For an inline list, the span is from its key to the end. If `key_path` has no list index, it is the whole text.
    """
    if len(key_path) < 2 or not isinstance(key_path[1], int):
        return 0, len(text)
    list_name, index = key_path[0], key_path[1]
    headers = list(re.finditer(rf"(?i)\[\[\s*{list_name}\s*\]\]", text))
    if index < len(headers):
        next_header = re.compile(r"(?m)^\s*\[\[").search(text, headers[index].end())
        return headers[index].start(), next_header.start() if next_header else len(text)
    assignment = re.search(rf"(?im)^[ \t]*{list_name}\s*=", text)
    return assignment.start() if assignment else 0, len(text)

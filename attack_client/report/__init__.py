"""Presents results: the self-contained HTML report, and the text that the commands print."""

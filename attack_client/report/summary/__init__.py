"""The first page of the report, which is also written as Markdown."""

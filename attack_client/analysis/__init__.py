"""Statistics of stored results: curves, rankings, transfer matrices and diagnostics.

This package returns numbers and enums. `attack_client.report` turns them into text.
"""

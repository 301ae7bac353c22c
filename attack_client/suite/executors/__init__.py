"""Executors, which run groups of cells outside the main process."""

"""Loads a suite file, expands it into the cells of a study, and runs them."""

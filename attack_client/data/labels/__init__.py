"""Finds, parses and validates the labels of a dataset."""

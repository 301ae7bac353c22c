"""Gradient attacks whose examples are designed to transfer from a surrogate to another model."""

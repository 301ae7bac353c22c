"""Writes the stored adversarial examples of a run or a study as PNG or NPZ files, with their labels."""

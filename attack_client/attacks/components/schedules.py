"""Step-size schedules."""

from math import cos, pi


def compute_cosine_decay(initial_value: float, final_value: float, step: int, steps: int) -> float:
    """Return the value at `step` of a cosine annealing that reaches `final_value` at `steps`."""
    return final_value + (initial_value - final_value) * (1 + cos(pi * step / steps)) / 2

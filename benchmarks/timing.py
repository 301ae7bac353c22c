"""Timing functions that are robust to drift in the machine's speed."""

from collections.abc import Callable
from statistics import median
from time import perf_counter

REPEAT_COUNT = 3


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall-clock seconds of one call of `function`."""
    start_time = perf_counter()
    function()
    return perf_counter() - start_time


def measure_median_seconds(function: Callable[[], object], total_seconds: float = 0.5) -> float:
    """Call `function` once to warm up and then repeatedly for `total_seconds`. Return the median seconds per call."""
    function()
    durations: list[float] = []
    while sum(durations) < total_seconds:
        durations.append(measure_seconds(function))
    return median(durations)


def measure_rounds(*measurements: Callable[[], float], round_count: int = REPEAT_COUNT) -> list[tuple[float, ...]]:
    """Call the `measurements` round-robin `round_count` times. Return, for each, its result in each round."""
    rounds = [[measure() for measure in measurements] for _ in range(round_count)]
    return list(zip(*rounds, strict=True))


def measure_interleaved(*measurements: Callable[[], float]) -> list[float]:
    """Call the `measurements` round-robin `REPEAT_COUNT` times, and return the median result of each."""
    return [median(results) for results in measure_rounds(*measurements)]

"""Detects a black-box search that has stopped improving."""

from math import inf

from attack_client.engine.contract import Task

_MIN_WINDOW_QUERIES, _WINDOWS_PER_BUDGET = 500, 5
_MIN_IMPROVEMENT = 0.005  # Over one window.


class StallDetector:
    """Follows a dimensionless quantity that the search minimizes, such as the logarithm of a distance."""

    def __init__(self, task: Task, min_window_queries: int = 0) -> None:
        """Size the window as a fifth of the task's budget, and at least 500 queries and `min_window_queries`.

        On a stochastic model no stall is ever detected.
        """
        self._window_queries = max(_MIN_WINDOW_QUERIES, min_window_queries, task.query_budget // _WINDOWS_PER_BUDGET)
        # On a stochastic model the minimum is a lucky draw, which says nothing of progress.
        self._remaining_queries = inf if task.is_stochastic else self._window_queries
        self._minimum = self._previous_minimum = inf

    def detect_stall(self, value: float, query_count: int) -> bool:
        """Record `value`, the result of `query_count` more queries. Return whether they end a window in a stall.

        In a stall, the lowest value fell by less than `_MIN_IMPROVEMENT`. The end of a window starts the next one.
        """
        self._minimum = min(self._minimum, value)
        self._remaining_queries -= query_count
        if self._remaining_queries > 0:
            return False
        is_stalled = self._minimum > self._previous_minimum - _MIN_IMPROVEMENT
        self._remaining_queries, self._previous_minimum = self._window_queries, self._minimum
        return is_stalled

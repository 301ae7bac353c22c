"""The query counts of samples, and the limits on them."""

import ctypes
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from attack_client.engine.candidates import MAX_VERIFICATIONS
from attack_client.engine.config import AttackConfig
from attack_client.engine.result import StopReason
from attack_client.engine.verification import get_verification_draw_count
from zoogate.arrays import Ints

_MIN_REFUSALS_TO_STOP = 200
_COUNT_NAMES = ("reserved", "attack", "check", "gradient", "surrogate", "refused")


def compute_check_cost(config: AttackConfig) -> int:
    """Return the cost of the clean check, or of one verification."""
    return get_verification_draw_count(config.model.random)


def compute_max_cost(config: AttackConfig) -> int:
    """Return the most queries that one sample can be charged."""
    check_count = 1 + MAX_VERIFICATIONS + config.check_rounding
    return config.max_queries + config.max_surrogate_queries + check_count * compute_check_cost(config)


class QueryCounts(ctypes.Structure):
    """The queries of one sample. It is a C structure, so that it can also be a row of a NumPy array."""

    _fields_ = tuple((name, ctypes.c_int64) for name in _COUNT_NAMES)

    reserved: int  # Of the key's budget, by the sample queue.
    attack: int  # Sent to the victim by the attack.
    check: int  # The clean check and the verifications.
    gradient: int  # The part of `attack` that computed gradients.
    surrogate: int
    refused: int  # The part of `attack` and `check` that a detector refused.


class _QueryLimits:
    """The limits, written once for a `QueryCounts` with `min`, and for columns of them with `np.minimum`."""

    def __init__(self, config: AttackConfig, minimum: Callable[[Any, Any], Any]) -> None:
        self._config, self._minimum = config, minimum
        self._final_check_cost = (1 + config.check_rounding) * compute_check_cost(config)

    def compute_remaining_queries(self, counts: Any) -> Any:
        """Return the victim queries left within the query cap and the budget, less the cost of the final checks.

        The result is 0 once a detector's refusals have reached the limit of `_is_below_refusal_limit`.
        """
        available = _count_unspent_queries(counts) - self._final_check_cost
        return self._minimum(self._config.max_queries - counts.attack, available) * _is_below_refusal_limit(counts)

    def compute_remaining_surrogate_queries(self, counts: Any) -> Any:
        """Return what the attack may still spend on surrogates, leaving one query of the victim too."""
        available = _count_unspent_queries(counts) - self._final_check_cost - 1
        return self._minimum(self._config.max_surrogate_queries - counts.surrogate, available)


def _count_unspent_queries(counts: Any) -> Any:
    """Return the reserved queries that neither the attack, the checks nor the surrogates have used."""
    return counts.reserved - counts.attack - counts.check - counts.surrogate


def _is_below_refusal_limit(counts: Any) -> Any:
    """Return False once a detector has refused half of the attack's queries, and at least 200 of them."""
    return (counts.refused < _MIN_REFUSALS_TO_STOP) | (2 * counts.refused < counts.attack)


class QueryBudget:
    """The budget of one sample."""

    def __init__(self, config: AttackConfig, reserved_queries: int) -> None:
        """Start one sample's counts at zero, with `reserved_queries` of the key's budget set aside for it."""
        self._config, self._limits = config, _QueryLimits(config, min)
        self.counts = QueryCounts(reserved=reserved_queries)
        self.check_cost = compute_check_cost(config)

    @property
    def remaining_queries(self) -> int:
        """The victim queries that the attack may still make, after reserving those of the final checks."""
        remaining: int = self._limits.compute_remaining_queries(self.counts)
        return remaining

    @property
    def remaining_surrogate_queries(self) -> int:
        """The surrogate queries that the attack may still make."""
        remaining: int = self._limits.compute_remaining_surrogate_queries(self.counts)
        return remaining

    @property
    def can_afford_check(self) -> bool:
        """Whether the reserved queries still cover one clean check or verification."""
        return bool(_count_unspent_queries(self.counts) >= self.check_cost)

    def get_stop_reason(self, cost: int) -> StopReason:
        """Return why `cost` more queries of the victim cannot be made, given that they cannot.

        It is REFUSED at the limit on a detector's refusals, CAP if they exceed the query cap, and otherwise BUDGET.
        """
        if not _is_below_refusal_limit(self.counts):
            return StopReason.REFUSED
        is_at_cap = self._config.max_queries - self.counts.attack < cost
        return StopReason.CAP if is_at_cap else StopReason.BUDGET

    def get_surrogate_stop_reason(self, cost: int) -> StopReason:
        """Return SURROGATE_CAP if `cost` more queries would exceed the surrogates' cap, and otherwise BUDGET."""
        is_at_cap = self._config.max_surrogate_queries - self.counts.surrogate < cost
        return StopReason.SURROGATE_CAP if is_at_cap else StopReason.BUDGET


class BatchBudget:
    """The budgets of a batch as arrays, so that a gradient step needs no loop over its samples.

    It moves the counts of `budgets` into the rows of one table. A change through either view is visible in the other.
    """

    def __init__(self, config: AttackConfig, budgets: Sequence[QueryBudget]) -> None:
        """Move the counts of `budgets` into one array, which each of them then shares with this object."""
        self._limits = _QueryLimits(config, np.minimum)
        table = np.array([np.frombuffer(budget.counts, np.int64) for budget in budgets])
        for budget, row in zip(budgets, table, strict=True):
            budget.counts = QueryCounts.from_buffer(row)
        self.counts = SimpleNamespace(zip(_COUNT_NAMES, table.T, strict=True))

    @property
    def remaining_queries(self) -> Ints:
        """For each sample, the victim queries that the attack may still make."""
        remaining: Ints = self._limits.compute_remaining_queries(self.counts)
        return remaining

    @property
    def remaining_surrogate_queries(self) -> Ints:
        """For each sample, the surrogate queries that the attack may still make."""
        remaining: Ints = self._limits.compute_remaining_surrogate_queries(self.counts)
        return remaining

    def compute_costs(self, positions: Ints, row_cost: int) -> Ints:
        """Return, for every sample of the batch, `row_cost` times the number of its occurrences in `positions`."""
        return row_cost * np.bincount(positions, minlength=len(self.counts.attack))

    def count_victim_queries(self, positions: Ints, row_cost: int, are_gradients: bool) -> None:
        """Add `row_cost` to the attack's count of the sample at each of `positions`, which may repeat."""
        costs = self.compute_costs(positions, row_cost)
        self.counts.attack += costs
        if are_gradients:
            self.counts.gradient += costs

    def count_surrogate_queries(self, positions: Ints, row_cost: int) -> None:
        """Add `row_cost` to the surrogate count of the sample at each of `positions`, which may repeat."""
        self.counts.surrogate += self.compute_costs(positions, row_cost)

"""The named losses, for both NumPy and torch (`xp`). An attacker maximises each. The result has one value per image."""

from collections.abc import Callable
from enum import StrEnum
from math import inf
from typing import Any, cast

from zoogate.arrays import Array, get_array_namespace


class Loss(StrEnum):
    CROSS_ENTROPY = "cross-entropy"
    MARGIN = "margin"
    DLR = "dlr"
    LOG_ODDS = "log-odds"

    def __call__(self, logits: Array, labels: Array, targets: Array | None = None) -> Array:
        """Return this loss for each row of N×classes `logits`. With `targets`, it grows towards the target class."""
        return cast(Array, _FORMULAS[self](get_array_namespace(logits), logits, labels, targets))


def _split_logits(xp: Any, logits: Any, classes: Any) -> tuple[Any, Any]:
    """Return each row's logit for its entry of `classes`, and `logits` with that logit set to -inf."""
    mask = xp.arange(logits.shape[1], device=logits.device) == classes[:, None]
    return xp.where(mask, logits, 0).sum(axis=1), xp.where(mask, -inf, logits)


def _compute_logit_difference(xp: Any, logits: Any, labels: Any, targets: Any, reduce: Callable[..., Any]) -> Any:
    """Return reduce(other logits) − label's logit or, with `targets`, target's logit − reduce(other logits).

    `reduce(xp, logits)` gives one value for each row, in which the label's or target's logit is -inf.
    """
    if targets is None:
        label_logits, other_logits = _split_logits(xp, logits, labels)
        return reduce(xp, other_logits) - label_logits
    target_logits, other_logits = _split_logits(xp, logits, targets)
    return target_logits - reduce(xp, other_logits)


def _compute_max(xp: Any, logits: Any) -> Any:
    """Return the maximum of each row of `logits`. `xp` is the module `numpy` or `torch`."""
    return xp.amax(logits, axis=1)


def _compute_log_sum_exp(xp: Any, logits: Any) -> Any:
    """Return log(sum(exp(row))) for each row of `logits`, without overflow. `xp` is `numpy` or `torch`."""
    max_logits = _compute_max(xp, logits)
    return max_logits + xp.log(xp.exp(logits - max_logits[:, None]).sum(axis=1))


def _compute_margin(xp: Any, logits: Any, labels: Any, targets: Any) -> Any:
    """Return the largest other logit minus the label's or, with `targets`, the target's minus the largest other."""
    return _compute_logit_difference(xp, logits, labels, targets, _compute_max)


def _compute_log_odds(xp: Any, logits: Any, labels: Any, targets: Any) -> Any:
    """Return log((1 − p) / p) for the label's probability p or, with `targets`, log(p / (1 − p)) for the target's."""
    return _compute_logit_difference(xp, logits, labels, targets, _compute_log_sum_exp)


def _compute_cross_entropy(xp: Any, logits: Any, labels: Any, targets: Any) -> Any:
    """Return −log p for the label's softmax probability p or, with `targets`, log p for the target's."""
    log_odds = _compute_log_odds(xp, logits, labels, targets)
    zeros = xp.zeros_like(log_odds)
    return xp.logaddexp(zeros, log_odds) if targets is None else -xp.logaddexp(zeros, -log_odds)


def _compute_dlr(xp: Any, logits: Any, labels: Any, targets: Any) -> Any:
    """Return the difference-of-logits ratio (Croce and Hein 2020), or the margin if there are too few classes."""
    if logits.shape[1] < (3 if targets is None else 4):
        return _compute_margin(xp, logits, labels, targets)
    row_indices = xp.arange(len(logits), device=logits.device)[:, None]
    top_logits = logits[row_indices, xp.argsort(-logits, axis=1)[:, :4]]
    if targets is None:
        return _compute_margin(xp, logits, labels, None) / (top_logits[:, 0] - top_logits[:, 2] + 1e-12)
    difference = _split_logits(xp, logits, targets)[0] - _split_logits(xp, logits, labels)[0]
    return difference / (top_logits[:, 0] - (top_logits[:, 2] + top_logits[:, 3]) / 2 + 1e-12)


_FORMULAS = {
    Loss.CROSS_ENTROPY: _compute_cross_entropy,
    Loss.MARGIN: _compute_margin,
    Loss.DLR: _compute_dlr,
    Loss.LOG_ODDS: _compute_log_odds,
}

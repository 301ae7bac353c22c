"""Scores under an output policy: a missing class is a bound, and a rounded score is an interval."""

from dataclasses import replace

import numpy as np

from attack_client.engine.contract import Task
from attack_client.engine.threat_model import QueryResult
from zoogate.arrays import Floats
from zoogate.losses import Loss
from zoogate.output_policy import OutputPolicy

_FLOAT32_STEP = float(np.finfo(np.float32).eps) / 2  # Of a probability near 1.


def estimate_logits(policy: OutputPolicy, scores: Floats) -> Floats:
    """Return N×classes log-probabilities `scores`, with an estimate for each class that `policy` hides as -inf.

    Those share the remaining probability equally, up to half their upper bound. With none, `scores` itself is returned.
    """
    is_missing = np.isneginf(scores)
    if policy.is_default or not is_missing.any():
        return scores
    upper_bounds = policy.compute_probability_bounds(scores)[1]
    remaining_mass = 1 - np.exp(scores, dtype=np.float64).sum(axis=1, keepdims=True)
    remaining_mass = remaining_mass.clip(min=get_probability_step(policy) / 4)
    estimates = np.minimum(remaining_mass / is_missing.sum(axis=1, keepdims=True).clip(min=1), upper_bounds / 2)
    return np.where(is_missing, np.log(estimates.clip(min=1e-45)), scores).astype(np.float32)


def estimate_result(task: Task, result: QueryResult) -> QueryResult:
    """Return `result` with estimated logits, and their margin. Which points are adversarial does not change."""
    logits = estimate_logits(task.output_policy, result.logits)
    if logits is result.logits:
        return result
    return replace(result, logits=logits, loss=task.criterion.compute_loss(logits, Loss.MARGIN))


def compute_margin_resolution(policy: OutputPolicy, scores: Floats, target: int | None) -> float:
    """Return the smallest change of the margin of `target`, or else of the runner-up, that one row of `scores` shows.

    It is 0 if that class's score is exact, and infinite if the scores leave it no probability.
    """
    if policy.is_default:
        return 0
    probabilities = np.exp(scores, dtype=np.float64)
    other_probability = np.sort(probabilities)[-2] if target is None else probabilities[target]
    if other_probability > 0 and policy.decimals is None:
        return 0
    if target is None:
        other_probability = max(other_probability, 1 - probabilities.max())
    return get_probability_step(policy) / float(other_probability) if other_probability > 0 else np.inf


def compute_top_margin(policy: OutputPolicy, scores: Floats) -> float:
    """Return the top score of one row minus the runner-up's, which is taken at its upper bound if it is missing."""
    if not policy.is_default and np.isfinite(scores).sum() < 2:
        scores = np.log(policy.compute_probability_bounds(scores[None])[1][0].clip(min=1e-45))
    runner_up, top = np.sort(scores)[-2:]
    return float(top - runner_up)


def get_probability_step(policy: OutputPolicy) -> float:
    """Return the smallest difference between two probabilities near 1 that `policy` lets through."""
    return _FLOAT32_STEP if policy.decimals is None else 10.0**-policy.decimals

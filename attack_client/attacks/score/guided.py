"""A score-based attack that takes its search directions from surrogate models."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from attack_client.attacks.components.parameter_types import StepSize
from attack_client.attacks.score.auto_score import auto_score
from attack_client.attacks.score.coarse_scores import CoarseScoreDetector, has_coarse_clean_scores, select_fallback
from attack_client.attacks.score.local_search import (
    search_by_evolution,
    search_by_windows_until_slow,
    start_ball_search,
    supports_windows,
)
from attack_client.attacks.score.objectives import Objective, ScoreManipulationDetector, compute_objectives
from attack_client.attacks.score.partial_scores import estimate_logits, estimate_result
from attack_client.attacks.score.queries import compute_search_loss
from attack_client.attacks.score.regression_search import Scores, ScoreSearch, follow_regression, supports_regression
from attack_client.attacks.spaced.score_search import search_scores_with_spacing
from attack_client.engine.contract import Attack, Search, Step, Surrogates, Task
from attack_client.engine.norms import L2_NORM
from attack_client.engine.threat_model import QueryResult
from zoogate.access import Access
from zoogate.arrays import Floats
from zoogate.settings import Count

_TRANSFER_STEPS = 5
_MAX_CANDIDATE_CLASSES = 3
_JITTER_FRACTION = 0.7  # Of eps.
_REGRESSION_PRIOR_WEIGHT, _EVOLUTION_PRIOR_WEIGHT = 15, 60  # The queries that the surrogates' direction counts for.


class _Transfer(NamedTuple):
    point: Floats
    result: QueryResult  # The victim's.
    velocity: Floats


def guided(task: Task, *, step_size: StepSize = 0.5, patience: Count = 10) -> Search:
    """Try transferred examples, then keep the surrogate gradient steps that raise the loss (Lord et al. 2022).

    `step_size` is a multiple of eps. After `patience` consecutive failed steps, a search of `auto-score` continues.
    A step costs a surrogate one gradient query, and the victim one or two queries. Under L∞ on images over 64 pixels a
    side, textures and random windows precede the steps, while they progress quickly.
    """
    task.set_rejection_fallback(search_scores_with_spacing)
    task.set_stage("guided")
    transfers = []
    for surrogate_indices, weights in _iterate_transfer_objectives(task):
        point, velocity = yield from _create_transfer_example(task, surrogate_indices, weights)
        if point is not task.image:
            result = estimate_result(task, (yield point[None]))
            transfers.append(_Transfer(point, result, velocity))
    if not transfers:  # Every surrogate's gradient is zero.
        return (yield from auto_score(replace(task, surrogate_count=0)))
    if has_coarse_clean_scores(task):
        return select_fallback(task)
    point, result, _ = max(transfers, key=lambda transfer: compute_search_loss(task, transfer.result)[0])
    if supports_windows(task) and not supports_regression(task):
        task.set_stage("windows")
        best = yield from _run_score_search(task, search_by_windows_until_slow(task), point, result)
        if best is None:
            return select_fallback(task)
        point, result = best
        task.set_stage("guided")
    point, result = yield from _follow_surrogate_gradients(task, point, result, step_size, patience)
    search = _search_without_surrogates(task, point, result, transfers[0].velocity)
    yield from _run_score_search(task, search, point, result)
    return select_fallback(task)  # That search has no end, so the scores are coarse.


def _run_score_search(
    task: Task, search: ScoreSearch, point: Floats, result: QueryResult
) -> Step[tuple[Floats, QueryResult] | None]:
    """Query the candidates of `search` until it ends, and return the best point with its result.

    That is `point`, which had `result`, unless a candidate has a higher loss. Return None once the scores are coarse.
    """
    best_loss = compute_search_loss(task, result)[0]
    candidates, detector = next(search), CoarseScoreDetector()
    while True:
        results = estimate_result(task, (yield candidates))
        if detector.detect_coarse_scores(results.loss, results.logits):
            return None
        values = compute_objectives(task, results)
        row = int(values[:, Objective.LOSS].argmax())
        if values[row, Objective.LOSS] > best_loss:
            point, result, best_loss = candidates[row], results[row : row + 1], values[row, Objective.LOSS]
        try:
            candidates = search.send(Scores(values, results.logits))
        except StopIteration:
            return point, result


def _search_without_surrogates(
    task: Task, point: Floats, result: QueryResult, transfer_direction: Floats
) -> ScoreSearch:
    """Continue from `point`, which had `result`, by regression, by windows or by evolution.

    `transfer_direction`, a sum of surrogate gradients, tells the regression which pixels' signs are uncertain. It
    yields candidates to query, receives their scores, and never returns.
    """
    if supports_regression(task):
        task.set_stage("regression")
        normalize = L2_NORM.compute_steepest_direction
        direction = normalize(point - task.image) + normalize(transfer_direction)
        scores = Scores(compute_objectives(task, result), result.logits)
        yield from follow_regression(task, None, point, scores, direction, _REGRESSION_PRIOR_WEIGHT)
    elif supports_windows(task):
        task.set_stage("windows")
        yield from start_ball_search(task, ScoreManipulationDetector(), [point - task.image], uses_regression=False)
    else:
        task.set_stage("evolution")
        yield from search_by_evolution(task, Objective.LOSS, None, point - task.image, _EVOLUTION_PRIOR_WEIGHT)


def _follow_surrogate_gradients(
    task: Task, point: Floats, result: QueryResult, step_size: float, patience: int
) -> Step[tuple[Floats, QueryResult]]:
    """Return the best point of the paper's "gradient first, coimage second" search from `point`, and its result.

    It tries each surrogate's gradient of the loss, and then gradients of random combinations of logits (ODS). A step of
    `step_size` × eps queries one surrogate, and the victim up to twice. It stops after `patience` consecutive failures.
    """
    failure_count = 0
    surrogate_order = task.rng.permutation(task.surrogate_count)
    for _ in range(task.query_budget // 2):  # With the transfers, the surrogates cost at most the victim's budget.
        if failure_count < task.surrogate_count:
            surrogate_index = surrogate_order[failure_count]
            weights = _compute_logit_weights(task, result.logits[0])
        else:
            surrogate_index = task.rng.choice(surrogate_order)
            weights = task.rng.uniform(-1, 1, len(task.clean_logits))
        gradient = yield from task.query_surrogate_gradient(int(surrogate_index), point, weights)
        step = step_size * task.eps * task.norm.compute_steepest_direction(gradient)
        candidates = [task.project(point + step), task.project(point - step)] if step.any() else []
        failure_count += 1
        for candidate in candidates:
            candidate_result = estimate_result(task, (yield candidate[None]))
            if compute_search_loss(task, candidate_result) > compute_search_loss(task, result):
                point, result, failure_count = candidate, candidate_result, 0
                surrogate_order = task.rng.permutation(surrogate_order)
                break
        if failure_count >= patience:
            break
    return point, result


def _iterate_transfer_objectives(task: Task) -> Iterator[tuple[Sequence[int], Floats]]:
    """Yield the surrogates and the logit weights of each transfer attempt, within half of the query budget.

    The ensemble comes first, then each surrogate alone, then the ensemble towards the next most likely classes.
    """
    ensemble = range(task.surrogate_count)
    logits = estimate_logits(task.output_policy, task.clean_logits[None])[0].copy()
    weights = _compute_logit_weights(task, logits)
    attempts = [(ensemble, weights)]
    if task.surrogate_count > 1:
        attempts += [(range(index, index + 1), weights) for index in ensemble]
    if task.criterion.target is None:
        for _ in range(min(_MAX_CANDIDATE_CLASSES, len(logits) - 1) - 1):
            logits[weights.argmax()] = -np.inf
            weights = _compute_logit_weights(task, logits)
            attempts.append((ensemble, weights))
    spent_queries = 0
    for surrogate_indices, weights in attempts:
        cost = _TRANSFER_STEPS * len(surrogate_indices)
        if not spent_queries or spent_queries + cost <= task.query_budget // 2:
            spent_queries += cost
            yield surrogate_indices, weights


def _create_transfer_example(
    task: Task, surrogate_indices: Sequence[int], weights: Floats
) -> Step[tuple[Floats, Floats]]:
    """Return the last point and the velocity of momentum ascent on the surrogates.

    The point is `task.image` itself if their gradients are zero. Each gradient is taken at a randomly jittered point,
    where it is less specific to its surrogate. It queries only the surrogates.
    """
    surrogate_indices = surrogate_indices[: task.query_budget]
    steps = min(max(task.query_budget // (2 * len(surrogate_indices)), 1), _TRANSFER_STEPS)
    point, velocity = task.image, np.zeros_like(task.image)
    for _ in range(steps):
        for index in surrogate_indices:
            direction = task.norm.compute_steepest_direction(task.rng.standard_normal(point.shape, np.float32))
            jittered_point = (point + _JITTER_FRACTION * task.eps * direction).clip(0, 1)
            gradient = yield from task.query_surrogate_gradient(index, jittered_point, weights)
            velocity += L2_NORM.compute_steepest_direction(gradient)
        if not velocity.any():
            break
        point = task.project(point + 2 / steps * task.eps * task.norm.compute_steepest_direction(velocity))
    return point, velocity


def _compute_logit_weights(task: Task, victim_logits: Floats) -> Floats:
    """Return the gradient of the search loss with respect to `victim_logits`, as weights for a surrogate's logits."""
    label, target = task.criterion.label, task.criterion.target
    other_logits = np.nan_to_num(victim_logits)
    other_logits[label if target is None else target] = -np.inf
    weights = np.zeros_like(victim_logits)
    if target is None:
        weights[label] = -1
        weights[other_logits.argmax()] = 1
    else:
        odds = np.exp(other_logits - other_logits.max())
        weights -= odds / odds.sum()
        weights[target] = 1
    return weights


ATTACK = Attack(
    guided,
    Access.SCORES,
    norms=("linf", "l2"),
    queries=lambda _: 5000,
    surrogates=Surrogates.REQUIRED,
    images_per_sample=128,
    revision={"linf": 5, "l2": 4},
    supports_output_policy=True,
)

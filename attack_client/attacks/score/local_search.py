"""The searches on the surface of one ball, which `auto-score` feeds with the scores of its queries."""

from collections import deque
from collections.abc import Generator
from itertools import count
from typing import NamedTuple

import numpy as np

from attack_client.attacks.components.priors import BanditSampler, sample_gray_patterns
from attack_client.attacks.score.evolution import EvolutionStrategy
from attack_client.attacks.score.objectives import Objective, ScoreManipulationDetector
from attack_client.attacks.score.queries import sample_window
from attack_client.attacks.score.regression_search import Scores, ScoreSearch, follow_regression
from attack_client.attacks.score.square import get_window_side
from attack_client.attacks.sparse import SPARSE_NORMS
from attack_client.attacks.sparse.score_search import search_pixels
from attack_client.engine.contract import Task
from attack_client.engine.norms import LINF_NORM
from zoogate.arrays import Floats

_FIRST_WINDOW_AREA = 0.2  # A fraction of the image.
_FLIP_SIGNS, _PAINT_GRAY, _PAINT_COLOR = range(3)  # The ways to change a window.
# The queries that the starting direction counts for, in an evolution strategy and in a regression.
_PRIOR_WEIGHT, _STOCHASTIC_PRIOR_WEIGHT = 10, 90
_LINF_REGRESSION_WEIGHT, _L2_REGRESSION_WEIGHT = 1, 3
# Windows precede a regression while their rate over the last 16 queries would succeed within 150 more.
_RATE_QUERIES, _MAX_PROJECTED_QUERIES, _MAX_WINDOW_QUERIES = 16, 150, 200


class _Iterate(NamedTuple):
    """A point on the ball's surface, the direction that leads to it, and its one row of scores."""

    direction: Floats
    point: Floats
    scores: Scores


def start_ball_search(
    task: Task,
    manipulation: ScoreManipulationDetector,
    patterns: list[Floats] | None,
    uses_regression: bool,
    objective: Objective = Objective.LOSS,
) -> ScoreSearch:
    """Maximize `objective` within eps, from the best of `patterns`, by default four textures.

    It yields candidates and receives their `Scores` until the caller stops it, and records their changes in
    `manipulation`. `uses_regression` needs `objective` to be the loss. Under L∞ the regression starts once windows have
    become slow, since large coherent changes break an easy image sooner than a linear model does.
    """
    if task.norm in SPARSE_NORMS:
        search = search_pixels(task, objective, manipulation, patterns)
        candidates = next(search)
        while True:
            candidates = search.send((yield candidates).values)
    best = yield from _select_start(task, objective, patterns)
    if supports_windows(task):
        best = yield from _search_by_windows(task, objective, manipulation, best, stops_when_slow=uses_regression)
    if uses_regression:
        # Unequal magnitudes let a small probe change the signs of some pixels.
        direction = best.direction * task.rng.standard_exponential(task.image.shape[1:], np.float32)
        weight = _LINF_REGRESSION_WEIGHT if task.norm is LINF_NORM else _L2_REGRESSION_WEIGHT
        yield from follow_regression(task, manipulation, best.point, best.scores, direction, weight)
    else:
        weight = _STOCHASTIC_PRIOR_WEIGHT if task.is_stochastic else _PRIOR_WEIGHT
        yield from search_by_evolution(task, objective, manipulation, best.direction, weight)


def supports_windows(task: Task) -> bool:
    """Return whether `task` suits the search by windows, which needs L∞ and repeatable scores."""
    return task.norm is LINF_NORM and not task.is_stochastic


def search_by_windows_until_slow(task: Task) -> ScoreSearch:
    """Maximize the loss by windows, from the best of four textures, and return once that has become slow."""
    start = yield from _select_start(task, Objective.LOSS, None)
    yield from _search_by_windows(task, Objective.LOSS, ScoreManipulationDetector(), start, stops_when_slow=True)


def _select_start(
    task: Task, objective: Objective, patterns: list[Floats] | None
) -> Generator[Floats, Scores, _Iterate]:
    """Query the point at eps along each of `patterns`, by default four textures. Return the best for `objective`."""
    starts = []
    for pattern in patterns or sample_gray_patterns(task.rng, task.image.shape):
        point = task.step_to_ball_surface(pattern)
        starts.append(_Iterate(pattern, point, (yield point[None])))
    return max(starts, key=lambda start: start.scores.values[0, objective])


def _search_by_windows(
    task: Task, objective: Objective, manipulation: ScoreManipulationDetector, start: _Iterate, stops_when_slow: bool
) -> Generator[Floats, Scores, _Iterate]:
    """Maximize `objective` by changing one random window per query, from the signs of the direction of `start`.

    A window is repainted as in Square, painted gray, or has its signs flipped, which keeps the texture. `manipulation`
    records each change. Only if `stops_when_slow` does it return, with the best point and its ±1 signs.
    """
    rng, shape = task.rng, task.image.shape
    bandit = BanditSampler(rng, arm_count=3, exploration=0.1)
    lower_corner = task.step_to_ball_surface(-np.ones_like(start.direction))
    upper_corner = task.step_to_ball_surface(np.ones_like(start.direction))
    is_raised = start.direction > 0
    best_point, best_scores = np.where(is_raised, upper_corner, lower_corner), start.scores
    recent_gains: deque[float] = deque(maxlen=_RATE_QUERIES)
    for step in count():
        if stops_when_slow and step >= _RATE_QUERIES:
            gap = task.criterion.kappa - best_scores.values.item(0, objective)
            if step == _MAX_WINDOW_QUERIES or gap > _MAX_PROJECTED_QUERIES * sum(recent_gains) / _RATE_QUERIES:
                break
        change = bandit.sample_arm()
        window = sample_window(rng, shape, get_window_side(task, _FIRST_WINDOW_AREA, step))
        if change == _FLIP_SIGNS:
            window_signs = ~is_raised[window]
        else:
            window_signs = rng.random((1 if change == _PAINT_GRAY else shape[0], 1, 1), np.float32) >= 0.5
            if (window_signs == is_raised[window]).all():
                window_signs = ~window_signs
        candidate = best_point.copy()
        candidate[window] = np.where(window_signs, upper_corner[window], lower_corner[window])
        scores = yield candidate[None]
        value_changes = scores.values - best_scores.values
        manipulation.record_changes(value_changes)
        gain = value_changes.item(0, objective)
        bandit.record_reward(change, max(gain, 0))
        recent_gains.append(max(gain, 0))
        if gain > 0:
            is_raised[window], best_point, best_scores = window_signs, candidate, scores
    return _Iterate(np.where(is_raised, 1, np.float32(-1)), best_point, best_scores)


def search_by_evolution(
    task: Task, objective: Objective, manipulation: ScoreManipulationDetector | None, direction: Floats, weight: int
) -> ScoreSearch:
    """Maximize `objective` with an evolution strategy that starts along `direction`, which counts for `weight` queries.

    It yields populations to query, records their values in `manipulation`, and never returns.
    """
    strategy = EvolutionStrategy(task, direction, weight)
    while True:
        values = (yield strategy.sample_population()).values
        if manipulation:
            manipulation.record_changes(values - values.mean(axis=0))
        strategy.update_direction(values[:, objective])

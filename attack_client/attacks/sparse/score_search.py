"""The local search of `auto-score` under L0 and L1: it exchanges the pixels that contribute least."""

from collections.abc import Generator
from itertools import count
from typing import NamedTuple

import numpy as np

from attack_client.attacks.components.priors import BanditSampler
from attack_client.attacks.score.objectives import Objective, ScoreManipulationDetector
from attack_client.attacks.sparse.proposals import sample_corner_colors, sample_neighbors
from attack_client.engine.contract import Task
from zoogate.arrays import Floats, Ints

_ANYWHERE, _NEIGHBOR, _COPY_NEIGHBOR, _RECOLOR = range(4)  # The ways to propose a pixel.
_FIRST_FRACTION, _FRACTION_HALF_LIFE = 0.3, 40  # Of the pixels that a step exchanges, and in steps.
_UNCHANGED_PROBABILITY = 0.35  # Under L1, of each channel of a new pixel.
_RESTART_STEPS = 600  # Without an improvement. A few pixels soon reach a local maximum.
_STOCHASTIC_REFRESH_STEPS = 10  # The best point is queried again, so that a lucky draw does not end the search.


class _Pixels(NamedTuple):
    """The changed pixels, at distinct positions. The last are the first to be exchanged."""

    positions: Ints
    colors: Floats  # C×K.

    def select_pixels(self, indices: Ints) -> _Pixels:
        return _Pixels(self.positions[indices], self.colors[:, indices])


def search_pixels(
    task: Task, objective: Objective, manipulation: ScoreManipulationDetector, patterns: list[Floats] | None
) -> Generator[Floats, Floats]:
    """Run a `LocalSearch` over the changed pixels under L0 or L1, and restart it from random pixels when it stalls.

    It starts from the first perturbation in `patterns`, if any. It yields candidates to query, receives their
    objectives' values, and never returns.
    """
    clean_colors = task.image.reshape(len(task.image), -1)
    if patterns:
        perturbation = patterns[0].reshape(clean_colors.shape)
        positions = np.flatnonzero(perturbation.any(axis=0))
        start = _Pixels(positions, (clean_colors + perturbation)[:, positions].clip(0, 1))
        yield from _improve_pixels(task, objective, manipulation, start)
    while True:
        positions = task.rng.permutation(clean_colors.shape[1])
        start = _Pixels(positions, _sample_colors(task, clean_colors[:, positions]))
        yield from _improve_pixels(task, objective, manipulation, start)


def _improve_pixels(
    task: Task, objective: Objective, manipulation: ScoreManipulationDetector, start: _Pixels
) -> Generator[Floats, Floats]:
    """Maximize `objective` from `start` by exchanging pixels, until it stalls.

    New pixels are put first, so that the last drop out. If that fails, the last were useful, and move to the front.
    Each step yields one candidate to query, and receives its objectives' values.
    """
    bandit = BanditSampler(task.rng, arm_count=4, exploration=0.3)
    point, best_pixels = _paint_pixels(task, start)
    best_values, last_improvement = (yield point[None]), 0
    for step in count():
        size = len(best_pixels.positions)
        if step - last_improvement > _RESTART_STEPS + 10 * size:
            return
        if task.is_stochastic and step % _STOCHASTIC_REFRESH_STEPS == 0:
            best_values = yield _paint_pixels(task, best_pixels)[0][None]
        change = bandit.sample_arm()
        change_count = max(int(size * _FIRST_FRACTION / (1 + step / _FRACTION_HALF_LIFE)), 1)
        point, pixels = _paint_pixels(task, _propose_pixels(task, best_pixels, change, change_count))
        values = yield point[None]
        manipulation.record_changes(values - best_values)
        gain = values.item(0, objective) - best_values.item(0, objective)
        bandit.record_reward(change, max(gain, 0))
        if gain > 0:
            last_improvement = step
        if gain >= 0:
            best_pixels, best_values = pixels, values
        elif change != _RECOLOR:
            best_pixels = best_pixels.select_pixels((np.arange(size) - change_count) % size)


def _propose_pixels(task: Task, pixels: _Pixels, change: int, change_count: int) -> _Pixels:
    """Return up to `change_count` new pixels followed by the other `pixels`, which may together exceed the radius.

    `change` places them `_ANYWHERE`, beside one of `pixels` (`_NEIGHBOR`; `_COPY_NEIGHBOR` in its colour), or on one
    (`_RECOLOR`).
    """
    rng, clean_colors = task.rng, task.image.reshape(len(task.image), -1)
    sources = pixels.select_pixels(rng.integers(len(pixels.positions), size=change_count))
    if change == _ANYWHERE:
        positions = rng.integers(clean_colors.shape[1], size=change_count)
    else:
        positions = sources.positions
        positions = positions if change == _RECOLOR else sample_neighbors(rng, positions, task.image.shape)
    colors = _sample_colors(task, clean_colors[:, positions])
    if change == _COPY_NEIGHBOR:
        is_changed = sources.colors != clean_colors[:, sources.positions]
        colors = np.where(is_changed, sources.colors, clean_colors[:, positions])
    merged = _Pixels(np.concatenate([positions, pixels.positions]), np.concatenate([colors, pixels.colors], axis=1))
    return merged.select_pixels(np.sort(np.unique(merged.positions, return_index=True)[1]))


def _sample_colors(task: Task, clean_colors: Floats) -> Floats:
    """Return random colours of 0s and 1s for the C×K `clean_colors`.

    Under L1 with several channels, each of which has a cost, about a third of the values stay clean.
    """
    colors = sample_corner_colors(task.rng, clean_colors)
    if task.norm.is_discrete or len(colors) == 1:
        return colors
    return np.where(task.rng.random(colors.shape) < _UNCHANGED_PROBABILITY, clean_colors, colors)


def _paint_pixels(task: Task, pixels: _Pixels) -> tuple[Floats, _Pixels]:
    """Return the image with as many of the first `pixels` painted as `task.eps` allows, and the pixels that fitted.

    Under L1, the last may be only partly moved towards its colour.
    """
    point = task.image.copy()
    flat_point = point.reshape(len(point), -1)
    if task.norm.is_discrete:
        pixels = pixels.select_pixels(np.arange(min(int(task.eps), len(pixels.positions))))
        flat_point[:, pixels.positions] = pixels.colors
        return point, pixels
    changes = pixels.colors - flat_point[:, pixels.positions]
    costs = abs(changes).sum(axis=0, dtype=np.float64)
    fractions = ((task.eps - costs.cumsum() + costs) / costs.clip(min=1e-12)).clip(0, 1)
    flat_point[:, pixels.positions] = (flat_point[:, pixels.positions] + fractions * changes).clip(0, 1)
    return point, pixels.select_pixels(np.arange(max(int(np.count_nonzero(fractions)), 1)))

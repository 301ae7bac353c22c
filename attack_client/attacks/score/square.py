"""The Square attack."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from itertools import count
from math import sqrt
from typing import Annotated

import numpy as np

from attack_client.attacks.score.queries import compute_search_loss, sample_window
from attack_client.attacks.sparse.l1_projection import project_onto_l1_box
from attack_client.engine.contract import Attack, Search, Task
from attack_client.engine.norms import L1_NORM, LINF_NORM
from zoogate.access import Access
from zoogate.arrays import Floats
from zoogate.settings import Between

# The paper's schedule: the steps at which the window's area is halved, in a run of 10,000 queries.
_HALVING_STEPS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_MAX_RESAMPLE_COUNT = 20
_L2_AREA_FACTOR, _L1_AREA_FACTOR = 2, 8  # The first window's area, as a multiple of `area`.
# Under L1 a new window gets a multiple of its norm, which the projection takes from the smallest values anywhere. Its
# pattern is the L2 pattern to a power, which sharpens the peaks. Both were tuned on two small CIFAR-10 networks.
_L1_UPSCALING, _L1_PATTERN_EXPONENT = 6, 4

ProposalSampler = Callable[[Floats, int], Floats]  # Maps the best point and a window's side to a candidate.


def square(task: Task, *, area: Annotated[float, Between(1e-6, 1)] = 0.05) -> Search:
    """Random search that changes one square window per step (Andriushchenko et al. 2020).

    `area` is the first window's fraction of the image (the paper's p); for L2 it is doubled, and for L1
    multiplied by 8. Costs one query per step.
    """
    if task.norm is LINF_NORM:
        best_point, sample_proposal = _initialize_linf_search(task)
    elif task.norm is L1_NORM:
        best_point, sample_proposal = _initialize_l1_search(task)
        area *= _L1_AREA_FACTOR
    else:
        best_point, sample_proposal = _initialize_l2_search(task)
        area *= _L2_AREA_FACTOR
    result = yield best_point[None]
    best_loss = compute_search_loss(task, result)[0]
    for step in count():
        candidate = sample_proposal(best_point, get_window_side(task, area, step))
        result = yield candidate[None]
        loss = compute_search_loss(task, result)[0]
        if loss > best_loss:
            best_point, best_loss = candidate, loss
    return None


def get_window_side(task: Task, initial_area: float, step: int) -> int:
    """Return the side in pixels of the window at `step`, whose area starts at `initial_area`, a fraction of the image.

    The area is halved at each of the paper's `_HALVING_STEPS`, rescaled to the query budget.
    """
    _, height, width = task.image.shape
    area = initial_area / 2 ** bisect_left(_HALVING_STEPS, step * 10_000 // task.query_budget)
    return int(min(max(round(sqrt(area * height * width)), 1), height, width))


def _initialize_linf_search(task: Task) -> tuple[Floats, ProposalSampler]:
    """Return random vertical stripes, and the sampler that sets a window to +eps or -eps in each channel."""
    rng = task.rng
    channels, _, width = task.image.shape
    lower_bound, upper_bound = task.project(task.image - 1), task.project(task.image + 1)

    def sample_proposal(best_point: Floats, side: int) -> Floats:
        """Return a copy of `best_point` with a random window of `side` pixels set to +eps or -eps in each channel."""
        for _ in range(_MAX_RESAMPLE_COUNT):
            window = sample_window(rng, best_point.shape, side)
            values = np.where(rng.random((channels, 1, 1)) < 0.5, lower_bound[window], upper_bound[window])
            if (values != best_point[window]).any():
                break
        candidate = best_point.copy()
        candidate[window] = values
        return candidate

    stripes = np.where(rng.random((channels, 1, width)) < 0.5, lower_bound, upper_bound)
    return stripes, sample_proposal


def _initialize_l2_search(task: Task) -> tuple[Floats, ProposalSampler]:
    """Return a tiling of the paper's pattern, and the sampler that moves one window's squared norm to another."""
    rng, image = task.rng, task.image
    channels, height, width = image.shape

    def sample_pattern(side: int) -> Floats:
        """Return C×`side`×`side`: the paper's pattern, transposed at random, with a random sign in each channel."""
        signs = np.where(rng.random((channels, 1, 1)) < 0.5, np.float32(-1), np.float32(1))
        pattern = _get_l2_pattern(side)
        return np.asarray(signs * (pattern if rng.random() < 0.5 else pattern.T))

    def sample_proposal(best_point: Floats, side: int) -> Floats:
        """Return `best_point` with the squared norm of one random window of about `side` pixels moved to another."""
        side = min(max(side | 1, 3), height, width)  # The pattern needs an odd side.
        perturbation = best_point - image
        destination = sample_window(rng, image.shape, side)
        source = sample_window(rng, image.shape, side)
        unused_energy = max(task.eps**2 - float(np.vdot(perturbation, perturbation)), 0) / channels
        direction = _normalize_channels(sample_pattern(side) + _normalize_channels(perturbation[destination]))
        source_energy = _compute_channel_energy(perturbation[source])
        perturbation[source] = 0
        energy = source_energy + _compute_channel_energy(perturbation[destination]) + unused_energy
        perturbation[destination] = direction * np.sqrt(energy)
        return task.step_to_ball_surface(perturbation)

    tiling = np.zeros_like(image)
    tile_side = max(min(height, width) // 5, 1)
    for top in range(height % tile_side // 2, height - tile_side + 1, tile_side):
        for left in range(width % tile_side // 2, width - tile_side + 1, tile_side):
            tiling[:, top : top + tile_side, left : left + tile_side] = sample_pattern(tile_side)
    return task.step_to_ball_surface(tiling), sample_proposal


def _initialize_l1_search(task: Task) -> tuple[Floats, ProposalSampler]:
    """Return sparse noise, and the sampler that moves one window's L1 norm to another (Croce and Hein 2021)."""
    rng, image = task.rng, task.image
    channels, height, width = image.shape

    def project_point(perturbation: Floats) -> Floats:
        """Return the image plus `perturbation`, projected onto the L1 ball and [0,1]."""
        point: Floats = image + project_onto_l1_box(perturbation, image, task.eps)
        return point.clip(0, 1)

    def sample_proposal(best_point: Floats, side: int) -> Floats:
        """Return `best_point` with the L1 norm of one random window of about `side` pixels moved to another."""
        side = min(max(side | 1, 3), height, width)
        perturbation = best_point - image
        destination, source = sample_window(rng, image.shape, side), sample_window(rng, image.shape, side)
        pattern = _get_l1_pattern(side) if rng.random() < 0.5 else _get_l1_pattern(side).T
        signs = np.where(rng.random((channels, 1, 1)) < 0.5, np.float32(-1), np.float32(1))
        previous_values = perturbation[destination]
        direction = signs * pattern / channels + previous_values / (abs(previous_values).sum() + 1e-12)
        perturbation[source] = perturbation[destination] = 0
        # The window gets at least one value's range, since most windows of a sparse perturbation are empty.
        free_norm = max(task.eps - float(abs(perturbation).sum()), min(task.eps, 1))
        perturbation[destination] = _L1_UPSCALING * free_norm * direction / (abs(direction).sum() + 1e-12)
        return project_point(perturbation)

    return project_point(rng.standard_normal(image.shape, np.float32) * task.eps), sample_proposal


def _compute_channel_energy(values: Floats) -> Floats:
    """Return the squared L2 norm of each channel, as C×1×1."""
    energy: Floats = np.square(values).sum(axis=(1, 2), keepdims=True)
    return energy


def _normalize_channels(values: Floats) -> Floats:
    """Scale each channel of `values` to an L2 norm of 1."""
    return values / (np.sqrt(_compute_channel_energy(values)) + np.float32(1e-12))


@cache
def _get_l2_pattern(side: int) -> Floats:
    """Return the paper's η, with unit norm: a positive peak above a negative one.

    Ring k around the centre of a peak has the height sum(1/(j+1)² for j ≥ k).
    """

    def create_peak(row_count: int) -> Floats:
        """Return a `row_count`×`side` peak of concentric square rings, with unit norm."""
        rings = np.maximum.outer(abs(np.arange(row_count) - row_count // 2), abs(np.arange(side) - side // 2))
        heights = np.cumsum(1 / np.arange(side // 2 + 1, 0, -1) ** 2)[::-1][rings]
        return np.asarray(heights / max(float(np.linalg.norm(heights)), 1e-12), np.float32)

    pattern: Floats = np.concatenate([create_peak(side // 2), -create_peak(side - side // 2)])
    return pattern / float(np.linalg.norm(pattern))


@cache
def _get_l1_pattern(side: int) -> Floats:
    """Return the L2 pattern with sharper peaks, and an L1 norm of 1."""
    l2_pattern = _get_l2_pattern(side)
    pattern: Floats = np.sign(l2_pattern) * abs(l2_pattern) ** _L1_PATTERN_EXPONENT
    return pattern / float(abs(pattern).sum())


ATTACK = Attack(square, Access.SCORES, norms=("linf", "l2", "l1"), queries=lambda _: 5000, revision={"l1": 2})

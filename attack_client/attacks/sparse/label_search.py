"""The search of `auto-label` under L0 and L1: it restores changed pixels, and moves those that it cannot restore."""

from math import ceil

import numpy as np

from attack_client.attacks.decision.boundary_search import bisect_to_boundary, query_is_adversarial
from attack_client.attacks.sparse.proposals import sample_corner_colors, sample_neighbors
from attack_client.engine.contract import Search, Step, Task
from attack_client.engine.norms import L0_NORM
from zoogate.arrays import Floats, Ints

_NOISE_TRIALS = 30  # Of random pixels, each trial with fewer than the best start so far.
_ADDED_FRACTION = 0.3  # Of the changed pixels, in one move.
_L1_PRECISION = 0.02
_FIRST_GROUP_COUNT = 4


def search_sparse_labels(task: Task, start: Floats) -> Search:
    """Prune the adversarial `start`. Then repeatedly add pixels beside the rest, and prune the older ones first.

    Under L1 it minimizes the pixel count too, and shrinks copies of its points onto the decision boundary. It queries
    the victim once per candidate. Under L0 on a deterministic model it returns at one pixel.
    """
    point = yield from _find_sparse_start(task, start)
    point, is_new = (yield from _prune_pixels(task, point, point)), True
    while not (task.norm.is_discrete and _count_pixels(task, point) <= 1 and not task.is_stochastic):
        if is_new and not task.norm.is_discrete:
            sparser = yield from _restore_groups(task, point, np.flatnonzero(point != task.image), 1)
            yield from bisect_to_boundary(task, sparser, _L1_PRECISION)
        extended, is_new = _add_pixels(task, point), False
        if (yield from query_is_adversarial(extended)):
            pruned = yield from _prune_pixels(task, extended, point)
            # An equal count is accepted, so that the search drifts to where a pixel can be restored.
            if _count_pixels(task, pruned) <= _count_pixels(task, point):
                point, is_new = pruned, bool((pruned != point).any())
    return None


def _count_pixels(task: Task, point: Floats) -> float:
    """Return the number of pixels in which `point` differs from the clean image."""
    return float(L0_NORM.compute_norm(point - task.image).item())


def _find_sparse_start(task: Task, start: Floats) -> Step[Floats]:
    """Return an adversarial point with few pixels: of `start`, with its changes saturated, or of random colours.

    Each candidate queries the victim once.
    """
    image, rng = task.image, task.rng
    saturated = np.where(start == image, image, start > image)
    point = saturated if (yield from query_is_adversarial(saturated)) else start
    size = _count_pixels(task, point)
    for _ in range(_NOISE_TRIALS):
        is_changed = rng.permutation(image[0].size).reshape(image.shape[1:]) < size * rng.uniform(0.2, 0.8)
        candidate = np.where(is_changed, sample_corner_colors(rng, image), image)
        if (yield from query_is_adversarial(candidate)):
            point, size = candidate, float(is_changed.sum())
    return point


def _add_pixels(task: Task, point: Floats) -> Floats:
    """Return `point` with more changed pixels, most of them beside a changed one and some in its colour."""
    rng, clean_colors = task.rng, task.image.reshape(len(point), -1)
    colors = point.reshape(clean_colors.shape).copy()
    changed = np.flatnonzero((colors != clean_colors).any(axis=0))
    added_count = 1 + rng.integers(1 + ceil(_ADDED_FRACTION * len(changed)))
    # Only a stochastic model can make the clean image adversarial.
    sources = rng.choice(changed if changed.size else colors.shape[1], added_count)
    is_near, is_copied = rng.random((2, added_count)) < [[0.85], [0.5]]
    anywhere = rng.integers(colors.shape[1], size=added_count)
    positions = np.where(is_near, sample_neighbors(rng, sources, point.shape), anywhere)
    new_colors = sample_corner_colors(rng, clean_colors[:, positions])
    colors[:, positions] = np.where(is_copied, colors[:, sources].round(), new_colors)
    return colors.reshape(point.shape)


def _prune_pixels(task: Task, point: Floats, older_point: Floats) -> Step[Floats]:
    """Return the adversarial `point` with its unneeded pixels restored, trying those changed in `older_point` first.

    It queries the victim once for each group of pixels that it tries to restore.
    """
    is_changed, is_older = (point != task.image).any(axis=0), (older_point != task.image).any(axis=0)
    for mask in (is_changed & is_older, is_changed & ~is_older):
        point = yield from _restore_groups(task, point, np.flatnonzero(mask), len(point))
    return point


def _restore_groups(task: Task, point: Floats, indices: Ints, channels: int) -> Step[Floats]:
    """Restore every group of `indices` without which `point` stays adversarial, in ever smaller groups.

    `indices` are of pixels with that many `channels`, or of single values if it is 1. Groups are contiguous, since
    neighbouring pixels tend to matter together. Each group queries the victim once. Return the last adversarial point.
    """
    clean_values, group_size = task.image.reshape(channels, -1), ceil(len(indices) / _FIRST_GROUP_COUNT)
    while len(indices):
        groups = np.array_split(np.roll(indices, task.rng.integers(len(indices))), ceil(len(indices) / group_size))
        needed_groups = [indices[:0]]
        for group_index in task.rng.permutation(len(groups)):
            candidate, group = point.copy(), groups[group_index]
            candidate.reshape(channels, -1)[:, group] = clean_values[:, group]
            if (candidate != task.image).any() and (yield from query_is_adversarial(candidate)):
                point = candidate
            else:
                needed_groups.append(group)
        if group_size == 1:
            break
        indices = np.sort(np.concatenate(needed_groups))
        group_size = max(min(group_size // 2, len(indices) // _FIRST_GROUP_COUNT), 1)
    return point

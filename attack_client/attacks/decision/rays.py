"""RayS, with the pairwise comparisons of ADBA."""

from collections.abc import Iterator
from itertools import batched, islice

import numpy as np

from attack_client.attacks.decision.boundary_search import bisect_to_boundary, query_is_adversarial
from attack_client.engine.contract import Attack, Search, Step, Task
from attack_client.engine.result import StopReason
from zoogate.access import Access
from zoogate.arrays import Floats
from zoogate.settings import Count

Block = slice | tuple[slice, ...]  # A slice of the flattened image, or one slice per axis.

_MAX_START_QUERIES = 100
# ADBA's fitted distribution of a direction's boundary radius, as a fraction of the best radius. Not normalized.
_RADIUS_FRACTIONS = np.linspace(0, 1, 1001)
_RADIUS_CDF = np.cumsum(0.0313 / (1.134 - _RADIUS_FRACTIONS) ** 3.066 + 0.168)


def rays(task: Task, *, rounds: Count = 8) -> Search:
    """Flip ever smaller blocks of a sign direction (Chen and Gu 2020), comparing two at a time (Wang et al. 2024).

    A pair of flips costs 2 queries, and up to 2 × `rounds` more if both are adversarial at the best radius.
    """
    signs = np.ones_like(task.image)
    for block in islice(iterate_flat_blocks(signs.size), _MAX_START_QUERIES):
        start = _get_ray_point(task, signs, radius=1)
        if (yield from query_is_adversarial(start)):
            boundary_point = yield from bisect_to_boundary(task, start, 0.01)
            radius = task.norm.compute_norm(boundary_point - task.image).item()
            return (yield from run_block_flips(task, signs, radius, iterate_flat_blocks(signs.size), rounds))
        signs = _flip_block(signs, block)
    return StopReason.NO_START


def run_block_flips(task: Task, signs: Floats, radius: float, blocks: Iterator[Block], rounds: int) -> Search:
    """Improve `signs`, which is adversarial at `radius`, by keeping the better flip of each pair of `blocks`.

    It queries the victim twice per pair, and up to 2 × `rounds` more times to break a tie.
    """
    for block_pair in batched(blocks, 2, strict=True):
        directions = np.stack([_flip_block(signs, block) for block in block_pair])
        best_index, radius = yield from _compare_directions(task, directions, radius, rounds)
        if best_index is not None:
            signs = directions[best_index]
    return None


def _compare_directions(task: Task, directions: Floats, radius: float, rounds: int) -> Step[tuple[int | None, float]]:
    """Return the index of the better of two directions, and a radius at which it is adversarial.

    The index is None if neither is adversarial at `radius`. It queries the victim along both at `radius`, and at up to
    `rounds` smaller radii while they tie.
    """
    lower_fraction, upper_fraction, fraction = 0.0, 1.0, 1.0
    for _ in range(1 + rounds):
        result = yield _get_ray_point(task, directions, fraction * radius)
        is_first_adversarial, is_second_adversarial = result.adversarial.tolist()
        if is_first_adversarial != is_second_adversarial:
            return int(is_second_adversarial), fraction * radius
        if is_first_adversarial:
            upper_fraction = fraction
        elif fraction == 1:
            return None, radius
        else:
            lower_fraction = fraction
        fraction = _compute_conditional_median(lower_fraction, upper_fraction)
    return 0, upper_fraction * radius


def _compute_conditional_median(lower_fraction: float, upper_fraction: float) -> float:
    """Return the median of ADBA's distribution between the bounds, where a query most likely separates a pair."""
    cdf_bounds = np.interp([lower_fraction, upper_fraction], _RADIUS_FRACTIONS, _RADIUS_CDF)
    return float(np.interp(cdf_bounds.mean(), _RADIUS_CDF, _RADIUS_FRACTIONS))


def iterate_flat_blocks(size: int) -> Iterator[Block]:
    """Yield the halves of `size` values, then the quarters, and so on down to single values; then repeat."""
    while True:
        for level in range(1, (size - 1).bit_length() + 1):
            yield from split_axis(size, level)


def split_axis(size: int, level: int) -> Iterator[slice]:
    """Return 2**`level` near-equal slices of an axis of `size`, or single indices if it has fewer."""
    part_count = min(2**level, size)
    return (slice(size * part // part_count, size * (part + 1) // part_count) for part in range(part_count))


def _flip_block(signs: Floats, block: Block) -> Floats:
    """Return a copy of `signs` with `block` negated."""
    flipped = signs.copy()
    view = flipped.reshape(-1) if isinstance(block, slice) else flipped
    view[block] *= -1
    return flipped


def _get_ray_point(task: Task, signs: Floats, radius: float) -> Floats:
    """Return the image plus `radius` × `signs`, clipped to [0,1]. `signs` may be a batch."""
    return np.clip(task.image + radius * signs, 0, 1)


ATTACK = Attack(rays, Access.LABEL, norms=("linf",), queries=lambda _: 10_000, finds_smallest=True, targeted=False)

"""The Sparse-RS attack under L0."""

from bisect import bisect_left
from itertools import count
from typing import Annotated

import numpy as np

from attack_client.attacks.score.queries import compute_search_loss
from attack_client.engine.contract import Attack, Search, Task
from attack_client.engine.norms import L0_NORM
from zoogate.access import Access
from zoogate.arrays import Floats, Ints
from zoogate.settings import Between

# The paper's schedule: the fraction is divided by each divisor up to its step, in a run of 10,000 queries.
_SCHEDULE_STEPS = (50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_DIVISORS = (2, 4, 5, 6, 8, 10, 12, 15, 20)


def sparse_rs(task: Task, *, fraction: Annotated[float, Between(1e-6, 2)] = 0.8) -> Search:
    """Random search over eps pixels with colours at the corners of the colour cube (Croce et al. 2022).

    Each step moves some of the pixels to new positions with new colours. `fraction` (the paper's α) sets how many: half
    of it at first, and a twentieth at the end. Costs one query per step.
    """
    rng, channels = task.rng, len(task.image)
    pixel_count, size = int(L0_NORM.compute_diameter(task.image.shape)), int(task.eps)

    def paint_pixels(positions: Ints, colors: Floats) -> Floats:
        """Return the image, 1×C×H×W, with the C×eps `colors` at the first eps of the flat `positions`."""
        point = task.image.copy()
        point.reshape(channels, -1)[:, positions[:size]] = colors
        return point[None]

    best_positions = rng.permutation(pixel_count)  # The first `size` are changed.
    best_colors = rng.random((channels, size), np.float32).round()
    best_loss = compute_search_loss(task, (yield paint_pixels(best_positions, best_colors)))[0]
    for step in count():
        divisor = _DIVISORS[bisect_left(_SCHEDULE_STEPS, step * 10_000 // task.query_budget)]
        moved = rng.choice(size, max(int(fraction / divisor * size), 1), replace=False)
        positions, colors = best_positions.copy(), best_colors.copy()
        colors[:, moved] = rng.random((channels, len(moved)), np.float32).round()
        moved = moved[: pixel_count - size]
        free = size + rng.choice(pixel_count - size, len(moved), replace=False)
        positions[moved], positions[free] = best_positions[free], best_positions[moved]
        loss = compute_search_loss(task, (yield paint_pixels(positions, colors)))[0]
        if loss >= best_loss:
            best_positions, best_colors, best_loss = positions, colors, loss
    return None


ATTACK = Attack(sparse_rs, Access.SCORES, norms=("l0",), queries=lambda _: 10_000)

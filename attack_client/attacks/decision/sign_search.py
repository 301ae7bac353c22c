"""The untargeted L∞ search of `auto-label`, which chooses between block flips and a gradient estimate."""

from collections.abc import Iterator
from itertools import chain, product
from math import inf

import numpy as np

from attack_client.attacks.components.relay import relay_queries
from attack_client.attacks.decision.posterior_tracking import track_posterior_mean
from attack_client.attacks.decision.rays import Block, iterate_flat_blocks, rays, run_block_flips, split_axis
from attack_client.engine.contract import Search, Step, Task
from attack_client.engine.norms import LINF_NORM
from attack_client.engine.threat_model import QueryResult
from zoogate.arrays import Floats

# These were tuned on `cnn_a_pgd_linf2`, `resnet2b_pgd_linf2`, `resnet20_natural`, a small natural CNN and two
# MNIST models.
_COMPARISON_ROUNDS = 8
_SCREENING_QUERIES, _COARSE_QUERIES = 40, 100
_MAX_COMPETITIVE_RATIO = 1.5  # Of the coarse flips' radius to the texture's.
_COARSE_COSINE, _TEXTURE_COSINE = 0.3, 0.1  # Of each starting direction with the gradient.
_MAX_SATURATED_FRACTION = 0.5  # Of values at 0 or 1, where clipping distorts the probes of a gradient estimate.
_MIN_WINDOW_QUERIES, _MIN_IMPROVEMENT = 250, 0.02  # The gradient estimate ends after a window with less improvement.


class _BestPerturbation:
    """The smallest adversarial perturbation of one search."""

    def __init__(self, image: Floats) -> None:
        self._image = image
        self.perturbation, self.radius, self.query_count = np.zeros_like(image), inf, 0

    def record_queries(self, points: Floats, result: QueryResult) -> None:
        """Count `points`, and keep the last adversarial one if it is the nearest. Both searches put that one last."""
        self.query_count += len(points)
        if result.adversarial.any():
            perturbation = points[np.flatnonzero(result.adversarial)[-1]] - self._image
            radius = LINF_NORM.compute_norm(perturbation).item()
            if 0 < radius <= self.radius:
                self.perturbation, self.radius = perturbation, radius


def search_signs(task: Task, signs: Floats, radius: float) -> Search:
    """Shrink the L∞ distance from the ±1 pattern `signs`, adversarial at `radius`, until the driver stops it.

    If flips of coarse blocks are competitive, the model is sensitive to smooth changes, which a gradient estimate finds
    in fewer queries than finer flips. Quantized queries need it too, as one flip seldom gains a whole level. Flips of
    blocks and of grey tiles continue from the best direction.
    """
    best = _BestPerturbation(task.image)
    is_competitive = yield from _flip_coarse_blocks(task, best, radius)
    cosine, prior_gradients = _COARSE_COSINE, []
    if radius <= best.radius:
        best.perturbation, best.radius = radius * signs, radius
        cosine, prior_gradients = _TEXTURE_COSINE, [signs]
    is_saturated = np.isin(task.image, (0, 1)).mean() > _MAX_SATURATED_FRACTION
    if task.quantization_step or (is_competitive and not is_saturated):
        search = track_posterior_mean(task, best.perturbation, best.radius, cosine, prior_gradients)
        yield from _track_until_stalled(search, best)
    signs = np.where(best.perturbation > 0, 1, np.float32(-1))
    blocks = chain.from_iterable(zip(_iterate_tiles(signs.shape), iterate_flat_blocks(signs.size), strict=True))
    return (yield from run_block_flips(task, signs, best.radius, blocks, _COMPARISON_ROUNDS))


def _flip_coarse_blocks(task: Task, best: _BestPerturbation, texture_radius: float) -> Step[bool]:
    """Run about 40 to 100 queries of `rays` into `best`. Return whether its radius is below 1.5 × `texture_radius`."""
    competitive_radius = _MAX_COMPETITIVE_RATIO * texture_radius

    def detect_end(points: Floats, result: QueryResult) -> bool | None:
        """Record the query in `best`. Return True at the query limit of the coarse flips, and otherwise None."""
        best.record_queries(points, result)
        max_queries = _COARSE_QUERIES if best.radius < competitive_radius else _SCREENING_QUERIES
        return best.query_count >= max_queries or None

    yield from relay_queries(rays(task), detect_end)
    return best.radius < competitive_radius


def _track_until_stalled(search: Search, best: _BestPerturbation) -> Step[None]:
    """Run `search`, recording its queries in `best`, until a window of them shrinks the radius by less than 2%.

    The first window has 250 queries, and each later one as many as `best` has counted before it.
    """
    window_end, previous_radius = best.query_count + _MIN_WINDOW_QUERIES, best.radius

    def detect_stall(points: Floats, result: QueryResult) -> bool | None:
        """Record the query in `best`. Return True if it ends a window without enough progress, and otherwise None."""
        nonlocal window_end, previous_radius
        best.record_queries(points, result)
        if best.query_count < window_end:
            return None
        is_stalled = best.radius > (1 - _MIN_IMPROVEMENT) * previous_radius
        window_end, previous_radius = 2 * best.query_count, best.radius
        return is_stalled or None

    yield from relay_queries(search, detect_stall)


def _iterate_tiles(shape: tuple[int, ...]) -> Iterator[Block]:
    """Yield ever smaller tiles that span all channels, and then start again."""
    _, height, width = shape
    while True:
        for level in range(1, (max(height, width) - 1).bit_length() + 1):
            yield from product([slice(None)], split_axis(height, level), split_axis(width, level))

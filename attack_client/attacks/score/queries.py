"""The subroutines of score-based attacks: the loss, batched queries, and gradient estimation."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from attack_client.engine.contract import Step, Task
from attack_client.engine.threat_model import QueryResult
from zoogate.arrays import Bools, Floats
from zoogate.losses import Loss


def compute_search_loss(task: Task, result: QueryResult) -> Floats:
    """Return the loss to maximize: the margin or, with a target, the log-odds, to which every other class matters."""
    if task.criterion.target is None:
        return result.loss
    return task.criterion.compute_loss(result.logits, Loss.LOG_ODDS)


def query_margins(task: Task, point_count: int, create_points: Callable[[slice], Floats]) -> Step[Floats]:
    """Query the victim at `point_count` points, and return their margins; the lowest finite one for a non-finite one.

    `create_points(rows)` returns the points of the slice `rows`, one batch at a time to bound memory.
    """
    batch_margins = []
    for start in range(0, point_count, task.max_batch_size):
        result = yield create_points(slice(start, min(start + task.max_batch_size, point_count)))
        batch_margins.append(result.loss)
    margins = np.concatenate(batch_margins)
    return fill_invalid_losses(margins, np.isfinite(margins))


def fill_invalid_losses(losses: Floats, is_valid: Bools) -> Floats:
    """Replace the loss of each query that had no usable output with the lowest valid loss, or 0 if there is none."""
    if is_valid.all():
        return losses
    return np.where(is_valid, losses, losses[is_valid].min() if is_valid.any() else 0)


def estimate_gradient(
    task: Task, point: Floats, sample_directions: Callable[..., Floats], sample_count: int, sigma: float
) -> Step[Floats]:
    """Return the margin's gradient at `point`, estimated by antithetic sampling with `sample_count` queries.

    `sample_directions(*shape)` draws the directions, and `sigma` scales them.
    """
    sigma = max(sigma, task.quantization_step)
    pair_count, max_pairs_per_query = sample_count // 2, max(task.max_batch_size // 2, 1)
    gradient = np.zeros_like(point)
    for start in range(0, pair_count, max_pairs_per_query):
        directions = sample_directions(min(max_pairs_per_query, pair_count - start), *point.shape)
        result = yield np.concatenate([point + sigma * directions, point - sigma * directions]).clip(0, 1)
        forward_margins, backward_margins = np.split(result.loss, 2)
        with np.errstate(invalid="ignore"):  # A query without a usable output has the margin -inf.
            differences = np.nan_to_num(forward_margins - backward_margins, posinf=0, neginf=0)
        gradient += np.tensordot(differences, directions, 1)
    return gradient / (sample_count * sigma)


def sample_window(rng: Generator, shape: tuple[int, ...], side: int) -> tuple[slice, slice, slice]:
    """Return the index of a uniformly placed `side`×`side` window over all channels of an image of `shape`."""
    top = int(rng.random() * (shape[1] - side + 1))
    left = int(rng.random() * (shape[2] - side + 1))
    return np.s_[:, top : top + side, left : left + side]

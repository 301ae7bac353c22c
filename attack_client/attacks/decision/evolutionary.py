"""The Evolutionary attack."""

from math import exp, sqrt

import numpy as np
from numpy.random import Generator

from attack_client.attacks.components.parameter_types import Fraction, SideLength
from attack_client.attacks.components.priors import get_grid_shape
from attack_client.attacks.decision.boundary_search import (
    bisect_to_boundary,
    compute_l2_length,
    find_starting_point,
    query_is_adversarial,
)
from attack_client.engine.contract import Attack, Search, Task
from attack_client.engine.resizing import resize_images
from attack_client.engine.result import StopReason
from zoogate.access import Access
from zoogate.arrays import Floats

_PATH_DECAY = 0.99  # The paper's 1 - c_c.
_COVARIANCE_RATE = 0.001  # The paper's c_cov.
_ADAPTATION_INTERVAL = 30  # The queries between two applications of the 1/5th success rule.


def evolutionary(task: Task, *, sigma: Fraction = 0.03, pull: Fraction = 0.01, side: SideLength = 64) -> Search:
    """A (1+1) evolution strategy with a diagonal covariance matrix (Dong et al. 2019).

    `sigma` is the length of a mutation, and `pull` the initial step towards the clean image (the paper's μ), as
    fractions of the distance. Mutations are drawn on a grid of at most `side`. Costs one query per step.
    """
    image = task.image
    point = yield from find_starting_point(task)
    if point is None:
        return StopReason.NO_START
    point = yield from bisect_to_boundary(task, point, 0.01)
    grid_shape = get_grid_shape(image, side)
    evolution_path: Floats = np.zeros(grid_shape, np.float32).ravel()
    variances = np.ones_like(evolution_path)
    while True:
        success_count = 0
        for _ in range(_ADAPTATION_INTERVAL):
            mutation = _sample_sparse_mutation(task.rng, variances)
            step = resize_images(mutation.reshape(grid_shape), *image.shape[1:])
            perturbation = point - image
            distance = compute_l2_length(perturbation)
            perturbation += step * (sigma * distance / max(1 - pull, 1e-7) / compute_l2_length(step))
            perturbation *= (1 - pull) * distance / compute_l2_length(perturbation)
            candidate = (image + perturbation).clip(0, 1)
            if (yield from query_is_adversarial(candidate)):
                point = candidate
                success_count += 1
                evolution_path = _PATH_DECAY * evolution_path + sqrt(1 - _PATH_DECAY**2) * mutation
                variances = (1 - _COVARIANCE_RATE) * variances + _COVARIANCE_RATE * evolution_path**2 + 1e-12
        pull *= exp(success_count / _ADAPTATION_INTERVAL - 1 / 5)
        pull = min(max(pull, 1e-7), 0.5)


def _sample_sparse_mutation(rng: Generator, variances: Floats) -> Floats:
    """Return Gaussian noise on a twentieth of the coordinates, which are selected in proportion to `variances`."""
    coordinate_count = max(variances.size // 20, 1)
    # The smallest of exponential variates with these rates are a weighted sample without replacement.
    keys = rng.standard_exponential(variances.size) / variances
    coordinates = np.argpartition(keys, coordinate_count - 1)[:coordinate_count]
    mutation = np.zeros_like(variances)
    mutation[coordinates] = np.sqrt(variances[coordinates]) * rng.standard_normal(coordinate_count)
    return mutation


ATTACK = Attack(evolutionary, Access.LABEL, norms=("l2",), queries=lambda _: 20_000, finds_smallest=True)

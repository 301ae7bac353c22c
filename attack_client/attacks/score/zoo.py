"""Zeroth-order optimization (ZOO)."""

from functools import partial

import numpy as np

from attack_client.attacks.components.optimizers import Adam
from attack_client.attacks.components.parameter_types import Positive, SampleCount, SideLength
from attack_client.attacks.components.priors import get_grid_shape
from attack_client.attacks.decision.boundary_search import query_is_adversarial
from attack_client.attacks.score.queries import query_margins
from attack_client.engine.contract import Attack, Search, Task
from attack_client.engine.resizing import resize_backward, resize_images
from zoogate.access import Access
from zoogate.arrays import Floats, Ints

_MAX_CONSTANT, _MAX_RATE = 1e10, 0.5


def zoo(
    task: Task,
    *,
    coordinates: SampleCount = 128,
    probe: Positive = 1e-3,
    rate: Positive = 0.015,
    constant: Positive = 10.0,
    side: SideLength = 32,
) -> Search:
    """Minimize C&W's objective by finite differences and coordinate-wise Adam (Chen et al. 2017).

    The perturbation is a grid of at most `side`, and `probe` is the finite-difference step. Until the first success,
    the penalty's `constant` and the learning `rate` grow fourfold per pass over the grid. Each later crossing of the
    boundary lowers them, which replaces the paper's binary search. An iteration costs 2 × `coordinates` + 1 queries.
    """
    image = task.image
    grid_shape = get_grid_shape(image, side)
    probe = max(probe, 2 * task.quantization_step)
    perturbation, adam = np.zeros(grid_shape, np.float32), Adam()
    is_adversarial = has_succeeded = False

    def decode_points(perturbations: Floats) -> Floats:
        """Upsample `perturbations` from the grid, add them to the image, and clip to [0,1]."""
        points: Floats = np.clip(image + resize_images(perturbations, *image.shape[1:]), 0, 1)
        return points

    def create_probes(selected_coordinates: Ints, rows: slice) -> Floats:
        """Return those `rows` of the finite-difference probes, as images.

        Row 2i adds `probe` to the i-th selected coordinate, and row 2i + 1 subtracts it.
        """
        row_indices = np.arange(rows.start, rows.stop)
        signs = 1 - 2 * (row_indices % 2)
        perturbations = np.tile(perturbation.ravel(), (len(row_indices), 1))
        perturbations[np.arange(len(row_indices)), selected_coordinates[row_indices // 2]] += probe * signs
        return decode_points(perturbations.reshape(-1, *grid_shape))

    while True:
        selected_coordinates = task.rng.permutation(perturbation.size)[:coordinates]
        gradient = 2 * resize_backward(decode_points(perturbation) - image, *grid_shape[1:])
        if is_adversarial:  # The penalty is flat here, so the gradient of every coordinate is known without a query.
            mask = np.ones_like(perturbation)
        else:
            probe_count = 2 * len(selected_coordinates)
            margins = yield from query_margins(task, probe_count, partial(create_probes, selected_coordinates))
            gradient.flat[selected_coordinates] -= constant * (margins[::2] - margins[1::2]) / (2 * probe)
            mask = np.zeros_like(perturbation)
            mask.flat[selected_coordinates] = 1
        perturbation -= rate * adam.compute_update(gradient, mask)

        was_adversarial = is_adversarial
        is_adversarial = yield from query_is_adversarial(decode_points(perturbation))
        has_succeeded = has_succeeded or is_adversarial
        if not has_succeeded:
            growth = 4 ** (len(selected_coordinates) / perturbation.size)
            constant, rate = min(growth * constant, _MAX_CONSTANT), min(growth * rate, _MAX_RATE)
        elif is_adversarial and not was_adversarial:
            constant, rate = 0.8 * constant, 0.9 * rate
        elif not is_adversarial and not was_adversarial:
            constant = min(1.1 * constant, _MAX_CONSTANT)


ATTACK = Attack(zoo, Access.SCORES, norms=("l2",), queries=lambda _: 20_000, finds_smallest=True)

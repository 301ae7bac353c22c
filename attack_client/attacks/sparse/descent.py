"""Projected gradient ascent under L0 or L1, in a ball that follows the decision boundary inwards."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attack_client.attacks.components.schedules import compute_cosine_decay
from attack_client.attacks.gradient.apgd import ObjectiveFunction
from attack_client.attacks.gradient.candidate_classes import compute_inner_products
from attack_client.attacks.sparse.projection import project_sparsely
from attack_client.engine.gradient_contract import GradientTask
from attack_client.engine.norms import LINF_NORM, add_tolerance

_FIRST_TOLERANCE, _LAST_TOLERANCE = 0.03, 0.002  # How far below the nearest example an L1 radius lies, relatively.
_OVERSHOOT = 1.002
# Of smoothed gradients: the largest change of a pixel, and the least weight of a new one in their running mean.
_SMOOTHING_NOISE, _SMOOTHING_WEIGHT = 0.4, 0.3
_MIN_RADIUS_FACTOR, _MAX_RADIUS_FACTOR = 0.5, 1.5  # Of one step.


class Schedule(NamedTuple):
    steps: int
    first_step_size: float  # The change of the value with the largest gradient, before the projection.
    last_step_size: float
    momentum: float  # The fraction of what the projection removed that the next step restores.
    noise_scale: float = 0  # Of a random factor on each pixel's gradient.
    is_smoothed: bool = False  # Whether steps follow gradients at noisy points, which doubles their cost.


class DescentState:
    """The best of each row so far. It is changed in place, since a run ends inside a query when no row is active."""

    def __init__(self, perturbations: Tensor, sizes: Tensor) -> None:
        """Start from `perturbations` and their `sizes`, with every best margin at −∞."""
        # Of the nearest example or, until there is one, the last iterate.
        self.perturbations = perturbations
        self.sizes = sizes  # N×1×1×1. Infinite without an example.
        self.margins = torch.full_like(sizes, -torch.inf)  # The highest within the task's radius, minus kappa.


def descend_to_boundary(
    task: GradientTask, objective: ObjectiveFunction, state: DescentState, schedule: Schedule, stays_in_ball: bool
) -> None:
    """Maximize `objective`, a margin, from `state`, and keep each row's smallest adversarial perturbation in `state`.

    Each step costs one gradient, or two if smoothed. It projects onto the radius of the linearized boundary: below the
    nearest example, but not below a finite `task.eps`. With `stays_in_ball`, it is not above that either.
    """
    norm, images = task.norm, task.images
    min_radii = task.eps.nan_to_num(posinf=0).clip(min=1 if norm.is_discrete else 0)
    max_radii = task.eps if stays_in_ball else torch.full_like(task.eps, torch.inf)
    ends_at_one_pixel = norm.is_discrete and not task.is_stochastic and bool(task.eps.isinf().all())
    perturbations = unprojected = state.perturbations
    smoothed_gradients = torch.zeros_like(images)
    for step in range(schedule.steps):
        values, gradients = objective(images + perturbations)
        margins = (values - task.kappa).nan_to_num(-1, neginf=-1).view(-1, 1, 1, 1)
        gradients = gradients.nan_to_num(0, 0, 0)
        sizes = norm.compute_norm(perturbations)
        is_nearer = (margins > 0) & (sizes < state.sizes)
        state.perturbations = perturbations.where(is_nearer | state.sizes.isinf(), state.perturbations)
        state.sizes = sizes.where(is_nearer, state.sizes)
        state.margins = state.margins.maximum(margins).where(sizes <= add_tolerance(task.eps), state.margins)
        if ends_at_one_pixel:
            task.control.deactivate_rows(state.sizes <= 1)

        decay = compute_cosine_decay(1, 0, step, schedule.steps)
        factors = 1 - margins / compute_inner_products(gradients, perturbations).clip(min=1e-12)
        radii = sizes * factors.clip(_MIN_RADIUS_FACTOR, _MAX_RADIUS_FACTOR)
        if norm.is_discrete:
            radii = radii.ceil().minimum(state.sizes - 1)
        else:
            radii = (radii * _OVERSHOOT).minimum(state.sizes * (1 - _LAST_TOLERANCE - _FIRST_TOLERANCE * decay))

        if schedule.is_smoothed:
            noisy_points = (images + perturbations).add_(_sample_pixel_noise(task), alpha=_SMOOTHING_NOISE).clip_(0, 1)
            noisy_gradients = objective(noisy_points)[1].nan_to_num(0, 0, 0)
            smoothed_gradients = smoothed_gradients.lerp(noisy_gradients, max(_SMOOTHING_WEIGHT, 1 / (step + 1)))
            gradients = gradients.lerp(smoothed_gradients, decay**0.5)
        directions = gradients / LINF_NORM.compute_norm(gradients).clip(min=1e-30)
        if schedule.noise_scale:
            directions *= 1 + schedule.noise_scale * decay * _sample_pixel_noise(task)
        step_size = schedule.last_step_size + (schedule.first_step_size - schedule.last_step_size) * decay
        unprojected = perturbations.lerp(unprojected, schedule.momentum).add_(directions, alpha=step_size)
        perturbations = project_sparsely(norm, unprojected, images, radii.clip(min_radii, max_radii))


def _sample_pixel_noise(task: GradientTask) -> Tensor:
    """Return N×1×H×W uniform noise in [-1,1]."""
    noise = np.stack([rng.random((1, *task.images.shape[2:]), np.float32) for rng in task.rngs])
    return torch.from_numpy(2 * noise - 1).to(task.images.device)

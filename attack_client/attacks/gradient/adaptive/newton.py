"""A minimum-norm search by Newton's method, which converges in a few steps where the model is nearly linear."""

from typing import NamedTuple

import torch
from torch import Tensor

from attack_client.attacks.components.schedules import compute_cosine_decay
from attack_client.attacks.gradient.candidate_classes import CandidateClasses, compute_inner_products
from attack_client.engine.gradient_contract import GradientTask
from attack_client.engine.norms import project_to_feasible_set

# For each round: its steps, and how many times as far as the nearest class a class may then seem, and stay.
_ROUNDS = ((1, 1.4), (3, 1.15), (5, 1.03), (5, 1), (4, 1), (6, 1))
# After this many steps, an image ends once its nearest example is within this relative distance of the estimate.
_MIN_STEPS, _CONVERGENCE_TOLERANCE = 14, 0.005
_MAX_GAP_RATIO = 4  # A class whose clean gap is more than this many times the smallest is left out.
_MOMENTUM, _OVERSHOOT = 0.3, 2e-4
# The rotation, a multiple of the radius, falls on a cosine over these steps.
_FIRST_ROTATION, _LAST_ROTATION, _ROTATION_STEPS = 2, 0.03, 11
_FIRST_GROWTH_STEP = 8  # From here on, the overshoot doubles until the point is adversarial.


class BoundaryEstimate(NamedTuple):
    """N×1×1×1 distances to each image's nearest decision boundary."""

    initial: Tensor  # By the gradients at the clean image.
    final: Tensor


def approach_boundaries(task: GradientTask) -> BoundaryEstimate:
    """Estimate each image's distance to its nearest decision boundary by Newton steps towards its candidate classes.

    A step rotates a class's perturbation towards its gradient, and rescales it onto the linearized boundary.
    """
    candidates, norm = CandidateClasses.from_task(task), task.norm
    gaps = task.kappa - candidates.clean_differences
    rows, columns = (gaps <= _MAX_GAP_RATIO * gaps.amin(dim=1, keepdim=True)).nonzero().T
    perturbations = velocity = torch.zeros_like(task.images)[rows]
    distances, first_step = torch.full_like(gaps, torch.inf), 0
    estimates: list[Tensor] = []
    for step_count, max_distance_ratio in _ROUNDS:
        if first_step >= _MIN_STEPS:
            is_open = task.oracle.get_nearest_distances() > (1 + _CONVERGENCE_TOLERANCE) * estimates[-1]
            rows, columns, perturbations, velocity = _select_rows(
                is_open.flatten()[rows], rows, columns, perturbations, velocity
            )
            if not len(rows):
                break
        with task.control.enter_stage("newton", rows) as stage_task:
            images, objective = stage_task.images, candidates.create_objective(stage_task, rows, columns)
            overshoot = torch.full_like(stage_task.eps, _OVERSHOOT)
            for step in range(first_step, first_step + step_count):
                differences, gradients = objective(images + perturbations)
                residuals = (differences - task.kappa).view(-1, 1, 1, 1)
                velocity = _MOMENTUM * velocity + gradients
                if step:
                    radii = norm.compute_norm(perturbations)
                else:
                    radii = -residuals / norm.dual.compute_norm(gradients).clip(min=1e-12)
                rotation_size = compute_cosine_decay(
                    _FIRST_ROTATION, _LAST_ROTATION, min(step, _ROTATION_STEPS), _ROTATION_STEPS
                )
                rotation = rotation_size * radii * norm.compute_steepest_direction(velocity)
                points = project_to_feasible_set(norm, images + perturbations + rotation, images, radii)
                rotated = points - images
                derivatives = compute_inner_products(gradients, rotated * ((points > 0) & (points < 1)))
                rotated_residuals = residuals + compute_inner_products(gradients, rotated - perturbations)
                scales = (1 - rotated_residuals / derivatives.clip(min=1e-12)).nan_to_num(1).clip(0.5, 2)
                overshoot = (2 * overshoot).where((residuals <= 0) & (step >= _FIRST_GROWTH_STEP), _OVERSHOOT)
                perturbations = (images + rotated * (scales + overshoot)).nan_to_num(0).clip(0, 1) - images
            norms = norm.compute_norm(perturbations).flatten()
            distances[rows] = torch.inf
            distances[rows, columns] = norms.where(norms > 0, torch.inf)
            retained = (norms > 0) & (norms <= max_distance_ratio * distances.amin(dim=1)[rows])
            rows, columns, perturbations, velocity = _select_rows(retained, rows, columns, perturbations, velocity)
        first_step += step_count
        estimates.append(distances.amin(dim=1).view(-1, 1, 1, 1))
    return BoundaryEstimate(estimates[0], estimates[-1])


def _select_rows(mask: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Return the rows in `mask` of each of `tensors`."""
    return [tensor[mask] for tensor in tensors]

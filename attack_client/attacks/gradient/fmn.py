"""The fast minimum-norm attack (FMN)."""

from math import sqrt

import torch

from attack_client.attacks.components.parameter_types import Fraction, Positive
from attack_client.attacks.components.schedules import compute_cosine_decay
from attack_client.engine.contract import Attack
from attack_client.engine.gradient_contract import GradientTask
from attack_client.engine.norms import L2_NORM, LINF_NORM, project_to_feasible_set
from zoogate.access import Access
from zoogate.losses import Loss
from zoogate.settings import Count


def fmn(task: GradientTask, *, steps: Count = 100, rate: Positive = 1.0, gamma: Fraction = 0.05) -> None:
    """Maximize the margin in a ball that shrinks after a success and grows after a failure (Pintor et al. 2021).

    `rate` is the L2 length of the first step; for L∞ it is multiplied by √(C·H·W) / 5. `gamma` is the initial relative
    change of the radius. Both decay with a cosine schedule. Costs one gradient query per step. It takes `steps` steps.
    """
    norm, shape = task.norm, task.images.shape[1:]
    initial_step_size = rate * (sqrt(shape.numel()) / 5 if norm is LINF_NORM else 1)
    points = task.images
    radius = torch.zeros_like(task.eps)
    best_distance = torch.full_like(task.eps, torch.inf)
    for step in range(steps):
        logits, gradient = task.oracle.query_gradient(points, Loss.MARGIN)
        if not task.has_approximate_gradients:  # A row with an exact gradient of zero would never move again.
            task.control.deactivate_rows(~gradient.flatten(1).any(dim=1))
        margin = task.compute_margin_minus_kappa(logits)
        is_adversarial = margin > 0
        distance = norm.compute_norm(points - task.images)
        best_distance = distance.minimum(best_distance).where(is_adversarial, best_distance)

        # The eps-step. Until the first success, the radius jumps to the linearized decision boundary.
        radius_change = compute_cosine_decay(gamma, 0.001, step, steps)
        boundary_distance = radius + margin.abs() / norm.dual.compute_norm(gradient).clip(min=1e-12)
        larger_radius = (1.01 * boundary_distance).where(best_distance.isinf(), radius * (1 + radius_change))
        smaller_radius = (radius * (1 - radius_change)).minimum(best_distance)
        radius = smaller_radius.where(is_adversarial, larger_radius).clip(max=norm.compute_diameter(shape))

        # The delta-step.
        step_size = compute_cosine_decay(initial_step_size, initial_step_size / 100, step, steps)
        points = points + step_size * L2_NORM.compute_steepest_direction(gradient)
        points = project_to_feasible_set(norm, points.clip(0, 1), task.images, radius)


ATTACK = Attack(
    fmn, Access.GRADIENT, norms=("linf", "l2", "l1"), queries=lambda settings: settings["steps"], finds_smallest=True
)

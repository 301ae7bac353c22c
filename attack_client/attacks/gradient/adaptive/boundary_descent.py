"""A local minimum-norm search from the nearest example, for decision boundaries too curved for Newton's method."""

import torch

from attack_client.attacks.components.schedules import compute_cosine_decay
from attack_client.engine.gradient_contract import GradientTask
from attack_client.engine.norms import project_to_feasible_set
from zoogate.losses import Loss

# All were tuned on DeiT-Tiny under L2, on the first 26 ImageNet images.
_STEPS, _MOMENTUM = 40, 0.6
_FIRST_STEP_SIZE, _LAST_STEP_SIZE = 0.4, 0.03  # In radii.
_FIRST_RADIUS_CHANGE, _LAST_RADIUS_CHANGE = 0.15, 0.003  # Relative.


def descend_along_boundary(task: GradientTask) -> None:
    """Maximize the margin from each row's nearest example, in a ball that shrinks after a success and otherwise grows.

    Every row must have an example. It costs `_STEPS` gradient queries. Unlike in `fmn`, steps are relative to the
    radius, so they suit any distance. They follow a mean of normalized gradients, which a steep one cannot dominate.
    """
    norm, images = task.norm, task.images
    points, radii = task.oracle.get_nearest_examples(), task.oracle.get_nearest_distances()
    velocity = torch.zeros_like(images)
    for step in range(_STEPS):
        logits, gradients = task.oracle.query_gradient(points, Loss.MARGIN)
        task.control.deactivate_rows(~gradients.flatten(1).any(dim=1))
        radius_change = compute_cosine_decay(_FIRST_RADIUS_CHANGE, _LAST_RADIUS_CHANGE, step, _STEPS - 1)
        is_adversarial = task.compute_margin_minus_kappa(logits) > 0
        radii = radii * torch.where(is_adversarial, 1 - radius_change, 1 + radius_change)
        velocity = velocity.mul_(_MOMENTUM).addcdiv_(gradients, norm.dual.compute_norm(gradients).clip(min=1e-30))
        step_size = compute_cosine_decay(_FIRST_STEP_SIZE, _LAST_STEP_SIZE, step, _STEPS - 1)
        points = points.addcmul(norm.compute_steepest_direction(velocity), radii, value=step_size)
        points = project_to_feasible_set(norm, points, images, radii)

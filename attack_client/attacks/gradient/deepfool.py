"""DeepFool."""

import torch

from attack_client.attacks.components.parameter_types import Fraction
from attack_client.attacks.gradient.line_search import BISECTION_STEPS, refine_by_bisection
from attack_client.engine.contract import Attack
from attack_client.engine.gradient_contract import GradientTask
from zoogate.access import Access
from zoogate.settings import Count

_MIN_LOGIT_GAP = 1e-4  # Without it, the steps would shrink with the gap, and never cross the boundary.


def deepfool(task: GradientTask, *, steps: Count = 50, overshoot: Fraction = 0.02, rivals: Count = 9) -> None:
    """Step to the nearest linearized decision boundary until the label changes (Moosavi-Dezfooli et al. 2016).

    Each of at most `steps` steps costs one gradient query for each of the `rivals` most likely wrong classes, and one
    forward query. `overshoot` is the fraction by which it goes beyond the boundary; a final bisection removes it.
    """
    # The rows that the stage deactivates are active again in the bisection.
    with task.control.enter_stage("", torch.ones_like(task.labels, dtype=torch.bool)) as stage:
        _cross_boundary(stage, steps, overshoot, rivals)
    refine_by_bisection(task)


def _cross_boundary(task: GradientTask, steps: int, overshoot: float, class_count: int) -> None:
    """Take up to `steps` DeepFool steps, each to the nearest linearized boundary of `class_count` wrong classes.

    The perturbation is scaled by 1 + `overshoot`. A row is deactivated once it is adversarial, or has zero gradients.
    """
    norm = task.norm
    difference_weights = task.get_logit_difference_weights(task.get_candidate_classes(class_count))
    rows = torch.arange(len(task.images), device=task.images.device)
    max_distance = norm.compute_diameter(task.images.shape[1:])
    points, perturbation = task.images, torch.zeros_like(task.images)
    for _ in range(steps):
        logits, normals = task.oracle.query_jacobian(points, difference_weights)
        task.control.deactivate_rows(~normals.flatten(1).any(dim=1))

        # The distance to the hyperplane of class k is |f_k - f_label| / ||w_k - w_label|| in the dual norm.
        logit_differences = (difference_weights * logits[:, None]).sum(dim=2)
        gaps = (task.kappa - logit_differences).clip(min=0) + _MIN_LOGIT_GAP
        distances = (gaps / norm.dual.compute_norm(normals).flatten(1)).nan_to_num(torch.inf)
        distance, nearest_class = distances.min(dim=1)

        step_length = distance.clip(max=max_distance).view(-1, 1, 1, 1)
        perturbation = perturbation + step_length * norm.compute_steepest_direction(normals[rows, nearest_class])
        points = (task.images + (1 + overshoot) * perturbation).clip(0, 1)
        task.control.deactivate_rows(task.compute_margin_minus_kappa(task.oracle.query_logits(points)) > 0)


ATTACK = Attack(
    deepfool,
    Access.GRADIENT,
    norms=("l2", "linf"),
    queries=lambda settings: settings["steps"] * (settings["rivals"] + 1) + BISECTION_STEPS,
    finds_smallest=True,
    targeted=False,
)

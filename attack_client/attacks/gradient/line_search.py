"""The final line search of the minimum-norm attacks that overshoot the decision boundary."""

import torch

from attack_client.engine.gradient_contract import GradientTask

BISECTION_STEPS = 10


def refine_by_bisection(task: GradientTask) -> None:
    """Bisect the segment from each image to its nearest adversarial example. The driver keeps the nearest success.

    It costs `BISECTION_STEPS` queries for each row with an example, and deactivates the other rows.
    """
    distances = task.oracle.get_nearest_distances()
    examples = task.oracle.get_nearest_examples()
    task.control.deactivate_rows(distances.isinf())
    lower_fraction, upper_fraction = torch.zeros_like(distances), torch.ones_like(distances)
    for _ in range(BISECTION_STEPS):
        fraction = (lower_fraction + upper_fraction) / 2
        logits = task.oracle.query_logits(task.images + fraction * (examples - task.images))
        is_adversarial = task.compute_margin_minus_kappa(logits) > 0
        lower_fraction = lower_fraction.where(is_adversarial, fraction)
        upper_fraction = fraction.where(is_adversarial, upper_fraction)

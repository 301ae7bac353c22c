"""The σ-zero attack, on whole pixels."""

import torch

from attack_client.attacks.components.parameter_types import Fraction, Positive
from attack_client.attacks.components.schedules import compute_cosine_decay
from attack_client.engine.contract import Attack
from attack_client.engine.gradient_contract import GradientTask
from attack_client.engine.norms import LINF_NORM
from zoogate.access import Access
from zoogate.losses import Loss
from zoogate.settings import Count

_THRESHOLD_RATE = 0.01  # The change of the threshold in one step, relative to the step size.
_FIRST_MOMENT_DECAY, _SECOND_MOMENT_DECAY = 0.9, 0.999


def sigma_zero(
    task: GradientTask, *, steps: Count = 1000, rate: Positive = 1.0, sigma: Positive = 0.001, threshold: Fraction = 0.3
) -> None:
    """Adam on the margin and a smooth pixel count, with a threshold that erases small changes (Cinà et al. 2025).

    The paper counts values; here the count and the threshold apply to the mean square of a pixel's channels. `rate` is
    the first step size, `sigma` the smoothing of the count, and `threshold` the initial one, which rises while a point
    is adversarial and falls otherwise. Costs one gradient query per step. It takes `steps` steps.
    """
    images = task.images
    perturbations, first_moments, second_moments = (torch.zeros_like(images) for _ in range(3))
    thresholds = torch.full_like(task.eps, threshold)
    for step in range(steps):
        logits, gradients = task.oracle.query_gradient(images + perturbations, Loss.MARGIN)
        if not (step or task.has_approximate_gradients):  # A row with an exact gradient of zero would never move.
            task.control.deactivate_rows(~gradients.flatten(1).any(dim=1))
        is_adversarial = task.compute_margin_minus_kappa(logits) > 0
        energies = perturbations.square().mean(dim=1, keepdim=True)
        count_gradients = perturbations * (2 * sigma / images[0].numel() / (energies + sigma).square())
        directions = gradients * ~is_adversarial - count_gradients
        directions /= LINF_NORM.compute_norm(directions).clip(min=1e-12)

        first_moments.lerp_(directions, 1 - _FIRST_MOMENT_DECAY)
        second_moments.lerp_(directions.square(), 1 - _SECOND_MOMENT_DECAY)
        scales = (second_moments / (1 - _SECOND_MOMENT_DECAY ** (step + 1))).sqrt_().add_(1e-8)
        step_size = compute_cosine_decay(rate, rate / 10, step, steps)
        perturbations.addcdiv_(first_moments, scales, value=step_size / (1 - _FIRST_MOMENT_DECAY ** (step + 1)))
        perturbations = (images + perturbations).clip_(0, 1).sub_(images)

        thresholds = (thresholds + _THRESHOLD_RATE * step_size * (2 * is_adversarial - 1)).clip(0, 1)
        perturbations *= perturbations.square().mean(dim=1, keepdim=True) >= thresholds.square()


ATTACK = Attack(
    sigma_zero, Access.GRADIENT, norms=("l0",), queries=lambda settings: settings["steps"], finds_smallest=True
)

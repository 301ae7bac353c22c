"""TRADES."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from model_training.inner_attacks import create_feasible_set, maximize_objective, use_eval_mode
from model_training.recipes.contract import Epsilon, Norm, Recipe, Schedule, TrainingStep, Weight
from zoogate.settings import Count


def compute_loss(
    step: TrainingStep, *, eps: Epsilon = 0.031, norm: Norm = Norm.LINF, steps: Count = 10, beta: Weight = 6.0
) -> Tensor:
    """The clean cross-entropy, plus beta times the maximum KL divergence in the ball (Zhang et al. 2019).

    The ball has the radius `eps` in `norm`, and the maximum is searched in `steps` steps. A larger `beta` trades clean
    accuracy for robustness.
    """
    feasible_set = create_feasible_set(step.images, norm, eps)
    with use_eval_mode(step.network), torch.no_grad():
        objective = partial(_compute_kl_divergence, step.compute_logits(step.images))
    # At the clean image, the gradient of the divergence is zero.
    start = feasible_set.project(step.images + 0.001 * torch.randn_like(step.images))
    adversarial_images = maximize_objective(step.network, objective, feasible_set, start, steps, min(2.26 / steps, 1))
    clean_logits = step.compute_logits(step.images)
    clean_loss = cross_entropy(clean_logits, step.labels)
    divergence = _compute_kl_divergence(clean_logits, step.compute_logits(adversarial_images))
    return clean_loss + beta * divergence.mean()


def _compute_kl_divergence(clean_logits: Tensor, adversarial_logits: Tensor) -> Tensor:
    """Return KL(clean ‖ adversarial) between the softmax outputs, for each image."""
    probabilities = clean_logits.softmax(dim=1)
    return (probabilities * (clean_logits.log_softmax(dim=1) - adversarial_logits.log_softmax(dim=1))).sum(dim=1)


# The gradient near the image is the difference of two nearly equal outputs, which bf16 would round away.
RECIPE = Recipe(compute_loss, Schedule(76, milestones=(75 / 76,)), requires_float32=True)

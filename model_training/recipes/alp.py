"""Adversarial logit pairing."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from model_training.inner_attacks import run_pgd, sample_random_targets
from model_training.recipes.contract import Epsilon, Norm, Recipe, Schedule, TrainingStep, Weight
from zoogate.settings import Count


def compute_loss(step: TrainingStep, *, eps: Epsilon = 16 / 255, steps: Count = 10, pairing: Weight = 0.25) -> Tensor:
    """Targeted adversarial training, plus the squared distance to the clean logits (Kannan et al. 2018).

    PGD takes `steps` steps towards random targets, in the L∞ ball of radius `eps`. `pairing` weighs the squared
    distance.
    """
    targets = sample_random_targets(step.labels, step.class_count)
    adversarial_logits = step.compute_logits(
        run_pgd(step.network, step.images, step.labels, Norm.LINF, eps, steps, targets)
    )
    pairing_loss = (adversarial_logits - step.compute_logits(step.images)).square().sum(dim=1).mean()
    return cross_entropy(adversarial_logits, step.labels) + pairing * pairing_loss


RECIPE = Recipe(compute_loss, Schedule(100))

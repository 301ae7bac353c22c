"""Adversarial training."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from model_training.inner_attacks import run_pgd
from model_training.recipes.contract import Epsilon, Norm, Recipe, Schedule, TrainingStep
from zoogate.settings import Count


def compute_loss(step: TrainingStep, *, eps: Epsilon = 8 / 255, norm: Norm = Norm.LINF, steps: Count = 10) -> Tensor:
    """The cross-entropy at PGD's last iterate (Madry et al. 2018). steps=1 is fast adversarial training.

    PGD takes `steps` steps in the ball of radius `eps` in `norm`.
    """
    adversarial_images = run_pgd(step.network, step.images, step.labels, norm, eps, steps)
    return cross_entropy(step.compute_logits(adversarial_images), step.labels)


RECIPE = Recipe(compute_loss, Schedule(205))

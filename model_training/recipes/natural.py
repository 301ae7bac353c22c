"""Standard training, without a defense."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from model_training.recipes.contract import Metric, Recipe, Schedule, TrainingStep


def compute_loss(step: TrainingStep) -> Tensor:
    """The cross-entropy of the clean images: the baseline (He et al. 2016)."""
    return cross_entropy(step.compute_logits(step.images), step.labels)


RECIPE = Recipe(compute_loss, Schedule(164, weight_decay=1e-4), Metric.CLEAN)

"""Training under Gaussian noise, for randomized smoothing."""

from torch import Tensor

from model_training.recipes import natural
from model_training.recipes.contract import Metric, Recipe, Schedule, TrainingStep, Weight
from model_training.recipes.rse import add_input_noise
from zoogate.settings import format_setting_pairs


def compute_loss(step: TrainingStep, *, sigma: Weight = 0.25) -> Tensor:
    """The cross-entropy of noisy images: trains the base classifier of the `smooth` defense (Cohen et al. 2019).

    `sigma` is the noise's standard deviation. The recipe's network adds the noise, not this function.
    """
    return natural.compute_loss(step)


RECIPE = Recipe(
    compute_loss,
    Schedule(90, milestones=(1 / 3, 2 / 3), weight_decay=1e-4, batch_size=256),
    Metric.CLEAN,
    add_noise=lambda network, settings: add_input_noise(network, settings["sigma"]),
    format_defense=lambda settings: f"smooth:{format_setting_pairs(settings)}",
)

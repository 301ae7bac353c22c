"""Random self-ensemble."""

import torch
from torch import Tensor, nn

from model_training.recipes import natural
from model_training.recipes.contract import Metric, Recipe, Schedule, Settings, TrainingStep, Weight
from zoogate.errors import InvalidInput
from zoogate.settings import format_setting_pairs


def compute_loss(step: TrainingStep, *, input_sigma: Weight = 0.2, sigma: Weight = 0.1) -> Tensor:
    """The cross-entropy, with Gaussian noise before each convolution (Liu et al. 2018).

    The noise's standard deviation is `input_sigma` before the first convolution, and `sigma` before the others. The
    recipe's network adds it, not this function.
    """
    return natural.compute_loss(step)


def add_input_noise(layer: nn.Module, sigma: float) -> None:
    """Register a hook that adds Gaussian noise with the standard deviation `sigma` to each input of `layer`.

    The noise is added in evaluation mode too.
    """
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] + sigma * torch.randn_like(inputs[0]))


def _add_noise(network: nn.Module, settings: Settings) -> None:
    """Add noise before each convolution: `input_sigma` before the first, and `sigma` before the others.

    Raise InvalidInput if `network` has no convolution.
    """
    convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    if not convolutions:
        raise InvalidInput(
            "rse adds noise before each convolution, and the architecture has none.",
            code="unsupported_architecture",
            parameter="--arch",
            hint="Use a convolutional one.",
        )
    for layer in convolutions:
        add_input_noise(layer, settings["input_sigma" if layer is convolutions[0] else "sigma"])


RECIPE = Recipe(
    compute_loss,
    Schedule(200, milestones=(0.4, 0.7, 0.9), weight_decay=5e-4),
    Metric.CLEAN,
    add_noise=_add_noise,
    format_defense=lambda settings: f"rse:{format_setting_pairs(settings)}",
)

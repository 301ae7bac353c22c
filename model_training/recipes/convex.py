"""Certified training."""

from typing import Annotated

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from model_training.recipes.contract import (
    Epsilon,
    Metric,
    NetworkFactory,
    Norm,
    Recipe,
    Schedule,
    Settings,
    TrainingStep,
)
from model_training.relaxation import compute_margin_bounds, require_supported_network
from zoogate.model_card import ModelCard
from zoogate.settings import Between

_RAMP_FRACTION = 1 / 3


def compute_loss(
    step: TrainingStep,
    *,
    eps: Epsilon = 2 / 255,
    norm: Norm = Norm.LINF,
    projections: Annotated[int, Between(0, 1000)] = 50,
) -> Tensor:
    """The cross-entropy of the worst-case logits that the convex relaxation allows (Wong and Kolter 2018).

    `eps` is the radius in `norm`, and ramps up over the first third of the training. `projections` is the number of
    random projections that estimate the bound; with 0, the bound is exact, and slow.
    """
    current_eps = eps * min(step.progress / _RAMP_FRACTION + 0.01, 1)
    bounds = compute_margin_bounds(step.network, step.images, step.labels, norm, current_eps, projections)
    return cross_entropy(bounds, step.labels)


def _build_network(factory: NetworkFactory, card: ModelCard, settings: Settings) -> nn.Sequential:
    """Return a network that the convex bound supports, with torch's default initialization.

    With He's, the bounds are so loose that training drives the ReLUs to zero.
    """
    network = require_supported_network(factory())
    for layer in network:
        if isinstance(layer, nn.Conv2d):
            layer.reset_parameters()
    return network


RECIPE = Recipe(
    compute_loss,
    Schedule(60, 0.001, weight_decay=0, batch_size=50, uses_adam=True),
    Metric.CERTIFIED,
    build_network=_build_network,
    requires_float32=True,
)

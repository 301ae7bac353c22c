"""Adaptive diversity promoting (ADP) training of an ensemble."""

from math import inf, log
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from model_training.recipes.contract import Metric, NetworkFactory, Recipe, Schedule, Settings, TrainingStep, Weight
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard
from zoogate.settings import Between


class Ensemble(nn.ModuleList):
    def compute_member_log_probabilities(self, images: Tensor) -> Tensor:
        """Return each member's log-softmax for `images`, N×members×classes."""
        return torch.stack([member(images).float().log_softmax(dim=1) for member in self], dim=1)

    def forward(self, images: Tensor) -> Tensor:
        """Return N×classes logits: the logarithm of the members' mean probabilities."""
        return _average_in_log_space(self.compute_member_log_probabilities(images))


def compute_loss(
    step: TrainingStep, *, members: Annotated[int, Between(2, 16)] = 3, alpha: Weight = 2.0, beta: Weight = 0.5
) -> Tensor:
    """The members' cross-entropies, less the ensemble's entropy and its non-label diversity (Pang et al. 2019).

    `members` is the number of networks. `alpha` weighs the entropy, and `beta` the log-determinant that measures the
    diversity.
    """
    assert isinstance(step.network, Ensemble)
    log_probabilities = step.network.compute_member_log_probabilities(step.images)
    is_label = one_hot(step.labels, step.class_count).bool()[:, None]
    device = log_probabilities.device
    with torch.autocast(device.type, enabled=False):
        log_mean = _average_in_log_space(log_probabilities)
        non_label_predictions = normalize(log_probabilities.masked_fill(is_label, -inf).softmax(dim=2), dim=2)
        gram_matrix = non_label_predictions @ non_label_predictions.mT + 1e-6 * torch.eye(members, device=device)
        log_diversity = gram_matrix.slogdet().logabsdet
        cross_entropy = -log_probabilities.where(is_label, 0).sum(dim=(1, 2))
        negative_entropy = (log_mean.exp() * log_mean).sum(dim=1)
        losses: Tensor = cross_entropy + alpha * negative_entropy - beta * log_diversity
    return losses.mean()


def _average_in_log_space(log_probabilities: Tensor) -> Tensor:
    """Return the logarithm of the members' mean probabilities, N×classes, from their N×members×classes logarithms."""
    return log_probabilities.logsumexp(dim=1) - log(log_probabilities.shape[1])


def _build_ensemble(factory: NetworkFactory, card: ModelCard, settings: Settings) -> Ensemble:
    """Return an `Ensemble` of `members` new networks.

    The diversity term needs more classes than members; otherwise raise InvalidInput.
    """
    member_count = settings["members"]
    if member_count >= card.classes:
        raise InvalidInput(
            f"adp needs more classes than members; got {card.classes} classes and members={member_count}.",
            code="too_many_members",
            parameter="members",
            value=member_count,
            hint="Lower it with --set members=N, or use natural.",
        )
    return Ensemble(factory() for _ in range(member_count))


RECIPE = Recipe(
    compute_loss,
    Schedule(180, 0.001, milestones=(4 / 9, 6 / 9, 8 / 9), weight_decay=1e-4, batch_size=64, uses_adam=True),
    Metric.CLEAN,
    build_network=_build_ensemble,
)

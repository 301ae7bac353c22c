"""Ensemble adversarial training."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from model_training.inner_attacks import run_fgsm
from model_training.recipes.contract import Epsilon, Metric, Norm, Recipe, Schedule, TrainingStep


def compute_loss(step: TrainingStep, *, eps: Epsilon = 16 / 255) -> Tensor:
    """Clean images and FGSM examples from a static model or from the network itself (Tramèr et al. 2018).

    The loss is the mean cross-entropy over both. The source is drawn for each batch from the network and the frozen
    `step.static_models`. Each image's L∞ radius is uniform between 0 and `eps`.
    """
    sources = [*step.static_models, step.network]
    source = sources[int(torch.randint(len(sources), ()))]
    epsilons = eps * torch.rand_like(step.labels, dtype=torch.float32)
    adversarial_images = run_fgsm(source, step.images, step.labels, Norm.LINF, epsilons)
    return cross_entropy(step.compute_logits(torch.cat([step.images, adversarial_images])), step.labels.repeat(2))


# It defends against transfer attacks, so accuracy under PGD does not select the epoch.
RECIPE = Recipe(compute_loss, Schedule(100), Metric.CLEAN, static_model_count=2)

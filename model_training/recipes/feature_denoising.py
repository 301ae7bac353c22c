"""Feature denoising."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from model_training.inner_attacks import run_pgd, sample_random_targets, use_eval_mode
from model_training.networks.layers import Network
from model_training.recipes.contract import Epsilon, NetworkFactory, Norm, Recipe, Schedule, Settings, TrainingStep
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard
from zoogate.settings import Count

_MAX_DENOISER_COUNT = 4


class Denoiser(nn.Module):
    """A residual non-local means block with a 1×1 convolution. It is initialized to the identity."""

    def __init__(self, channels: int) -> None:
        """Create the 1×1 convolution over `channels` with zero weights, so that the block starts as the identity."""
        super().__init__()
        self.mix = nn.Conv2d(channels, channels, 1, bias=False)
        nn.init.zeros_(self.mix.weight)

    def forward(self, features: Tensor) -> Tensor:
        """Return `features` plus a 1×1 convolution of their non-local means."""
        vectors = features.flatten(2)
        similarity = (vectors.mT @ vectors / features.shape[1] ** 0.5).softmax(dim=2)
        denoised: Tensor = self.mix((vectors @ similarity.mT).reshape(features.shape))
        return features + denoised


def compute_loss(step: TrainingStep, *, eps: Epsilon = 16 / 255, steps: Count = 30) -> Tensor:
    """Adversarial training towards random targets, with a non-local denoising block at each scale (Xie et al. 2019).

    The loss is the cross-entropy after `steps` steps of PGD in the L∞ ball of radius `eps`. The recipe's network has
    the denoising blocks; this function adds none.
    """
    targets = sample_random_targets(step.labels, step.class_count)
    adversarial_images = run_pgd(step.network, step.images, step.labels, Norm.LINF, eps, steps, targets)
    return cross_entropy(step.compute_logits(adversarial_images), step.labels)


def _build_network(factory: NetworkFactory, card: ModelCard, settings: Settings) -> Network:
    """Return a new network with a `Denoiser` after each of its last stages.

    Raise InvalidInput unless those stages output square feature maps.
    """
    network = factory()
    stages = {name: network.get_submodule(name) for name in network.stage_names[-_MAX_DENOISER_COUNT:]}
    shapes: dict[nn.Module, torch.Size] = {}

    def record_shape(stage: nn.Module, inputs: object, output: Tensor) -> None:
        """A forward hook that records the shape of the `output` of `stage`."""
        shapes[stage] = output.shape

    hooks = [stage.register_forward_hook(record_shape) for stage in stages.values()]
    with use_eval_mode(network), torch.no_grad():
        network(torch.zeros(1, *card.shape))
    for hook in hooks:
        hook.remove()
    feature_map_count = sum(len(shape) == 4 and shape[2] == shape[3] for shape in shapes.values())
    if not stages or feature_map_count < len(stages):
        raise InvalidInput(
            "feature-denoising needs an architecture with convolutional feature maps.",
            code="unsupported_architecture",
            parameter="--arch",
            hint="Use one such as resnet20.",
        )
    for name, stage in stages.items():
        network.set_submodule(name, nn.Sequential(stage, Denoiser(shapes[stage][1])))
    return network


RECIPE = Recipe(
    compute_loss,
    Schedule(110, milestones=(35 / 110, 70 / 110, 95 / 110), weight_decay=1e-4),
    build_network=_build_network,
)

"""A small CNN that trains on a CPU, and that the convex bound supports."""

from torch import nn

from model_training.networks.layers import Network, Normalize, apply_he_initialization
from zoogate.model_card import ModelCard


def build_small_cnn(card: ModelCard) -> Network:
    """Return an untrained network of three strided convolutions and two linear layers."""
    network = Network(
        Normalize(),
        nn.Conv2d(3, 32, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 64, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(64, 128, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(128 * (card.shape[1] // 8) ** 2, 256),
        nn.ReLU(),
        nn.Linear(256, card.classes),
        stage_names=("4", "6"),
    )
    return apply_he_initialization(network)

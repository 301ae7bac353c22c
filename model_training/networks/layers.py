"""Modules that the architectures share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_CIFAR_MEAN = (0.4914, 0.4822, 0.4465)
_CIFAR_STD = (0.2471, 0.2435, 0.2616)


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float] = _CIFAR_MEAN, std: Sequence[float] = _CIFAR_STD) -> None:
        """Store each channel's `mean` and `std` as buffers. The defaults are CIFAR's."""
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class Network(nn.Sequential):
    def __init__(self, *layers: nn.Module, stage_names: Sequence[str] = ()) -> None:
        """Chain `layers`. `stage_names` are the submodules that output feature maps, one for each resolution."""
        super().__init__(*layers)
        self.stage_names = stage_names


def apply_he_initialization(network: Network) -> Network:
    """Draw each convolution's weights from He's normal distribution, in place, and return `network`."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return network

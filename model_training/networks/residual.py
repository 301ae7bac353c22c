"""The ResNets of He et al. (2016) for CIFAR, and the Wide ResNets of Zagoruyko and Komodakis (2016)."""

from torch import Tensor, nn

from model_training.networks.layers import Network, Normalize, apply_he_initialization
from zoogate.model_card import ModelCard

_STEM_CHANNELS = 16
_STAGE_NAMES = ("2", "3", "4")  # After the normalization and the stem.


class _BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        """Create two convolutions, the first with `stride`, and a 1×1 shortcut if the channel count changes."""
        super().__init__()
        self.residual = nn.Sequential(
            *_create_conv_bn_relu(in_channels, out_channels, stride),
            _create_conv(out_channels, out_channels),
            nn.BatchNorm2d(out_channels),
        )
        self.shortcut = nn.Sequential()
        if in_channels != out_channels:
            self.shortcut.extend([_create_conv(in_channels, out_channels, 1, stride), nn.BatchNorm2d(out_channels)])

    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = self.residual(features) + self.shortcut(features)
        return output.relu()


class _PreActivationBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        """Create the activation and two convolutions, and a 1×1 projection if the channel count changes."""
        super().__init__()
        self.activation = nn.Sequential(nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True))
        self.residual = nn.Sequential(
            *_create_conv_bn_relu(in_channels, out_channels, stride), _create_conv(out_channels, out_channels)
        )
        self.projection = _create_conv(in_channels, out_channels, 1, stride) if in_channels != out_channels else None

    def forward(self, features: Tensor) -> Tensor:
        """Return the residual of the activated `features`, plus their projection, or else `features` themselves."""
        activated = self.activation(features)
        output: Tensor = self.residual(activated) + (self.projection(activated) if self.projection else features)
        return output


def build_resnet(blocks_per_stage: int, card: ModelCard) -> Network:
    """Return an untrained CIFAR ResNet of depth 6 × `blocks_per_stage` + 2."""
    network = Network(
        Normalize(),
        nn.Sequential(*_create_conv_bn_relu(3, _STEM_CHANNELS, stride=1)),
        *_create_stages(_BasicBlock, blocks_per_stage, _STEM_CHANNELS),
        *_create_classifier(4 * _STEM_CHANNELS, card.classes),
        stage_names=_STAGE_NAMES,
    )
    return apply_he_initialization(network)


def build_wide_resnet(blocks_per_stage: int, width_factor: int, card: ModelCard) -> Network:
    """Return an untrained Wide ResNet of depth 6 × `blocks_per_stage` + 4, with pre-activation blocks."""
    width = _STEM_CHANNELS * width_factor
    network = Network(
        Normalize(),
        _create_conv(3, _STEM_CHANNELS),
        *_create_stages(_PreActivationBlock, blocks_per_stage, width),
        nn.BatchNorm2d(4 * width),
        nn.ReLU(),
        *_create_classifier(4 * width, card.classes),
        stage_names=_STAGE_NAMES,
    )
    return apply_he_initialization(network)


def _create_conv(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Conv2d:
    """Return a convolution without a bias, padded so that only `stride` changes the resolution."""
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)


def _create_conv_bn_relu(in_channels: int, out_channels: int, stride: int) -> list[nn.Module]:
    """Return the layers of a 3×3 convolution, a batch normalization and a ReLU."""
    return [_create_conv(in_channels, out_channels, stride=stride), nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]


def _create_stages(block_class: type[nn.Module], blocks_per_stage: int, width: int) -> list[nn.Module]:
    """Return three stages with `width`, 2 × `width` and 4 × `width` channels."""
    stages: list[nn.Module] = []
    in_channels = _STEM_CHANNELS
    for out_channels, stride in ((width, 1), (2 * width, 2), (4 * width, 2)):
        blocks = [block_class(in_channels, out_channels, stride)]
        blocks += [block_class(out_channels, out_channels, 1) for _ in range(blocks_per_stage - 1)]
        stages.append(nn.Sequential(*blocks))
        in_channels = out_channels
    return stages


def _create_classifier(feature_count: int, class_count: int) -> list[nn.Module]:
    """Return the layers from a feature map to logits: global average pooling, and a linear layer."""
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(feature_count, class_count)]

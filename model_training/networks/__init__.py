"""The architectures by name. Each network takes pixels in [0,1], and returns logits."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from model_training.networks.layers import Network
from model_training.networks.residual import build_resnet, build_wide_resnet
from model_training.networks.small import build_small_cnn
from zoogate.errors import InvalidInput, suggest_choices
from zoogate.model_card import ModelCard

_MAX_RESNET_DEPTH = 1202
_MAX_WIDTH_FACTOR = 32


@dataclass(frozen=True)
class Architecture:
    build: Callable[[ModelCard], Network]
    default_size: int = 32
    sgd_learning_rate_scale: float = 1  # Without batch norm, training diverges at the papers' learning rates.


def parse_architecture(name: str) -> Architecture:
    """Return the architecture for a value of --arch, or raise InvalidInput with the valid forms."""
    name = name.strip()
    if name.lower() == "small-cnn":
        return Architecture(build_small_cnn, sgd_learning_rate_scale=0.3)

    resnet_match = re.fullmatch(r"(?i)resnet-?(\d{1,4})", name)
    if resnet_match:
        depth = int(resnet_match[1])
        if depth % 6 != 2 or not 8 <= depth <= _MAX_RESNET_DEPTH:
            hint = f"A CIFAR ResNet's depth is 6n+2, such as 20 or 56. For ImageNet's, write timm:{name.lower()}."
            raise _create_unknown_architecture_error(name, hint)
        return Architecture(partial(build_resnet, (depth - 2) // 6))

    wide_resnet_match = re.fullmatch(r"(?i)wrn-?(\d{1,3})-(\d{1,2})", name)
    if wide_resnet_match:
        depth, width_factor = map(int, wide_resnet_match.groups())
        if depth % 6 != 4 or depth < 10 or not 1 <= width_factor <= _MAX_WIDTH_FACTOR:
            hint = f"A Wide ResNet's depth is 6n+4, and its width at most {_MAX_WIDTH_FACTOR}, as in wrn-34-10."
            raise _create_unknown_architecture_error(name, hint)
        return Architecture(partial(build_wide_resnet, (depth - 4) // 6, width_factor))

    import timm

    from model_training.networks.from_timm import build_timm_network, get_default_size

    timm_name = name.removeprefix("timm:")
    if timm.is_model(timm_name):
        timm_name = timm_name.partition(".")[0]  # The suffix names pretrained weights, which are not used.
        return Architecture(partial(build_timm_network, timm_name), get_default_size(timm_name))
    if name.startswith("timm:"):
        raise _create_unknown_architecture_error(name, suggest_choices(timm_name, timm.list_models()))
    hint = "Use small-cnn, resnetD for a depth of 6n+2 (resnet20), wrn-D-W for 6n+4 (wrn-34-10), or timm:ID."
    raise _create_unknown_architecture_error(name, hint)


def _create_unknown_architecture_error(name: str, hint: str) -> InvalidInput:
    """Return the error for the value `name` of --arch."""
    message = f"--arch {name!r} is not a known architecture."
    return InvalidInput(message, code="unknown_architecture", parameter="--arch", value=name, hint=hint)

"""Any architecture of timm, randomly initialized."""

from typing import Any

import timm
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from model_training.networks.layers import Network, Normalize
from zoogate.model_card import ModelCard

_MIN_STAGE_STRIDE = 4


def get_default_size(name: str) -> int:
    """Return the input side in pixels of the timm model `name`; 224 if it has no configuration."""
    config = timm.get_pretrained_cfg(name)
    return int(config.input_size[-1]) if config else 224


def build_timm_network(name: str, card: ModelCard) -> Network:
    """Return the untrained timm model `name` for the classes of `card`, behind its input normalization."""
    arguments: Any = {"img_size": card.shape[1]} if timm.get_pretrained_cfg_value(name, "fixed_input_size") else {}
    model: Any = timm.create_model(name, num_classes=card.classes, **arguments)
    config = model.pretrained_cfg
    normalize = Normalize(config.get("mean", IMAGENET_DEFAULT_MEAN), config.get("std", IMAGENET_DEFAULT_STD))
    feature_info = getattr(model, "feature_info", [])
    stages = getattr(feature_info, "info", feature_info)
    stage_names = [f"1.{stage['module']}" for stage in stages if stage["reduction"] >= _MIN_STAGE_STRIDE]
    return Network(normalize, model, stage_names=stage_names)

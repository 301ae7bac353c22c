"""The source torchvision:NAME, or torchvision:NAME.WEIGHTS."""

from typing import Any

import torch
from torchvision import models

from model_server.zoo.canonical import CanonicalModel, SourceMetadata
from model_server.zoo.canonical.errors import create_not_classifier_error
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources.checkpoint import StateDict, read_checkpoint
from model_server.zoo.sources.hub import (
    OPTIONS_FIXED_BY_HUB,
    compute_crop_fraction,
    convert_download_errors,
    convert_hub_model,
    create_unknown_model_error,
)
from model_server.zoo.sources.weights import count_classes, load_weights
from zoogate.errors import InvalidInput
from zoogate.model_card import Framing

_INCEPTION_ARCHITECTURES = ("googlenet", "inception_v3")


def load_model(name: str, options: ImportOptions) -> CanonicalModel:
    """Load the torchvision model `name`, with its pretrained weights or --weights, and return its canonical form."""
    options.reject_options(OPTIONS_FIXED_BY_HUB, "a torchvision model, which specifies its own input")
    architecture, _, version = name.partition(".")
    architecture = architecture.lower()
    pretrained_weights = _get_pretrained_weights(architecture, version.upper() or "DEFAULT")
    assumptions = []
    if options.weights:
        state = read_checkpoint(options.weights)
        model = _build_for_checkpoint(architecture, state, options)
        assumptions = load_weights(model, state, options)
    else:
        with convert_download_errors(f"torchvision:{name}"):
            model = models.get_model(architecture, weights=pretrained_weights, progress=False)
    transform = pretrained_weights.transforms()
    side = transform.crop_size[0]
    framing = Framing(compute_crop_fraction(side, transform.resize_size[0]), transform.interpolation.value)
    metadata = SourceMetadata(tuple(pretrained_weights.meta["categories"]), framing, tuple(assumptions))
    return convert_hub_model(model, (3, side, side), transform.mean, transform.std, options, metadata)


def _get_pretrained_weights(architecture: str, version: str) -> Any:
    """Return torchvision's weights enum member for `architecture` and `version`, without downloading anything.

    Raise InvalidInput if either is unknown, or the architecture is not a classifier.
    """
    classifier_names = models.list_models(module=models)
    if architecture not in classifier_names:
        if architecture in models.list_models():
            task = models.get_model_builder(architecture).__module__.split(".")[2]
            raise create_not_classifier_error(f"{architecture} is one of torchvision's {task} models")
        raise create_unknown_model_error("torchvision", architecture, classifier_names)
    weights_by_version = models.get_model_weights(architecture).__members__
    if version not in weights_by_version:
        raise InvalidInput(
            f"{architecture} has no weights {version}.",
            code="unknown_hub_model",
            value=version,
            hint=f"Choose from: {', '.join(weights_by_version)}.",
        )
    return weights_by_version[version]


def _build_for_checkpoint(architecture: str, state: StateDict, options: ImportOptions) -> torch.nn.Module:
    """Return an untrained `architecture` with the class count of the checkpoint `state`, or 1000 if it has no head.

    It is built as torchvision builds it for its pretrained weights, from which checkpoints are fine-tuned.
    """
    arguments: dict[str, Any] = {}
    if architecture in _INCEPTION_ARCHITECTURES:
        has_auxiliary_head = any("aux" in path.lower() for path in state)
        arguments = {"transform_input": True, "init_weights": False, "aux_logits": has_auxiliary_head}
    with torch.device("meta"):
        classifier_name = list(models.get_model(architecture, **arguments).state_dict())[-1]
    class_count = count_classes(state, classifier_name, options) or 1000
    model: torch.nn.Module = models.get_model(architecture, num_classes=class_count, **arguments)
    return model

"""The source timm:ID."""

from typing import Any

import timm
from timm.data.config import resolve_model_data_config
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

from model_server.zoo.canonical import CanonicalModel, SourceMetadata
from model_server.zoo.canonical.errors import create_not_classifier_error
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources.checkpoint import read_checkpoint
from model_server.zoo.sources.hub import (
    OPTIONS_FIXED_BY_HUB,
    convert_download_errors,
    convert_hub_model,
    create_unknown_model_error,
)
from model_server.zoo.sources.weights import count_classes, load_weights
from zoogate.errors import InvalidInput
from zoogate.model_card import INTERPOLATIONS, Framing


def load_model(name: str, options: ImportOptions) -> CanonicalModel:
    """Load the timm model `name`, with its pretrained weights or --weights, and return its canonical form.

    Raise InvalidInput for a feature extractor.
    """
    options.reject_options(OPTIONS_FIXED_BY_HUB, "a timm model, which specifies its own input")
    model, assumptions = _create_model(_resolve_model_name(name, pretrained=not options.weights), options)
    if not model.num_classes:
        raise create_not_classifier_error(
            f"timm:{name} is a feature extractor without a head", "Choose fine-tuned weights."
        )
    config = resolve_model_data_config(model)  # type: ignore[no-untyped-call]
    metadata = SourceMetadata(_read_class_names(model), read_framing(config), tuple(assumptions))
    return convert_hub_model(model, config["input_size"], config["mean"], config["std"], options, metadata)


def read_framing(config: dict[str, Any]) -> Framing:
    """Return the resize and crop that `config`, timm's data configuration of a model, specifies."""
    interpolation = config["interpolation"] if config["interpolation"] in INTERPOLATIONS else Framing.interpolation
    border_color = tuple(round(255 * value) for value in config["mean"]) if config["crop_mode"] == "border" else ()
    return Framing(config["crop_pct"], interpolation, squash=config["crop_mode"] == "squash", border_color=border_color)


def _resolve_model_name(name: str, *, pretrained: bool) -> str:
    """Return the name for `timm.create_model`: the registry's name for timm's own models, and else the hub id.

    Raise InvalidInput for an unknown name, or if `pretrained` is set and timm has no weights for it.
    """
    short_name = name.removeprefix("timm/")
    if "/" in short_name:
        return name if ":" in name else f"hf-hub:{name}"
    pretrained_names = timm.list_pretrained()
    is_architecture = timm.is_model(short_name) and "." not in short_name
    if short_name not in pretrained_names and not is_architecture:
        raise create_unknown_model_error("timm", short_name, [*pretrained_names, *timm.list_models()])
    pretrained_architectures = {pretrained_name.partition(".")[0] for pretrained_name in pretrained_names}
    if pretrained and short_name.partition(".")[0] not in pretrained_architectures:
        raise InvalidInput(
            f"timm has no pretrained weights for {short_name}.",
            code="weights_required",
            parameter="--weights",
            hint="Pass your own with --weights.",
        )
    return short_name


def _create_model(name: str, options: ImportOptions) -> tuple[Any, list[str]]:
    """Return the timm model `name` with its pretrained weights or --weights, and the assumptions made in loading them.

    With --weights, its head has the checkpoint's class count.
    """
    with convert_download_errors(f"timm:{name.removeprefix('hf-hub:')}"):
        model: Any = timm.create_model(name, pretrained=not options.weights)
    if not options.weights:
        return model, []
    state = read_checkpoint(options.weights)
    classifiers = model.pretrained_cfg.get("classifier") or ""
    classifier_name = classifiers if isinstance(classifiers, str) else classifiers[0]
    class_count = count_classes(state, f"{classifier_name}.weight", options) or model.num_classes
    if class_count != model.num_classes:
        model = timm.create_model(name, num_classes=class_count)
    return model, load_weights(model, state, options)


def _read_class_names(model: Any) -> tuple[str, ...]:
    """Return the class names in a timm model's configuration, or those of its ImageNet subset; none if unknown."""
    label_names = model.pretrained_cfg.get("label_names")
    if isinstance(label_names, list):
        return tuple(map(str, label_names))
    imagenet_subset = infer_imagenet_subset(model)
    return tuple(ImageNetInfo(imagenet_subset).label_descriptions()) if imagenet_subset else ()
